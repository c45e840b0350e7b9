"""What is known of a run at one moment, for its summary, the live view and the metrics."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from acclimate.adapt.events import Decision
from acclimate.adapt.policy.guard import Verdict
from acclimate.graph.structure import Array
from acclimate.runtime.results import Latencies, Prediction, Summary

_MOST_IDLE_SECONDS = 30


@dataclass
class Counters:
    frames: int = 0
    unreadable: int = 0
    dropped: int = 0
    admitted: int = 0
    float_frames: int = 0
    confidence: float = 0.0  # summed over the frames
    verdicts: Counter[Verdict] = field(default_factory=Counter)
    latencies: Latencies = field(default_factory=Latencies)
    # By this process's clock.
    started: float = math.inf
    finished: float = -math.inf

    def summary(self) -> Summary:
        return Summary(
            frames=self.frames,
            unreadable=self.unreadable,
            dropped=self.dropped,
            seconds=max(self.finished - self.started, 0),
            latency_p50_ms=self.latencies.quantile_ms(0.5),
            latency_p99_ms=self.latencies.quantile_ms(0.99),
            admitted=self.admitted,
            updates=self.verdicts["publish"],
            holds=self.verdicts["hold"],
            rollbacks=self.verdicts["roll back"] + self.verdicts["reset"],
            float_frames=self.float_frames,
        )


def total(tallies: Iterable[Counters]) -> Counters:
    """Of one, it is a copy."""
    result = Counters()
    for counters in tallies:
        for name in ("frames", "unreadable", "dropped", "admitted", "float_frames", "confidence"):
            setattr(result, name, getattr(result, name) + getattr(counters, name))
        result.verdicts.update(dict(counters.verdicts))
        result.latencies.merge(counters.latencies)
        result.started = min(result.started, counters.started)
        result.finished = max(result.finished, counters.finished)
    return result


@dataclass(frozen=True, kw_only=True)
class CameraStatus:
    name: str
    counters: Counters
    version: int
    paused: bool
    error: str | None  # why the newest frame is missing
    idle_seconds: float  # since it last served a frame; infinite if it never has
    decisions: tuple[Decision, ...] = ()  # the newest few
    # Of the newest frame that it served:
    picture: Array | None = None
    prediction: Prediction | None = None
    admitted: bool | None = None  # None if the gate hasn't looked at it

    @property
    def is_up(self) -> bool:
        return self.error is None and self.idle_seconds < _MOST_IDLE_SECONDS

    @property
    def shift(self) -> float | None:
        return self.decisions[-1].shift if self.decisions else None


@dataclass(frozen=True, kw_only=True)
class Status:
    model: str
    method: str
    engine: str
    cameras: list[CameraStatus]
    sidecar_failure: str | None = None
    sidecar_restarts: int = 0


class Watched(Protocol):
    """What the live view needs of a run. It calls these on threads of its own."""

    def status(self) -> Status: ...

    def pause_learning(self, camera: str, paused: bool) -> None: ...

    def reset(self, camera: str) -> None: ...
