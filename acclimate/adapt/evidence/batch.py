"""What a camera hands to adaptation, and which rows of it a round looks at."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from acclimate.graph.structure import Array

# Any other region is a positive number, which names the same part of every frame.
WHOLE_FRAME, DETECTED_BOX = 0, -1


@dataclass(frozen=True)
class ServedBatch:
    """One row for each frame or crop, with what the engine said of it."""

    frame_numbers: Array  # counted from the camera's first frame; a frame's crops share one
    frames: Array
    class_index: Array
    confidence: Array
    entropy: Array
    familiarity: Array  # the score that a calibration chose for telling strays
    region: Array

    def __len__(self) -> int:
        return len(self.frames)

    def take(self, indices: Array) -> "ServedBatch":
        """A copy of some rows, safe to keep after the caller has reused its memory."""
        return ServedBatch(**{name: column[indices] for name, column in vars(self).items()})


class RegionSampler:
    """Starts each round at the region where the last one stopped, so that all get a turn."""

    def __init__(self) -> None:
        self._resume_at: int | None = None
        self._skipped: set[int] = set()
        self._frame_number, self._position = -1, 0

    def select(self, batch: ServedBatch, most: int) -> Array:
        """The indices of the rows to look at. Call it for every batch, even if `most` is 0."""
        rows: list[int] = []
        for index, key in enumerate(self._keys(batch)):
            if len(rows) == most:
                self._resume_at = key if self._resume_at is None else self._resume_at
            # If a skipped region comes a second time, the awaited one has gone.
            elif self._resume_at in (None, key) or key in self._skipped:
                self._resume_at = None
                self._skipped.clear()
                rows.append(index)
            else:
                self._skipped.add(key)
        return np.array(rows, int)

    def _keys(self, batch: ServedBatch) -> Iterator[int]:
        """A detector's box has no identity, so its position in the frame stands in for one."""
        for number, region in zip(batch.frame_numbers.tolist(), batch.region.tolist(), strict=True):
            self._position = self._position + 1 if number == self._frame_number else 1
            self._frame_number = number
            yield -self._position if region == DETECTED_BOX else region
