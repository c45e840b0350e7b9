"""With a stand-in for Ray, so that a broken guard can't start a cluster."""

from unittest import mock

import pytest

from acclimate.cluster import connection
from acclimate.errors import ClusterError


@pytest.fixture
def ray(monkeypatch):
    ray = mock.Mock()
    monkeypatch.setattr(connection, "import_ray", lambda: ray)
    return ray


@pytest.mark.parametrize("address", ["local", "auto"])
def test_no_address_makes_ray_start_a_cluster(ray, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(ClusterError, match="ray start --head"), connection.connected(address):
        pass
    ray.init.assert_not_called()


def test_a_failed_connection_shows_no_secret(ray):
    address = "ray://viewer:hunter2@head.example:10001/?token=hunter2"
    ray.init.side_effect = ConnectionError(f"no answer from {address}")
    with pytest.raises(ClusterError) as caught, connection.connected(address):
        pass
    shown = "ray://head.example:10001/***"
    assert str(caught.value) == f"can't reach Ray at {shown}: no answer from {shown}"
