"""One camera's learner, as the serving process holds it. The sidecar does its arithmetic."""

from collections.abc import Sequence
from typing import Any, cast

from acclimate.adapt.messages import Candidate, Lesson, Progress, Request, Survey, Update
from acclimate.adapt.sidecar import Sidecar, SidecarLost
from acclimate.errors import SidecarError
from acclimate.graph.structure import Array

# A forward and a backward pass, counted in forward passes.
_PASSES_FOR_A_STEP = 3
_LOCKSTEP_ATTEMPTS = 3


class RemoteLearner:
    def __init__(self, sidecar: Sidecar, progress: Progress | None, *, lockstep: bool) -> None:
        self._sidecar, self._lockstep = sidecar, lockstep
        self._progress = self._before = progress
        self.passes = 0  # of one frame, so far

    def wait_until_ready(self) -> None:
        self._ask(None)

    def survey(self, frames: Array) -> Survey:
        self.passes += len(frames)
        return cast(Survey, self._ask(frames))

    def update(self, lessons: Sequence[Lesson], trial: Lesson | None = None) -> Candidate | None:
        """As `Learner.update`."""
        self.passes += _PASSES_FOR_A_STEP * sum(len(lesson.frames) for lesson in lessons)
        self.passes += len(trial.frames) if trial else 0
        candidate: Candidate | None = self._ask(Update(self._progress, lessons, trial))
        if candidate:
            self._before, self._progress = self._progress, candidate.progress
        return candidate

    def undo(self) -> None:
        """Take back the last update."""
        self._progress = self._before

    def reset(self) -> None:
        self._progress = None

    def _ask(self, request: Request) -> Any:
        """Lock-step can't do without a round, so it asks the next process too."""
        for _ in range(_LOCKSTEP_ATTEMPTS):
            try:
                return self._sidecar.ask(request)
            except SidecarLost as error:
                if not self._lockstep:
                    raise
                cause = error
        raise SidecarError(f"{cause}, {_LOCKSTEP_ATTEMPTS} times in a row")
