"""`Cluster`: hands sources to Ray's workers, and gathers what they serve in one place.

It alone knows how far each source has come. A worker's report arrives whole or not at all, so
whoever takes over goes on at exactly the next frame.
"""

import logging
import math
import os
import time
from collections import Counter, deque
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from acclimate.adapt.methods import check_method
from acclimate.classifier import Settings
from acclimate.cluster.connection import Device, connected, devices, workers_errors
from acclimate.cluster.worker import Assignment, Origin, Report, Worker
from acclimate.errors import ClusterError
from acclimate.models import Model, open_model
from acclimate.runtime.results import FrameResult, Summary
from acclimate.runtime.sources.names import state_key
from acclimate.runtime.sources.streams import Stream
from acclimate.serving.states import open_states
from acclimate.serving.status import CameraStatus, Counters, Status, total

# Live cameras never move off a working device, so they wait this long for the slower ones to start.
_SECONDS_FOR_STRAGGLERS = 30
_MOST_CRASHES_IN_A_ROW = 3

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _WorkerHandle:
    """A device's worker, as the collector knows it."""

    device: Device
    actor: Any
    call: Any  # the one in flight, if any
    crashes: int = 0  # of workers that never started
    status: Status | None = None  # once it has started
    counters: Counters = field(default_factory=Counters)
    assignments: dict[str, Assignment] = field(default_factory=dict)
    unsent: list[Assignment] = field(default_factory=list)
    file: Assignment | None = None  # it reads one at a time


class Cluster:
    """Runs as a `Classifier` does, and takes its settings."""

    def __init__(
        self,
        model: Model,
        address: str,
        state: str | os.PathLike[str] | None,
        settings: Settings,
    ) -> None:
        check_method(settings["method"], settings["options"])
        self._bundle, self._settings = open_model(model), settings
        self._workers: list[_WorkerHandle] = []
        self._waiting_live: deque[Assignment] = deque()
        self._waiting_files: deque[Assignment] = deque()
        self._crashes: Counter[str] = Counter()  # for each source, since its last frame
        self._lost = Counters()
        self._began, self._ended, self._first_ready = math.inf, -math.inf, math.inf
        with ExitStack() as stack:
            self._states = stack.enter_context(closing(open_states(state, self._bundle)))
            self._ray = stack.enter_context(connected(address))
            self._devices = devices(settings["engine"])
            self._origin = self._ray.put(Origin.here(self._bundle))
            self._resources = stack.pop_all()

    def run(self, *streams: Stream) -> Generator[FrameResult, None, None]:
        """Each source's frames come in order, among those of the others."""
        for stream in streams:
            if stream.is_live:
                self._waiting_live.append(Assignment(stream, self._states.claim(stream.name)))
            else:
                # A copy, as a worker lists the files for itself.
                self._waiting_files.append(Assignment(replace(stream)))
        self._workers = [self._start(device) for device in self._devices[: len(streams)]]
        _log.info("Waiting for Ray to start %d workers", len(self._workers))
        results: list[FrameResult] = []
        while (
            self._waiting_live or self._waiting_files or any(w.assignments for w in self._workers)
        ):
            # First, so that the workers go on while these are written.
            self._dispatch()
            yield from results
            results = self._collect()
        yield from results

    def summary(self) -> Summary:
        counters = total([self._lost, *(worker.counters for worker in self._workers)])
        return replace(counters, started=self._began, finished=self._ended).summary()

    def status(self) -> Status:
        statuses = [worker.status for worker in self._workers if worker.status]
        cameras = [camera for status in statuses for camera in status.cameras]
        cameras += [_unserved(assignment) for assignment in list(self._waiting_live)]
        kind = "GPUs" if self._devices[0].gpus else "CPU nodes"
        return Status(
            model=self._bundle.manifest.model,
            method=self._settings["method"],
            engine=f"Ray, on {len(self._devices)} {kind}",
            cameras=sorted(cameras, key=lambda camera: camera.name),
            sidecar_failure=next(filter(None, (s.sidecar_failure for s in statuses)), None),
            sidecar_restarts=sum(status.sidecar_restarts for status in statuses),
        )

    def pause_learning(self, camera: str, paused: bool) -> None:
        worker = self._worker_of(camera)
        worker.assignments[camera].paused = paused
        worker.actor.pause_learning.remote(camera, paused)

    def reset(self, camera: str) -> None:
        self._worker_of(camera).actor.reset.remote(camera)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def _worker_of(self, camera: str) -> _WorkerHandle:
        for worker in self._workers:
            if camera in worker.assignments:
                return worker
        raise ClusterError(f"{camera} has no worker at present")

    def _start(self, device: Device, crashes: int = 0) -> _WorkerHandle:
        actor = device.start(Worker)
        return _WorkerHandle(
            device, actor, actor.start.remote(self._origin, self._settings), crashes
        )

    def _dispatch(self) -> None:
        ready = [worker for worker in self._workers if worker.status]
        waited = time.monotonic() - self._first_ready > _SECONDS_FOR_STRAGGLERS
        while self._waiting_live and ready and (waited or len(ready) == len(self._workers)):
            self._assign(min(ready, key=lambda w: len(w.assignments)), self._waiting_live.popleft())
        for worker in (worker for worker in ready if worker.call is None):
            if (
                self._waiting_files
                and not worker.file
                and not self._is_served(self._waiting_files[0])
            ):
                worker.file = self._waiting_files.popleft()
                worker.file.state = worker.file.state or self._states.claim(worker.file.stream.name)
                self._assign(worker, worker.file)
            if worker.assignments:
                worker.call, worker.unsent = worker.actor.serve.remote(worker.unsent), []

    def _is_served(self, assignment: Assignment) -> bool:
        """A source that is named twice must not be mixed with itself."""
        served = {state_key(name) for worker in self._workers for name in worker.assignments}
        return state_key(assignment.stream.name) in served

    def _assign(self, worker: _WorkerHandle, assignment: Assignment) -> None:
        worker.assignments[assignment.stream.name] = assignment
        worker.unsent.append(assignment)
        self._began = min(self._began, time.monotonic())

    def _collect(self) -> list[FrameResult]:
        self._states.check()
        calls = {worker.call: worker for worker in self._workers if worker.call is not None}
        results = []
        for call in self._ray.wait(list(calls), timeout=1)[0]:
            worker = calls[call]
            try:
                with workers_errors():
                    report: Report = self._ray.get(call)
            except self._ray.exceptions.RayError as error:
                self._replace(worker, type(error).__name__)
            else:
                self._apply_report(worker, report)
                results += report.results
        return results

    def _apply_report(self, worker: _WorkerHandle, report: Report) -> None:
        if report.status and not worker.status:
            self._first_ready = min(self._first_ready, time.monotonic())
            _log.info("A worker on %s serves with %s", worker.device.host, report.status.engine)
        worker.call, worker.counters, worker.status = (
            None,
            report.counters,
            report.status or worker.status,
        )
        for record in report.log:
            logging.getLogger(record.name).handle(record)
        for camera, state in report.states.items():
            if camera in worker.assignments:
                worker.assignments[camera].state = state
            self._states.keep(camera, state)
        for name, count in _progress(report.results, worker).items():
            stream = worker.assignments[name].stream
            worker.assignments[name].stream = replace(stream, done=stream.done + count)
            self._crashes.pop(name, None)
            self._ended = time.monotonic()
        if worker.file and not report.has_files:
            del worker.assignments[worker.file.stream.name]
            worker.file = None

    def _replace(self, worker: _WorkerHandle, cause: str) -> None:
        self._ray.kill(worker.actor)
        self._crashes.update(worker.assignments.keys())
        crashes = 0 if worker.status else worker.crashes + 1
        # Live cameras are worth trying for ever. A file would keep its job from ending.
        file_name = worker.file and worker.file.stream.name
        if max(crashes, self._crashes[file_name or ""]) >= _MOST_CRASHES_IN_A_ROW:
            doing = f"reading {file_name}" if file_name else "starting"
            raise ClusterError(f"{_MOST_CRASHES_IN_A_ROW} workers in a row died {doing} ({cause})")
        if worker.assignments:
            _log.warning(
                "Lost the worker on %s (%s). Its %d sources will resume on another",
                worker.device.host,
                cause,
                len(worker.assignments),
            )
        for assignment in worker.assignments.values():
            waiting = self._waiting_files if assignment is worker.file else self._waiting_live
            waiting.appendleft(assignment)
        self._lost = total([self._lost, worker.counters])
        self._workers[self._workers.index(worker)] = self._start(worker.device, crashes)


def _progress(results: list[FrameResult], worker: _WorkerHandle) -> Counter[str]:
    """How many frames further each source is."""
    counts: Counter[str] = Counter()
    for result in results:
        file = worker.file if result.timestamp is None else None
        stream = (file or worker.assignments[result.source]).stream
        # With regions, a frame's first result stands for it.
        if not stream.regions or result.region == stream.regions.names[0]:
            counts[stream.name] += 1 + (result.dropped or 0)
    return counts


def _unserved(assignment: Assignment) -> CameraStatus:
    return CameraStatus(
        name=assignment.stream.name,
        counters=Counters(),
        version=assignment.state.version if assignment.state else 0,
        paused=assignment.paused,
        error="it is waiting for a worker",
        idle_seconds=math.inf,
    )
