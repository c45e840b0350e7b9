"""Serves every camera's norm state, and loads a new one while the old one serves on.

Up to two states are folded into an engine each, which is fastest. Beyond that one engine reads
them from a table, so that memory stays flat and a batch can mix cameras.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import LOGITS
from acclimate.bundle.norm_state import NormState
from acclimate.errors import EngineError, first_line
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine
from acclimate.runtime.engines.choice import EngineChoice
from acclimate.runtime.engines.int8_check import Int8Check
from acclimate.runtime.engines.table import TableEngine

MOST_FOLDED_STATES = 2


class Answers(NamedTuple):
    """For one camera's frames."""

    version: int
    outputs: dict[str, Array]
    float_frames: int = 0  # those that an INT8 engine left to floating point


@dataclass(eq=False)
class _Slot:
    engine: Engine | TableEngine
    state: NormState | None = None  # the one that is folded in
    batches: int = 0  # that are running on it, or about to
    lock: threading.Lock = field(default_factory=threading.Lock)

    def run(self, frames: Array, names: Sequence[str], states: Sequence[NormState]) -> list[Array]:
        with self.lock:
            if isinstance(self.engine, TableEngine):
                return self.engine.run(frames, names, states)
            return self.engine.run(frames, names)


class SwappingEngine:
    """One camera's place in a pool."""

    def __init__(self, pool: "EnginePool", camera: str) -> None:
        self.state = self.next_state = pool.bundle.source_state
        self.int8_check = Int8Check(camera)
        self._pool = pool

    @property
    def version(self) -> int:
        return self.state.version

    def swap(self, state: NormState) -> bool:
        """Blocks its caller, and never a batch. A state that gives non-finite logits is refused.

        After that, or an EngineError, the old state serves on.
        """
        return self._pool.swap(self, state)

    def close(self) -> None:
        self._pool.remove(self)


class EnginePool:
    """Its lock covers only bookkeeping. No engine is run, built or refreshed under it."""

    def __init__(self, bundle: Bundle, choice: EngineChoice) -> None:
        self.bundle, self._choice = bundle, choice
        self._cameras: set[SwappingEngine] = set()
        self._lock, self._opening_table = threading.Condition(), threading.Lock()
        self._folded = [_Slot(choice.open_classifier(bundle), bundle.source_state)]
        self._table: _Slot | None = None
        self._float: _Slot | None = None
        self._closed = False
        if choice.precision == "int8":
            self._float = _Slot(choice.in_float().open_table(bundle))

    def add(self, camera: str, state: NormState | None = None) -> SwappingEngine:
        """It starts with `state`, or else the source model."""
        added = SwappingEngine(self, camera)
        if not self.swap(added, state or self.bundle.source_state):
            raise EngineError(f"{self._choice} overflows on the saved state of {camera}")
        return added

    def remove(self, camera: SwappingEngine) -> None:
        with self._lock:
            self._cameras.discard(camera)

    def reserve(self, cameras: int) -> None:
        """Open now the engines that so many adapting cameras need, and not at their first swap."""
        if cameras > MOST_FOLDED_STATES:
            self._open_table()
        while not self._table and len(self._folded) <= cameras:
            slot = _Slot(self._choice.open_classifier(self.bundle), self.bundle.source_state)
            with self._lock:
                self._folded.append(slot)

    def run(
        self, batch: Sequence[tuple[SwappingEngine, Array]], names: Sequence[str]
    ) -> list[Answers]:
        """Each camera's frames under its own state. Those that share an engine run together."""
        names = list(dict.fromkeys([*names, LOGITS])) if self._float else names
        answers: dict[int, Answers] = {}
        with self._holding([camera for camera, _ in batch]) as (states, groups):
            for slot, members in groups.items():
                parts = [batch[member][1] for member in members]
                frames = np.concatenate(parts) if parts[1:] else parts[0]
                each = [states[m] for m, part in zip(members, parts, strict=True) for _ in part]
                results, start = slot.run(frames, names, each), 0
                for member, part in zip(members, parts, strict=True):
                    own = [values[start : start + len(part)] for values in results]
                    outputs = dict(zip(names, own, strict=True))
                    answers[member] = self._reviewed(*batch[member], states[member], outputs)
                    start += len(part)
        return [answers[member] for member in range(len(batch))]

    def swap(self, camera: SwappingEngine, state: NormState) -> bool:
        with self._lock:
            if self._slot_with(state):
                return self._flip(camera, state)
            camera.next_state = state
            wanted = {other.next_state for other in self._cameras} | {state}
        try:
            with np.errstate(all="ignore"):
                load = self._fold if len(wanted) <= MOST_FOLDED_STATES else self._add_row
                return load(camera, state)
        except EngineError:
            raise
        except Exception as error:  # memory ran out, or PyTorch or pycuda failed
            raise EngineError(f"{self._choice} can't load it: {first_line(error)}") from error
        finally:
            camera.next_state = camera.state
            self._close_spare_engines()

    def close(self) -> None:
        with self._lock:
            slots, self._closed = [*self._folded, self._table, self._float], True
            self._folded, self._table, self._float = [], None, None
        for slot in filter(None, slots):
            self._when_idle(slot, slot.engine.close)

    @contextmanager
    def _holding(
        self, cameras: Sequence[SwappingEngine]
    ) -> Iterator[tuple[list[NormState], dict[_Slot, list[int]]]]:
        """Their states, and which of them each engine serves. Those stay as they are meanwhile."""
        groups: dict[_Slot, list[int]] = defaultdict(list)
        with self._lock:
            states = [camera.state for camera in cameras]
            for member, state in enumerate(states):
                if (slot := self._slot_with(state) or self._table) is None:
                    raise EngineError("the engines are closed")
                groups[slot].append(member)
            for slot in groups:
                slot.batches += 1
        try:
            yield states, groups
        finally:
            with self._lock:
                for slot in groups:
                    slot.batches -= 1
                self._lock.notify_all()

    def _reviewed(
        self, camera: SwappingEngine, frames: Array, state: NormState, outputs: dict[str, Array]
    ) -> Answers:
        if not (in_float := self._float):
            return Answers(state.version, outputs)

        def run_in_float(some: Array) -> dict[str, Array]:
            results = in_float.run(some, list(outputs), [state] * len(some))
            return dict(zip(outputs, results, strict=True))

        replaced = camera.int8_check.review(frames, state.version, outputs, run_in_float)
        return Answers(state.version, outputs, replaced)

    def _slot_with(self, state: NormState) -> _Slot | None:
        return next((slot for slot in self._folded if slot.state is state), None)

    def _standbys(self) -> list[_Slot]:
        """The last is the likeliest to be wanted again as it is."""
        in_use = {self._slot_with(camera.state) for camera in self._cameras}
        spare = [slot for slot in self._folded if slot not in in_use]
        return sorted(spare, key=lambda slot: slot.state is self.bundle.source_state)

    def _flip(self, camera: SwappingEngine, state: NormState) -> bool:
        camera.state = camera.next_state = state
        self._cameras.add(camera)
        return True

    def _fold(self, camera: SwappingEngine, state: NormState) -> bool:
        with self._lock:
            if slot := next(iter(self._standbys()), None):
                self._folded.remove(slot)
        slot = slot or _Slot(self._choice.open_classifier(self.bundle))
        assert isinstance(slot.engine, Engine)
        try:
            self._when_idle(slot, partial(slot.engine.refresh, self.bundle.engine_weights(state)))
            # The trial also takes the slow first run out of the serving thread.
            slot.state = state if self._is_finite(slot, state) else None
        except BaseException:
            slot.engine.close()  # it may hold half of each state
            raise
        with self._lock:
            self._folded.append(slot)
            return slot.state is state and self._flip(camera, state)

    def _add_row(self, camera: SwappingEngine, state: NormState) -> bool:
        is_finite = self._is_finite(self._open_table(), state)
        with self._lock:
            return is_finite and self._flip(camera, state)

    def _is_finite(self, slot: _Slot, state: NormState) -> bool:
        (logits,) = slot.run(self.bundle.reference.frames[:1], [LOGITS], [state])
        # INT8 turns any number into a finite one.
        fits = not self._float or slot is self._float or self._is_finite(self._float, state)
        return bool(np.isfinite(logits).all()) and fits

    def _open_table(self) -> _Slot:
        with self._opening_table:
            self._table = self._table or _Slot(self._choice.open_table(self.bundle))
            return self._table

    def _close_spare_engines(self) -> None:
        with self._lock:
            states, source = {camera.state for camera in self._cameras}, self.bundle.source_state
            if self._closed:
                spare = self._folded
            elif self._table and len(states) > MOST_FOLDED_STATES:
                kept = source in states and self._slot_with(source)
                spare = [slot for slot in self._folded if slot is not kept]
            else:
                spare = self._standbys()[:-MOST_FOLDED_STATES]
            self._folded = [slot for slot in self._folded if slot not in spare]
        for slot in spare:
            self._when_idle(slot, slot.engine.close)

    def _when_idle(self, slot: _Slot, change: Callable[[], None]) -> None:
        """For an engine that no new batch can reach. One that began earlier may still be on it."""
        with self._lock:
            self._lock.wait_for(lambda: not slot.batches)
        with slot.lock:
            change()
