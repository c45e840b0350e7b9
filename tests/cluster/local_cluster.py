"""A real Ray cluster on this machine that listens on loopback only and contacts nobody."""

import os
import secrets
from contextlib import contextmanager
from unittest import mock

_SETTINGS = {
    # Despite its name, it keeps every server on loopback on Linux too. Read on import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Whoever can reach a cluster can run code in it, and so could this machine's other users.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray reads it only once in a process
}


@contextmanager
def local_cluster(head_cpus):
    """Commands that start inside the block inherit the settings that they need to join it."""
    with mock.patch.dict(os.environ, _SETTINGS):
        from ray._private import node, ray_constants
        from ray.cluster_utils import Cluster

        if ray_constants.ENABLE_RAY_CLUSTER:
            raise RuntimeError("Ray was imported already, and would listen on every address")
        # Even with statistics and the dashboard off, this server asks the clouds' metadata
        # services where it is. No option turns it off, and nothing here needs it.
        with mock.patch.object(node.Node, "start_api_server"):
            head = {"num_cpus": head_cpus, "include_dashboard": False}
            cluster = Cluster(True, head_node_args=head | {"object_store_memory": 1 << 30})
            try:
                yield cluster
            finally:
                cluster.shutdown()
