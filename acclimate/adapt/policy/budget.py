"""Holds the sidecar to a share of the time, and lets it save up for when it is needed.

The cameras earn equal parts of that share. What one can't save goes to the others.
"""

from collections.abc import Hashable
from statistics import fmean

# It can save what it earns in this many seconds.
SAVING_SECONDS = 60.0


class Budget:
    """A token bucket for each camera. The caller tells it the time, in seconds."""

    def __init__(self, share: float, now: float) -> None:
        self._share, self._refilled_at = share, now
        self._levels: dict[Hashable, float] = {}
        self._unclaimed = 1.0  # the level while there is no camera

    def join(self, camera: Hashable, now: float) -> None:
        """A new camera takes a part of the savings, and brings none."""
        self._refill(now)
        self._levels[camera] = fmean(self._levels.values() or [self._unclaimed])

    def leave(self, camera: Hashable, now: float) -> None:
        self._refill(now)
        self._unclaimed = self._levels.pop(camera)

    def level(self, camera: Hashable, now: float) -> float:
        """1 when the camera can save no more, and under 0 when it is in debt."""
        self._refill(now)
        return self._levels[camera]

    def spend(self, camera: Hashable, seconds: float) -> None:
        self._levels[camera] -= seconds / (self._share * SAVING_SECONDS / len(self._levels))

    def _refill(self, now: float) -> None:
        earned, self._refilled_at = (now - self._refilled_at) / SAVING_SECONDS, now
        self._unclaimed = min(self._unclaimed + earned, 1)
        fullest_first = sorted(self._levels.items(), key=lambda item: -item[1])
        left = earned * len(fullest_first)
        for rank, (camera, level) in enumerate(fullest_first):
            self._levels[camera] = min(level + left / (len(fullest_first) - rank), 1)
            left -= self._levels[camera] - level
