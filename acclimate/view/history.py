"""Each camera's last few minutes, as differences between samples of its totals."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from acclimate.serving.status import CameraStatus, Counters

SECONDS_KEPT = 180


class Point(NamedTuple):
    time: float
    rate: float
    confidence: float | None
    shift: float | None
    published: int
    held: int
    rolled_back: int


@dataclass
class _Track:
    sampled_at: float
    counters: Counters
    points: deque[Point] = field(default_factory=lambda: deque(maxlen=SECONDS_KEPT))


class History:
    def __init__(self) -> None:
        self._tracks: dict[str, _Track] = {}

    def points(self, camera: str) -> list[Point]:
        return list(self._tracks[camera].points) if camera in self._tracks else []

    def sample(self, cameras: list[CameraStatus], now: float) -> None:
        """About once a second. A camera that has ended is forgotten."""
        earlier, self._tracks = self._tracks, {}
        for camera in cameras:
            track = earlier.get(camera.name) or _Track(now, camera.counters)
            frames = camera.counters.frames - track.counters.frames
            # It counts from 0 again on another worker.
            if now > track.sampled_at and frames >= 0:
                verdicts = camera.counters.verdicts - track.counters.verdicts
                confidence = camera.counters.confidence - track.counters.confidence
                point = Point(
                    now,
                    frames / (now - track.sampled_at),
                    confidence / frames if frames else None,
                    camera.shift,
                    verdicts["publish"],
                    verdicts["hold"],
                    verdicts["roll back"] + verdicts["reset"],
                )
                track.points.append(point)
            self._tracks[camera.name] = _Track(now, camera.counters, track.points)
