"""Notices when a stream's measurements leave the level at which they began."""

import numpy as np

from acclimate.graph.structure import Array

_REFERENCE_ROWS = 128


class Drift:
    def __init__(self, least_spread: Array | float, threshold: float) -> None:
        """`least_spread` is how much one scene differs from the next, if too few have shown it.

        `threshold` is in standard errors.
        """
        self._least_spread, self._threshold = least_spread, threshold
        self._reference: list[Array] = []
        self._previous: list[Array] = []

    def has_moved(self, rows: list[Array]) -> bool:
        """`rows` has the measurements of each scene that was seen since the last call."""
        # The newest rows alone show a large change soonest. With the last call's, a small one.
        moved = self._differ(self._reference + self._previous, rows) or self._differ(
            self._reference, self._previous + rows
        )
        if len(self._reference) < _REFERENCE_ROWS:
            self._reference += self._previous
        self._previous = rows
        return moved

    def _differ(self, earlier: list[Array], later: list[Array]) -> bool:
        if not earlier:
            return False
        spread = np.maximum(np.std(earlier, axis=0), self._least_spread)
        error = spread * np.sqrt(1 / len(earlier) + 1 / len(later))
        change = np.abs(np.mean(later, axis=0) - np.mean(earlier, axis=0))
        return bool((change > self._threshold * error).any())
