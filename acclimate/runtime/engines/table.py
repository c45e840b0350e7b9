"""One engine for any number of norm states, each of which is a row of scales and shifts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from acclimate.bundle.norm_state import NormState
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine


class TableEngine:
    """Any thread may call it, one at a time."""

    def __init__(
        self, engine: Engine, row_of: Callable[[NormState], Array], *, shared_by: int | None
    ) -> None:
        """If the engine takes one row for a whole batch, `shared_by` is the best size for that."""
        self.engine, self._row_of, self._shared_by = engine, row_of, shared_by
        self._table: WeakKeyDictionary[NormState, Array] = WeakKeyDictionary()

    def run(
        self, frames: Array, outputs: Sequence[str], states: Sequence[NormState]
    ) -> list[Array]:
        """As `Engine.run`, with a state for each frame."""
        if self._shared_by is None:
            return self.engine.run(frames, outputs, np.stack([self._row(s) for s in states]))
        places = defaultdict(list)
        for place, state in enumerate(states):
            places[state].append(place)
        order, parts = [], []
        for state, own in places.items():
            for start in range(0, len(own), self._shared_by):
                chunk, row = own[start : start + self._shared_by], self._row(state)
                rows = np.broadcast_to(row, (len(chunk), len(row)))
                parts.append(self.engine.run(frames[chunk], outputs, rows))
                order += chunk
        return [np.concatenate(part)[np.argsort(order)] for part in zip(*parts, strict=True)]

    def close(self) -> None:
        self.engine.close()

    def _row(self, state: NormState) -> Array:
        if state not in self._table:
            self._table[state] = self._row_of(state)
        return self._table[state]
