"""Joins a Ray cluster, and places an actor on each of its devices."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

from acclimate.errors import AcclimateError, ClusterError, first_line
from acclimate.redaction import redacted


def import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ClusterError("--ray needs Ray: pip install '.[ray]'") from error
    return ray


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the `ray` module."""
    # Ray would start a cluster for "local", and a new head always asks the clouds' metadata
    # services where it is. For "auto", Ray takes the address from the environment.
    if (os.environ.get("RAY_ADDRESS") if address == "auto" else address) == "local":
        raise ClusterError(
            "--ray needs a running cluster, and 'local' names none. On one machine, leave --ray "
            "out. Or start a cluster with `ray start --head`, and pass its address"
        )
    on_sigterm, ray = signal.getsignal(signal.SIGTERM), import_ray()
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # its errors share no base class
        cause = redacted(first_line(error))
        raise ClusterError(f"can't reach Ray at {redacted(address)}: {cause}") from None
    signal.signal(signal.SIGTERM, on_sigterm)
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
