"""The frames that the next update learns from."""

from abc import ABC, abstractmethod

import numpy as np

from acclimate.graph.structure import Array


class Buffer(ABC):
    """Keeps frames in the storage that it is given."""

    def __init__(self, storage: Array, seed: int) -> None:
        self._storage = storage
        self._random = np.random.default_rng(seed)
        self.classes: list[int] = []  # the predicted class in each used slot

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def ungated_room(self) -> int:
        """How many frames it takes without asking the gate."""
        return 0

    def add(self, frame: Array, class_index: int) -> None:
        slot = len(self) if len(self) < len(self._storage) else self._evict()
        self._storage[slot] = frame
        self.classes[slot : slot + 1] = [class_index]

    @abstractmethod
    def after_update(self) -> None: ...

    @abstractmethod
    def _evict(self) -> int:
        """The slot to overwrite when all are in use."""


class BalancedBuffer(Buffer):
    """Evicts a random frame of a largest predicted class."""

    @property
    def ungated_room(self) -> int:
        # Under heavy shift almost nothing passes the gate until the first updates have run.
        return len(self._storage) - len(self)

    def after_update(self) -> None:
        """Its frames serve many updates."""

    def _evict(self) -> int:
        _, slot_class, counts = np.unique(self.classes, return_inverse=True, return_counts=True)
        return int(self._random.choice(np.flatnonzero(counts[slot_class] == counts.max())))


class RecentBuffer(Buffer):
    """The newest frames since the last update."""

    _evictions = 0

    def after_update(self) -> None:
        self.classes.clear()
        self._evictions = 0

    def _evict(self) -> int:
        self._evictions += 1
        return (self._evictions - 1) % len(self._storage)


BUFFERS: dict[str, type[Buffer]] = {"balanced": BalancedBuffer, "recent": RecentBuffer}
