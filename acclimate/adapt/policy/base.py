"""The three questions that every policy answers, and the data that they take and give.

`schedule` says what follows a round. If that is a `Check`, the sidecar scores the source model,
and `plan` tells it whether to train. `judge` then turns the reply into an `Action`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from acclimate.adapt.evidence.scenes import Scene
from acclimate.adapt.evidence.scores import Scores, SourceScores
from acclimate.adapt.evidence.summary import Evidence
from acclimate.adapt.methods import Recipe
from acclimate.adapt.policy.guard import Action, Guard
from acclimate.graph.structure import Array

NOT_FINITE = Action("hold", "the candidate is not finite")


@dataclass(frozen=True, kw_only=True)
class History:
    """What has been done since the picture last changed. Scenes are given by their numbers."""

    awaits_confirmation: bool = False  # the last candidate won on a few scenes, for the first time
    rollback: tuple[int, Action] | None = None  # a version that must stop serving, and why
    is_shifted: bool = False
    resuming: bool = False  # a saved state serves, and has not been checked yet
    checks: int = 0
    checked_scenes: frozenset[int] = frozenset()  # by the last check, if they were few
    trained_scenes: frozenset[int] = frozenset()
    last_answers: Mapping[int, int] = field(default_factory=dict)  # for each region
    check_at: int = 0  # in frames looked at
    train_at: int = 0  # in scenes discovered


@dataclass(frozen=True)
class Check:
    """Ask the sidecar for scores on the probes and, if `Policy.plan` agrees, for a candidate."""

    reason: str
    evidence: Evidence
    history: History
    probes: tuple[Scene, ...]
    batches: tuple[tuple[int, ...], ...] = ()  # for each step: scenes' numbers, or buffer slots


@dataclass(frozen=True)
class Blend:
    """How a batch moves BatchNorm's statistics under `auto`."""

    momentum: float  # this batch's weight against the earlier ones'
    stream_weights: Array  # for each layer, the stream's weight against the source's
    rows: Array | None = None  # a mask of the probes that count, if not all do


@dataclass(frozen=True)
class Plan:
    """What to do once the source model's scores are known."""

    guard: Guard | None
    # What is done unless a candidate is published. With one, training starts from the source.
    fallback: Action | None = None
    is_shifted: bool = True
    # For each batch, and last for the probes. With none, no candidate is made.
    blends: tuple[Blend | None, ...] = ()
    blended_frames: int = 0


Step = Action | Check | None


@dataclass(frozen=True)
class Policy(ABC):
    recipe: Recipe
    class_count: int
    batch_norms: int

    looks_while_waiting: ClassVar[bool] = False
    """Whether rounds go on in the background while the camera waits for a check."""

    def round_length(self, version: int, history: History) -> int:
        return self.recipe.update_every

    def schedule(self, evidence: Evidence, history: History) -> tuple[Step, History]:
        step, after = self._schedule(evidence, history)
        if history.rollback and history.rollback[0] == evidence.version:
            step = history.rollback[1]  # it still serves, so its swap failed
        return step, _expecting(step, evidence, after)

    @abstractmethod
    def plan(self, check: Check, source: SourceScores | None) -> Plan:
        """`source` is None for a check without probes."""

    def judge(
        self, check: Check, plan: Plan, candidate: Scores | None
    ) -> tuple[Action | None, History]:
        """`candidate` is None if none was made, or if it isn't finite."""
        action = plan.fallback or (NOT_FINITE if plan.blends else None)
        awaits = check.history.awaits_confirmation and plan.is_shifted and not plan.blends
        if candidate is not None:
            action, awaits = self._judge_candidate(check, plan, candidate)
        history = replace(check.history, awaits_confirmation=awaits, is_shifted=plan.is_shifted)
        for step in (plan.fallback, action):
            history = _expecting(step, check.evidence, history)
        return action, self._after_check(check, plan, history)

    @abstractmethod
    def _schedule(self, evidence: Evidence, history: History) -> tuple[Step, History]: ...

    def _after_check(self, check: Check, plan: Plan, history: History) -> History:
        return history

    def _judge_candidate(self, check: Check, plan: Plan, scores: Scores) -> tuple[Action, bool]:
        action, awaits = Action("publish", "the guard is lifted"), False
        if plan.guard and self.recipe.guarded:
            action = plan.guard.judge_candidate(scores)
            # Confidence swings from one frame of a scene to the next, so one gain proves little.
            is_proven = plan.guard.is_varied or check.history.awaits_confirmation
            if awaits := action.verdict == "publish" and not is_proven:
                action = Action("hold", f"{action.reason}, which a second frame must confirm")
        if plan.fallback and action.verdict == "hold":
            action = plan.fallback
        elif plan.fallback:
            action = action._replace(reason=f"{plan.fallback.reason}, and {action.reason}")
        return action, awaits


def serve_source(evidence: Evidence, reason: str) -> Action:
    return Action("roll back" if evidence.version else "hold", reason)


def _expecting(step: Step, evidence: Evidence, history: History) -> History:
    """Notes a roll-back, so that the next round can tell whether it happened."""
    if isinstance(step, Action) and step.restores_source and evidence.version:
        return replace(history, rollback=(evidence.version, step))
    return history
