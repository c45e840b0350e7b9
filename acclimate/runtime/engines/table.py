"""One engine for any number of norm states, each of which is a row of scales and shifts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

import numpy as np

from acclimate.bundle.norm_state import NormState
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine


class TableEngine:
    """Any thread may call it, one at a time. The engine takes a row for each frame if `mixes`."""

    def __init__(
        self, engine: Engine, row_of: Callable[[NormState], Array], *, mixes: bool
    ) -> None:
        self.engine, self._row_of, self._mixes = engine, row_of, mixes
        self._table: WeakKeyDictionary[NormState, Array] = WeakKeyDictionary()
        # A small call leaves cores idle between layers, and a second call fills those gaps.
        self._callers = ThreadPoolExecutor(2 if engine.is_thread_safe else 1, "acclimate-table")

    def run(
        self, frames: Array, outputs: Sequence[str], states: Sequence[NormState]
    ) -> list[Array]:
        """As `Engine.run`, with a state for each frame."""
        if self._mixes:
            return self.engine.run(frames, outputs, np.stack([self._row(s) for s in states]))
        places = defaultdict(list)
        for place, state in enumerate(states):
            places[state].append(place)

        def run_one(state: NormState) -> list[Array]:
            own, row = places[state], self._row(state)
            return self.engine.run(frames[own], outputs, np.broadcast_to(row, (len(own), len(row))))

        if len(places) == 1:
            return run_one(states[0])
        parts, order = self._callers.map(run_one, places), np.concatenate(list(places.values()))
        return [np.concatenate(part)[np.argsort(order)] for part in zip(*parts, strict=True)]

    def close(self) -> None:
        self._callers.shutdown()
        self.engine.close()

    def _row(self, state: NormState) -> Array:
        if state not in self._table:
            self._table[state] = self._row_of(state)
        return self._table[state]
