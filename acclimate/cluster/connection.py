"""Joins a Ray cluster or starts one, and places an actor on each of its devices."""

import logging
import os
import secrets
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any
from unittest import mock

from acclimate.errors import AcclimateError, ClusterError, first_line

LOCAL = "local"

_OBJECT_STORE_BYTES = 1 << 30  # Ray would set aside a third of the memory
_TOKEN = secrets.token_hex(32)  # Ray reads it only once in a process


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ClusterError("--ray needs Ray: pip install '.[ray]'") from error
    return ray


@contextmanager
def private_cluster_settings() -> Iterator[None]:
    """A cluster that starts in this block is for this process alone, and contacts nobody."""
    os.environ.update(
        # Despite its name, it keeps every server on loopback on Linux too. Read on import.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        # Whoever can reach a cluster can run code in it, and so could this machine's other users.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=_TOKEN,
    )
    if "ray" in sys.modules and import_ray()._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise ClusterError("Ray is imported already, and would listen on every address")
    # Even with statistics and the dashboard off, this server asks the clouds' metadata services
    # where it is. No option turns it off, and nothing here needs it.
    with mock.patch.object(import_ray()._private.node.Node, "start_api_server"):
        yield


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == LOCAL:
            with private_cluster_settings():
                import_ray().init(
                    LOCAL, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet
                )
        else:
            import_ray().init(address, **quiet)
    except AcclimateError:
        raise
    except Exception as error:  # its errors share no base class
        raise ClusterError(f"can't reach Ray at {address}: {first_line(error)}") from error
    signal.signal(signal.SIGTERM, on_sigterm)
    ray = import_ray()
    try:
        # Ray prints its news there, and would put it among the results.
        with redirect_stdout(sys.stderr):
            yield ray
    finally:
        ray.shutdown()


@dataclass(frozen=True)
class Device:
    """One GPU, or all the CPUs of a node."""

    node_id: str
    host: str
    cpus: float
    gpus: int

    def start(self, actor_class: type, *, pinned: bool = False) -> Any:
        """Unless it is `pinned`, Ray puts it on any node with room if this one is gone."""
        ray = import_ray()
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        place = strategy(self.node_id, soft=not pinned)
        options = {"num_cpus": self.cpus, "num_gpus": self.gpus, "scheduling_strategy": place}
        return ray.remote(**options)(actor_class).remote()


def devices(engine: str | None) -> list[Device]:
    """The GPUs if there are any that the engine can use, and otherwise the nodes with CPUs."""
    gpus, cpus = [], []
    for node in filter(lambda node: node["Alive"], import_ray().nodes()):
        where, resources = (node["NodeID"], node["NodeManagerHostname"]), node["Resources"]
        gpus += [Device(*where, cpus=0, gpus=1)] * int(resources.get("GPU", 0))
        cpus += [Device(*where, cpus=resources["CPU"], gpus=0)] if resources.get("CPU") else []
    if not (found := gpus if gpus and engine != "onnxruntime" else cpus):
        raise ClusterError("the Ray cluster has no node with a CPU or a GPU to offer")
    return found


@contextmanager
def workers_errors() -> Iterator[None]:
    """What a worker raises for the user reads as it would on one machine."""
    try:
        yield
    except import_ray().exceptions.RayTaskError as error:
        if isinstance(error.cause, AcclimateError):
            raise error.cause from None
        raise ClusterError(f"a worker failed: {first_line(error.cause)}") from error
