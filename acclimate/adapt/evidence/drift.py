"""Notices when a stream's measurements leave the level at which they began."""

from collections.abc import Sequence

import numpy as np

from acclimate.adapt.evidence.batch import WHOLE_FRAME
from acclimate.graph.structure import Array

_REFERENCE_ROWS = 128


class DriftDetector:
    def __init__(self, least_spread: Array | float, threshold: float) -> None:
        """`least_spread` is a floor on the standard deviation between scenes.

        `threshold` is in standard errors.
        """
        self._least_spread, self._threshold = least_spread, threshold
        self.reset()

    def reset(self) -> None:
        self._reference: list[Array] = []
        self._previous: list[Array] = []
        self._first_rows: dict[int, Array] = {}  # by region

    def has_moved(self, rows: Sequence[Array], regions: Sequence[int]) -> bool:
        """`rows` has the measurements of each scene that was seen since the last call."""
        rows = [self._aligned(row, region) for row, region in zip(rows, regions, strict=True)]
        # The newest rows alone show a large change soonest. With the last call's, a small one.
        moved = self._differ(self._reference + self._previous, rows) or self._differ(
            self._reference, self._previous + rows
        )
        if len(self._reference) < _REFERENCE_ROWS:
            self._reference += self._previous
        self._previous = rows
        return moved

    def _aligned(self, row: Array, region: int) -> Array:
        """Starts all regions at one level, or going from sunny ones to shaded would be drift."""
        origin = self._first_rows.setdefault(WHOLE_FRAME, row)
        if region <= WHOLE_FRAME:
            return row
        return np.asarray(origin + row - self._first_rows.setdefault(region, row))

    def _differ(self, earlier: list[Array], later: list[Array]) -> bool:
        if not earlier:
            return False
        spread = np.maximum(np.std(earlier, axis=0), self._least_spread)
        error = spread * np.sqrt(1 / len(earlier) + 1 / len(later))
        change = np.abs(np.mean(later, axis=0) - np.mean(earlier, axis=0))
        return bool((change > self._threshold * error).any())
