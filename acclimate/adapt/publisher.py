"""Carries out the guard's rulings on one stream, and tells of each."""

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from acclimate.adapt.guard import Ruling, Verdict
from acclimate.adapt.remote import RemoteLearner
from acclimate.bundle.norm_state import NormState
from acclimate.graph.structure import Array
from acclimate.runtime.engines.swap import SwappingEngine

NOT_FINITE = Ruling("hold", "the candidate is not finite")

_log = logging.getLogger("acclimate.guard")


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str
    version: int
    """The one that serves from now on."""
    frame: int
    """The last that the guard saw, counted among those that the camera has served."""
    camera: str = ""
    shift: float | None = None
    """The last level that was measured. Over 1, the picture differs from the training data."""


class Publisher:
    def __init__(
        self,
        camera: str,
        source: NormState,
        engine: SwappingEngine,
        learner: RemoteLearner,
        tell: Callable[[Decision], None],
    ) -> None:
        self._camera, self._source, self._engine = camera, source, engine
        self._learner, self._tell = learner, tell
        self._lock = threading.Lock()
        self._newest_version = engine.version
        self._last_verdict: Verdict | None = None
        self.retired = self.paused = False
        self.frame = self.swaps = 0
        self.shift: float | None = None

    @property
    def version(self) -> int:
        return self._engine.version

    def carry_out(self, ruling: Ruling, tensors: Mapping[str, Array] | None = None) -> Verdict:
        """`tensors` are the candidate's, if there was one. Returns what was really done."""
        with self._lock:
            if self.retired:
                return "hold"
            if self.paused:
                ruling = Ruling("hold", "learning is paused")
            if ruling.verdict == "publish":
                assert tensors is not None
                state = NormState(self._newest_version + 1, {**self._source.tensors, **tensors})
                if self._engine.swap(state):
                    self._newest_version += 1
                else:
                    ruling = NOT_FINITE
            if ruling.verdict in ("roll back", "reset"):
                self._learner.reset()
                self._engine.swap(self._source)
            elif ruling.verdict == "hold" and tensors is not None:
                self._learner.undo()
            self.swaps += ruling.verdict != "hold"
            decision = Decision(*ruling, self.version, self.frame, self._camera, self.shift)
        self._record(decision)
        return decision.verdict

    def pause(self, paused: bool) -> None:
        """Once this returns, the state that serves stays."""
        with self._lock:
            self.paused = paused

    def retire(self) -> None:
        """A candidate that is still on its way will be dropped."""
        with self._lock:
            self.retired = True

    def _record(self, decision: Decision) -> None:
        # A quiet camera is checked every few seconds, for weeks.
        repeated = decision.verdict == self._last_verdict == "hold"
        self._last_verdict = decision.verdict
        _log.log(
            logging.DEBUG if repeated else logging.INFO,
            "%s, frame %d: %s, as %s. Serving version %d",
            decision.camera,
            decision.frame,
            decision.verdict,
            decision.reason,
            decision.version,
        )
        self._tell(decision)
