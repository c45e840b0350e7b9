"""A camera's handle on adaptation. Give it frames from one thread; any thread may control it."""

import threading
from collections.abc import Callable

from acclimate.adapt.context import AdaptationContext
from acclimate.adapt.events import Decision, GateEvent
from acclimate.adapt.evidence.batch import ServedBatch
from acclimate.adapt.loop import AdaptationLoop
from acclimate.adapt.served_state import ServedState, Swappable


class Adapter:
    def __init__(
        self,
        context: AdaptationContext,
        camera: str,
        engine: Swappable,
        on_decision: Callable[[Decision], None],
        on_gate: Callable[[GateEvent], None],
    ) -> None:
        """It goes on from the state that `engine` serves. The callbacks run on other threads."""
        self._context, self._camera, self._engine = context, camera, engine
        self._on_decision, self._on_gate = on_decision, on_gate
        self._controls = threading.Lock()
        self._loop = self._new_loop(paused=False)

    @property
    def paused(self) -> bool:
        return self._loop.served.is_paused

    def batch_limit(self) -> int | None:
        """Lock-step ends a batch where its round ends, so the batch size changes no result."""
        return self._loop.room if self._context.lockstep else None

    def observe(self, batch: ServedBatch, version: int) -> None:
        """`version` is that of the state which served the batch."""
        self._loop.observe(batch, version)

    def pause(self, paused: bool) -> None:
        """Once this returns, the state that serves stays."""
        with self._controls, self._loop.served.lock:
            self._loop.served.is_paused = paused

    def reset(self) -> None:
        """Serve the source model again. If the engine raises, nothing changes."""
        with self._controls, self._loop.served.lock:
            if not self._loop.served.is_closed:
                self._engine.swap(self._context.bundle.source_state)
                self._loop.close()
                self._loop = self._new_loop(paused=self.paused)

    def close(self) -> None:
        """An update in progress is dropped."""
        with self._controls, self._loop.served.lock:
            self._loop.close()

    def _new_loop(self, *, paused: bool) -> AdaptationLoop:
        source = self._context.bundle.source_state
        served = ServedState(self._camera, source, self._engine, self._on_decision)
        served.is_paused = paused
        return AdaptationLoop(self._context, served, self._on_gate)
