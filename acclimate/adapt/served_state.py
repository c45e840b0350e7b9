"""Carries out the policy's actions on one camera's norm state, and logs each."""

import logging
import threading
from collections.abc import Callable
from typing import Protocol

from acclimate.adapt.events import Decision, notify
from acclimate.adapt.evidence.scenes import REMEMBERED_SCENES
from acclimate.adapt.policy.base import NOT_FINITE
from acclimate.adapt.policy.guard import Action
from acclimate.adapt.sidecar.messages import Checkpoint
from acclimate.bundle.norm_state import NormState
from acclimate.errors import first_line

_SWAP_FAILED = "the engine couldn't load the state"

_log = logging.getLogger("acclimate.guard")


class Swappable(Protocol):
    """What adaptation needs of a camera's engine."""

    @property
    def state(self) -> NormState: ...

    @property
    def version(self) -> int: ...

    def swap(self, state: NormState, /) -> bool:
        """False for a state that gives non-finite logits. It may be slow, or raise."""


class ServedState:
    """The checkpoint changes only with a swap, so an update that isn't served leaves no trace."""

    def __init__(
        self,
        camera: str,
        source: NormState,
        engine: Swappable,
        on_decision: Callable[[Decision], None],
    ) -> None:
        self._camera, self._source, self._engine = camera, source, engine
        self._on_decision = on_decision
        self._newest_version = engine.version
        self._last_action: Action | None = None
        self.checkpoint: Checkpoint | None = None
        if engine.version:  # a saved state, whose statistics count as complete
            tensors = dict(engine.state.tensors)
            self.checkpoint = Checkpoint(tensors, blended_frames=REMEMBERED_SCENES)
        self.lock = threading.Lock()  # held through a swap, and to set the next two
        self.is_closed = self.is_paused = False

    @property
    def version(self) -> int:
        return self._engine.version

    def apply(
        self, action: Action, candidate: Checkpoint | None, frame: int, shift: float | None
    ) -> bool:
        """Whether it swapped."""
        with self.lock:
            if self.is_closed:
                return False
            if self.is_paused:
                action = Action("hold", "learning is paused")
            elif action.verdict != "hold":
                action = self._swap(action, candidate if action.verdict == "publish" else None)
            decision = Decision(*action, self.version, frame, self._camera, shift)
        message = "%s, frame %d: %s, as %s. Serving version %d"
        _log.log(self._log_level(action), message, self._camera, frame, *action, decision.version)
        self._last_action = action
        notify(self._on_decision, decision)
        return action.verdict != "hold"

    def _swap(self, action: Action, checkpoint: Checkpoint | None) -> Action:
        try:
            state = self._source
            if checkpoint:
                state = NormState(self._newest_version + 1, {**state.tensors, **checkpoint.tensors})
            if not self._engine.swap(state):
                return NOT_FINITE
        except Exception as error:
            return Action("hold", f"{_SWAP_FAILED} to {action.verdict}: {first_line(error)}")
        self.checkpoint, self._newest_version = checkpoint, max(self._newest_version, state.version)
        return action

    def _log_level(self, action: Action) -> int:
        last = self._last_action
        if action.reason.startswith(_SWAP_FAILED) and action != last:
            return logging.WARNING
        # A quiet camera is checked every few seconds, for weeks.
        return logging.DEBUG if last and action.verdict == last.verdict == "hold" else logging.INFO
