"""How long to wait before starting again what has failed."""

import time

FIRST_SECONDS = 0.5


class Backoff:
    """Doubles with each failure, and starts over once an attempt has outlasted the longest wait."""

    def __init__(self, longest: float) -> None:
        self._longest, self._seconds = longest, 0.0
        self._attempt_begins = time.monotonic()

    def after_failure(self) -> float:
        if time.monotonic() - self._attempt_begins > self._longest:
            self._seconds = 0.0
        self._seconds = min(max(2 * self._seconds, FIRST_SECONDS), self._longest)
        self._attempt_begins = time.monotonic() + self._seconds
        return self._seconds
