"""Times a sweep's cells on a cluster's devices, one cell on a device at a time."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from acclimate.bench.cells import Cell, Measurement
from acclimate.bench.rig import Hardware, Jobs, LocalRig, Progress, Rig, RigSettings
from acclimate.bundle.folder import Bundle
from acclimate.cluster.connection import connected, devices, workers_errors
from acclimate.cluster.worker import Origin
from acclimate.errors import ClusterError, first_line

_log = logging.getLogger(__name__)


class Timer:
    """The actor. It holds its whole device, and Ray runs its calls one after another."""

    def start(self, origin: Origin, settings: RigSettings) -> Hardware:
        self._rig = LocalRig(origin.arrive(), settings)
        return self._rig.hardware

    def measure(self, origin: Origin, jobs: Jobs) -> list[tuple[Cell, Measurement]]:
        return list(
            self._rig.measure(origin.arrive(), jobs, lambda *_: nullcontext(lambda *_: None))
        )


class _ClusterRig:
    def __init__(self, ray: Any, bundle: Bundle, settings: RigSettings) -> None:
        self._ray = ray
        found = devices(settings.engine)
        if not found[0].gpus:  # two nodes on one machine share its cores
            found = list({device.host: device for device in found}.values())
        _log.info("Waiting for Ray to start %d workers", len(found))
        timers = [device.start(Timer, pinned=True) for device in found]
        origin = ray.put(Origin.here(bundle))
        kinds = ray.get([timer.start.remote(origin, settings) for timer in timers])
        # One report can't compare rates from different hardware.
        commonest = Counter(map(repr, kinds)).most_common(1)[0][0]
        self.hardware: Hardware = next(kind for kind in kinds if repr(kind) == commonest)
        self._timers = [t for t, kind in zip(timers, kinds, strict=True) if kind == self.hardware]
        if unlike := len(timers) - len(self._timers):
            _log.warning("Leaving out %d devices that differ from the other ones", unlike)

    def measure(
        self, bundle: Bundle, jobs: Jobs, progress: Progress
    ) -> Iterator[tuple[Cell, Measurement]]:
        origin = self._ray.put(Origin.here(bundle))
        pool = self._ray.util.ActorPool(self._timers)
        done = pool.map_unordered(
            lambda timer, cell: timer.measure.remote(origin, {cell: jobs[cell]}), list(jobs)
        )
        with progress(len(jobs), "cells") as advance:
            for ((cell, measurement),) in done:
                advance(f"{cell.label}, {cell.scenario}", 1)
                yield cell, measurement


@contextmanager
def cluster_rig(address: str, bundle: Bundle, settings: RigSettings) -> Iterator[Rig]:
    with connected(address) as ray:
        try:
            with workers_errors():
                yield _ClusterRig(ray, bundle, settings)
        except ray.exceptions.RayError as error:
            raise ClusterError(
                f"a worker was lost, and a rerun resumes: {first_line(error)}"
            ) from error
