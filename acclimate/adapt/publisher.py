"""Carries out the guard's rulings on one stream, and tells of each."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from acclimate.adapt.guard import Ruling, Verdict
from acclimate.adapt.sidecar import Sidecar
from acclimate.bundle.norm_state import NormState
from acclimate.graph.structure import Array
from acclimate.runtime.swap import SwappingEngine

NOT_FINITE = Ruling("hold", "the candidate is not finite")

_log = logging.getLogger("acclimate.guard")


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str
    version: int
    """The one that serves from now on."""
    frame: int
    """The last that the guard saw, counted from the classifier's first."""


class Publisher:
    def __init__(
        self,
        source: NormState,
        engine: SwappingEngine,
        sidecar: Sidecar,
        tell: Callable[[Decision], None],
        counts: Counter[Verdict],
    ) -> None:
        self._source, self._engine, self._sidecar = source, engine, sidecar
        self._tell, self._counts = tell, counts
        self._lock = threading.Lock()
        self._retired = False
        self._newest_version = 0
        self._last_verdict: Verdict | None = None
        self.frame = 0

    @property
    def version(self) -> int:
        return self._engine.version

    def carry_out(self, ruling: Ruling, tensors: Mapping[str, Array] | None = None) -> Verdict:
        """`tensors` are the candidate's, if there was one. Returns what was really done."""
        with self._lock:
            if self._retired:
                return "hold"
            if ruling.verdict == "publish":
                assert tensors is not None
                state = NormState(self._newest_version + 1, {**self._source.tensors, **tensors})
                if self._engine.swap(state):
                    self._newest_version += 1
                else:
                    ruling = NOT_FINITE
            if ruling.verdict in ("roll back", "reset"):
                self._sidecar.reset()
                self._serve_source()
            elif ruling.verdict == "hold" and tensors is not None:
                self._sidecar.undo()
            decision = Decision(*ruling, self.version, self.frame)
        self._record(decision)
        return decision.verdict

    def retire(self) -> None:
        """Serve the source model again. A candidate still on its way will be dropped."""
        with self._lock:
            self._retired = True
            self._serve_source()

    def _serve_source(self) -> None:
        if self._engine.version:
            self._engine.swap(self._source)

    def _record(self, decision: Decision) -> None:
        self._counts[decision.verdict] += 1
        # A quiet camera is checked every few seconds, for weeks.
        repeated = decision.verdict == self._last_verdict == "hold"
        self._last_verdict = decision.verdict
        _log.log(
            logging.DEBUG if repeated else logging.INFO,
            "Frame %d: %s, as %s. Serving version %d",
            decision.frame,
            decision.verdict,
            decision.reason,
            decision.version,
        )
        self._tell(decision)
