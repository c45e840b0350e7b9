"""Holds the sidecar to a share of the time, and lets it save up for when it is needed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# It can save what it earns in this many seconds.
SAVING_SECONDS = 60.0


class Budget:
    def __init__(self, share: float, clock: Callable[[], float]) -> None:
        self._share, self._clock = share, clock
        self._credit = self._capacity = share * SAVING_SECONDS
        self._settled_at = clock()

    @property
    def level(self) -> float:
        """1 when it can save no more, and under 0 when it is in debt."""
        self._settle(self._share)
        return self._credit / self._capacity

    @contextmanager
    def spending(self) -> Iterator[None]:
        self._settle(self._share)
        yield
        self._settle(self._share - 1)

    def _settle(self, rate: float) -> None:
        now = self._clock()
        self._credit = min(self._credit + rate * (now - self._settled_at), self._capacity)
        self._settled_at = now
