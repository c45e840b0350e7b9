"""Serves one norm state while the next is loaded, then flips between two batches."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import LOGITS
from acclimate.bundle.norm_state import NormState
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine


@dataclass(eq=False)
class _Slot:
    engine: Engine
    state: NormState | None  # None while it holds nothing fit to serve
    users: int = 0
    busy: threading.Lock = field(default_factory=threading.Lock)


class EnginePool:
    """An engine for each norm state in use, and one on standby.

    So all the cameras that serve the source model share an engine.
    """

    def __init__(self, bundle: Bundle, open_engine: Callable[[Bundle], Engine]) -> None:
        self.bundle, self._open_engine = bundle, open_engine
        self._slots: list[_Slot] = []
        self._lock = threading.Lock()
        self._open()

    def reserve(self, count: int) -> None:
        """Open engines now, and not at the first swap that needs them."""
        with self._lock:
            while len(self._slots) < count:
                self._open()

    def lease(self, state: NormState) -> _Slot | None:
        """None for a state that gives non-finite logits."""
        with self._lock:
            slot = next((s for s in self._slots if s.state is state), None) or self._load(state)
            if slot:
                slot.users += 1
            return slot

    def release(self, slot: _Slot) -> None:
        with self._lock:
            slot.users -= 1

    def close(self) -> None:
        with self._lock:
            for slot in self._slots:
                with slot.busy:
                    slot.engine.close()

    def _open(self) -> _Slot:
        self._slots.append(_Slot(self._open_engine(self.bundle), self.bundle.source_state))
        return self._slots[-1]

    def _load(self, state: NormState) -> _Slot | None:
        unused = [slot for slot in self._slots if not slot.users] or [self._open()]
        # The source model is the likeliest to be wanted again.
        slot = min(unused, key=lambda slot: slot.state is self.bundle.source_state)
        # The batch that began just before the last flip may still be running on it.
        with slot.busy, np.errstate(all="ignore"):
            slot.state = None
            slot.engine.refresh(self.bundle.engine_weights(state))
            # The trial also takes the slow first run out of the serving thread.
            (logits,) = slot.engine.run(self.bundle.reference.frames[:1], [LOGITS])
        if not np.isfinite(logits).all():
            return None
        slot.state = state
        return slot


class SwappingEngine:
    """One camera's engine, on lease from a pool. It starts with the source model."""

    def __init__(self, pool: EnginePool) -> None:
        self._pool = pool
        self._flip = threading.Lock()
        self.state = pool.bundle.source_state
        slot = pool.lease(self.state)
        assert slot
        self._slot = slot

    @property
    def version(self) -> int:
        return self.state.version

    def run(self, frames: Array, outputs: Sequence[str]) -> tuple[int, list[Array]]:
        """The version that served the whole batch, and the outputs."""
        with self._flip:
            slot, version = self._slot, self.version
            slot.busy.acquire()
        try:
            return version, slot.engine.run(frames, outputs)
        finally:
            slot.busy.release()

    def swap(self, state: NormState) -> bool:
        """Blocks its caller, never `run`. A state that gives non-finite logits is refused."""
        if (slot := self._pool.lease(state)) is None:
            return False
        with self._flip:
            previous, self._slot, self.state = self._slot, slot, state
        self._pool.release(previous)
        return True

    def close(self) -> None:
        self._pool.release(self._slot)
