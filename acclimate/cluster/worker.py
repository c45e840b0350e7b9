"""The actor that serves some of a run's sources on one device, as a plain run would."""

import contextlib
import logging
import os
import pickle
import queue
import time
from dataclasses import dataclass, replace
from importlib.metadata import version
from logging.handlers import QueueHandler

from acclimate.bundle.folder import Bundle
from acclimate.bundle.norm_state import NormState
from acclimate.classifier import Classifier, Settings
from acclimate.errors import ClusterError
from acclimate.runtime.results import FrameResult
from acclimate.runtime.sources.streams import Stream
from acclimate.serving.states import States
from acclimate.serving.status import Counters, Status

_SECONDS_FOR_A_REPORT, _SECONDS_FOR_A_STATUS = 0.2, 1.0


@dataclass(frozen=True)
class Origin:
    """What a worker takes over from the command that started it."""

    release: str
    folder: str
    bundle: bytes  # pickled, as Ray would make its arrays read-only

    @classmethod
    def here(cls, bundle: Bundle) -> "Origin":
        return cls(version("acclimate"), os.getcwd(), pickle.dumps(bundle))  # noqa: PTH109

    def arrive(self) -> Bundle:
        if (own := version("acclimate")) != self.release:
            raise ClusterError(f"a worker has Acclimate {own}, and this machine {self.release}")
        # Where the folder exists, relative paths then mean what they do to the user.
        with contextlib.suppress(OSError):
            os.chdir(self.folder)
        bundle: Bundle = pickle.loads(self.bundle)
        return bundle


@dataclass
class Assignment:
    """All it takes to go on with a source on any worker."""

    stream: Stream
    state: NormState | None = None
    paused: bool = False


@dataclass(frozen=True)
class Report:
    """The states are those that served after the last of the results."""

    results: list[FrameResult]
    states: dict[str, NormState]
    has_files: bool
    counters: Counters
    status: Status | None
    log: list[logging.LogRecord]


class _Mailbox(States):
    def __init__(self) -> None:
        self.given: dict[str, NormState | None] = {}
        self.changed: dict[str, NormState] = {}

    def claim(self, camera: str) -> NormState | None:
        state = self.given.pop(camera, None)
        return state if state and state.version else None

    def keep(self, camera: str, state: NormState) -> None:
        self.changed[camera] = state


class Worker:
    def start(self, origin: Origin, settings: Settings) -> Report:
        self._log: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
        logging.getLogger("acclimate").addHandler(QueueHandler(self._log))
        logging.getLogger("acclimate").setLevel(logging.INFO)
        self._states, self._status_at = _Mailbox(), 0.0
        self._classifier = Classifier(origin.arrive(), state=self._states, **settings)
        self._loop = self._classifier.serving_loop()
        return self._report([])

    def serve(self, assignments: list[Assignment]) -> Report:
        """Takes on more sources, and serves for a moment."""
        for assignment in assignments:
            assignment.stream.check()
            self._states.given[assignment.stream.name] = assignment.state
            self._classifier.camera(assignment.stream.name).pause_learning(assignment.paused)
            self._loop.add(assignment.stream)
        results: list[FrameResult] = []
        until = time.monotonic() + _SECONDS_FOR_A_REPORT
        while time.monotonic() < until and not self._loop.is_finished:
            results += self._loop.step()
        return self._report(results)

    def pause_learning(self, camera: str, paused: bool) -> None:
        self._classifier.pause_learning(camera, paused)

    def reset(self, camera: str) -> None:
        self._classifier.reset(camera)

    def _report(self, results: list[FrameResult]) -> Report:
        status, changed = None, self._states.changed
        if time.monotonic() > self._status_at:
            self._status_at = time.monotonic() + _SECONDS_FOR_A_STATUS
            status = self._classifier.status()
            # Frames stay where they are.
            status = replace(status, cameras=[replace(c, picture=None) for c in status.cameras])
        return Report(
            results,
            {camera: changed.pop(camera) for camera in list(changed)},
            self._loop.has_files,
            self._classifier.counters(),
            status,
            [self._log.get() for _ in range(self._log.qsize())],
        )
