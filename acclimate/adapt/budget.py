"""Holds the sidecar to a share of the time, and lets it save up for when it is needed.

The cameras earn equal parts of that share. What one can't save goes to the others.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean

# It can save what it earns in this many seconds.
SAVING_SECONDS = 60.0


class Budget:
    def __init__(self, share: float, clock: Callable[[], float]) -> None:
        self._share, self._clock = share, clock
        self._levels: dict[Account, float] = {}
        self._unclaimed = 1.0  # the level while there is no camera
        self._settled_at = clock()
        self._lock = threading.Lock()

    def open(self) -> "Account":
        """A new camera takes a part of the savings, and brings none."""
        with self._lock:
            self._settle()
            self._levels[account := Account(self)] = fmean(
                self._levels.values() or [self._unclaimed]
            )
        return account

    def close(self, account: "Account") -> None:
        with self._lock:
            self._settle()
            self._unclaimed = self._levels.pop(account)

    def level(self, account: "Account") -> float:
        with self._lock:
            self._settle()
            return self._levels.get(account, 0)

    @contextmanager
    def spending(self, account: "Account") -> Iterator[None]:
        """Work that fails costs nothing: most of its time was spent waiting for a hung sidecar."""
        with self._lock:
            self._settle()
        began = self._clock()
        yield
        with self._lock:
            if account in self._levels:
                capacity = self._share * SAVING_SECONDS / len(self._levels)
                self._levels[account] -= (self._clock() - began) / capacity
            self._settle()

    def _settle(self) -> None:
        now = self._clock()
        earned, self._settled_at = (now - self._settled_at) / SAVING_SECONDS, now
        self._unclaimed = min(self._unclaimed + earned, 1)
        fullest_first = sorted(self._levels.items(), key=lambda item: -item[1])
        left = earned * len(fullest_first)
        for rank, (account, level) in enumerate(fullest_first):
            self._levels[account] = min(level + left / (len(fullest_first) - rank), 1)
            left -= self._levels[account] - level


class Account:
    """One camera's part of a budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget

    @property
    def level(self) -> float:
        """1 when it can save no more, and under 0 when it is in debt."""
        return self._budget.level(self)

    @contextmanager
    def spending(self) -> Iterator[None]:
        with self._budget.spending(self):
            yield

    def close(self) -> None:
        self._budget.close(self)
