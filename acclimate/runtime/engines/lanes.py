"""Overlaps uploads with compute: a batch goes in chunks through two lanes that take turns."""

from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from acclimate.graph.structure import Array


class Lane(Protocol):
    """Pinned and device buffers for one chunk."""

    def start(self, inputs: Sequence[Array], outputs: Sequence[str]) -> None:
        """Queue the upload, the compute and the download, and return without waiting."""

    def finish(self, count: int, outputs: Sequence[str]) -> list[Array]:
        """Wait, and copy the results out of the lane's buffers."""


def chunk_size(batch_size: int) -> int:
    """Large enough to fill a GPU, and small enough that most uploads are hidden."""
    return min(batch_size, max(32, batch_size // 4), 128)


def run_in_lanes(
    lanes: Sequence[Lane], chunk: int, inputs: Sequence[Array], outputs: Sequence[str]
) -> list[Array]:
    running: deque[tuple[Lane, int]] = deque()
    results = []

    def finish_oldest() -> None:
        lane, count = running.popleft()
        results.append(lane.finish(count, outputs))

    for number, start in enumerate(range(0, len(inputs[0]), chunk)):
        if len(running) == len(lanes):
            finish_oldest()
        lane, parts = lanes[number % len(lanes)], [each[start : start + chunk] for each in inputs]
        lane.start(parts, outputs)
        running.append((lane, len(parts[0])))
    while running:
        finish_oldest()
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]
