"""What serving returns."""

import math
from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prediction:
    class_index: int
    label: str
    confidence: float
    version: int
    """Of the norm state that served the frame. 0 is the source model."""
    unknown: bool | None = None
    """Whether it looks like no known class. None unless a false-alarm rate was given."""


@dataclass(frozen=True, slots=True)
class FrameResult:
    """One frame of a source: its prediction, or the reason why it couldn't be read."""

    source: str
    frame: int
    file: str | None
    time: float | None
    """Seconds into the video; None for a still."""
    prediction: Prediction | None
    error: str | None = None
    timestamp: float | None = None
    """When a live source's frame arrived, in seconds since 1970."""
    dropped: int | None = None
    """The frames of a live source that came since the last result, and were never served."""
    region: str | None = None
    """With regions, a frame gives one result for each."""


@dataclass(frozen=True)
class Summary:
    frames: int
    unreadable: int
    dropped: int
    seconds: float
    """From asking for the first frame to the last prediction."""
    latency_p50_ms: float
    """From a decoded frame's batch entering the engine to its predictions."""
    latency_p99_ms: float
    admitted: int
    updates: int
    """The states that the guard published."""
    holds: int
    """The times that it changed nothing."""
    rollbacks: int
    """The times that it went back to the source model."""
    float_frames: int = 0
    """Of a run in INT8, the frames that were served in floating point."""

    @property
    def frames_per_second(self) -> float:
        return self.frames / self.seconds if self.seconds else 0.0


class Latencies:
    """A histogram with bins 1% wide, so that its memory doesn't grow with the run."""

    _STEP = math.log(1.01)

    def __init__(self) -> None:
        self._bins: Counter[int] = Counter()

    def add(self, seconds: float, frames: int) -> None:
        self._bins[round(math.log(max(seconds, 1e-9)) / self._STEP)] += frames

    def merge(self, other: "Latencies") -> None:
        self._bins.update(dict(other._bins))

    def counts(self) -> list[tuple[float, int]]:
        """Seconds, and how many frames took that long, quickest first."""
        return [(math.exp(index * self._STEP), n) for index, n in sorted(self._bins.items())]

    def quantile_ms(self, quantile: float) -> float:
        remaining = quantile * self._bins.total()
        for seconds, frames in self.counts():
            remaining -= frames
            if remaining <= 0:
                return 1000 * seconds
        return 0.0
