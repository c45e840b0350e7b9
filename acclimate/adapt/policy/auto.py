"""`auto`: sleeps until the picture shifts, then adapts as far as the scenes and the budget allow.

docs/auto.md gives the reasons for each rule.
"""

from dataclasses import replace
from itertools import chain, cycle, islice

import numpy as np

from acclimate.adapt.evidence.batch import DETECTED_BOX
from acclimate.adapt.evidence.scenes import VARIED_SCENES, Scene
from acclimate.adapt.evidence.scores import SourceScores, class_concentration
from acclimate.adapt.evidence.summary import Evidence
from acclimate.adapt.policy.base import Blend, Check, History, Plan, Policy, Step, serve_source
from acclimate.adapt.policy.guard import Action, Guard
from acclimate.graph.structure import Array

_CHANGED = "the picture has changed"
# With no other cause, one frame in this many goes through the source model again.
_FRAMES_FOR_A_PROBE = 64
# The first checks after a change may spend the budget down to a reserve for the next change.
_EAGER_CHECKS, _RESERVE = 4, 0.25
# Hysteresis, so that a stream at the edge of the shift test doesn't go in and out.
_SHIFT_ENDS_BELOW = 0.9
_MOST_STEPS = 3
# While a state fitted to a few scenes is serving, a new scene must be noticed soon.
_SHORT_ROUND = 2
_MOST_CONCENTRATION_FOR_STEPS = 0.05
_MOST_STREAM_WEIGHT = 0.3


class AutoPolicy(Policy):
    looks_while_waiting = True

    def round_length(self, version: int, history: History) -> int:
        return _SHORT_ROUND if version and history.checked_scenes else self.recipe.update_every

    def _schedule(self, evidence: Evidence, history: History) -> tuple[Step, History]:
        if not evidence.this_round:
            return None, history
        if evidence.conditions_changed:
            # This round's frames are from both sides of the change, so the next round's decide.
            # In the background that takes seconds, and the old state is often worse than none.
            must_go = evidence.version and (history.checked_scenes or evidence.in_background)
            return Action("roll back", _CHANGED) if must_go else None, History()
        is_unchecked = not history.checks or _view_is_new(evidence, history)
        if history.checks:
            history = replace(history, last_answers=_last_answers(evidence))
        if is_unchecked or evidence.confidence_changed:
            history = replace(history, check_at=0)
        level = evidence.budget_level
        trains = (
            history.is_shifted
            and evidence.discovered >= history.train_at
            and level >= (_RESERVE if history.checks < _EAGER_CHECKS else 1)
        )
        checks = trains or (evidence.looked_at >= history.check_at and level > 0)
        cannot_wait = is_unchecked and evidence.version and not history.resuming
        if cannot_wait and (evidence.sidecar_is_busy or not checks):
            cause = "the sidecar is busy" if checks else "the budget is spent"
            action = Action("roll back", f"{_CHANGED}, and {cause}")
            return action, replace(history, awaits_confirmation=False)
        if not checks:
            return None, history
        reason = "there are new scenes to learn from" if trains else "a check is due"
        batches = self._batches(evidence, history) if trains else ()
        return Check(reason, evidence, history, evidence.probes, batches), history

    def plan(self, check: Check, source: SourceScores | None) -> Plan:
        assert source is not None
        evidence, history = check.evidence, check.history
        # What serves at the first check after a change was learned in other conditions.
        is_outdated = evidence.version > 0 and not (history.checks or history.resuming)
        rival = 0 if is_outdated else evidence.version
        guard = Guard.on(check.probes, source, rival, self.class_count)
        if not guard.shift > (_SHIFT_ENDS_BELOW if history.is_shifted or history.resuming else 1):
            action = serve_source(evidence, f"there is no shift (level {guard.shift:.2f})")
            return Plan(guard, action, is_shifted=False)
        rollback = guard.judge_served() if self.recipe.guarded else None
        if is_outdated:
            rollback = Action("roll back", _CHANGED)
        if history.resuming and not rollback:
            return Plan(guard, Action("hold", "the saved state still suits the picture"))
        if not check.batches and not self.batch_norms:
            hold = Action("hold", "a step needs more scenes, of more classes")
            return Plan(guard, rollback or hold)
        return self._with_blends(Plan(guard, rollback), check)

    def _after_check(self, check: Check, plan: Plan, history: History) -> History:
        evidence, probes = check.evidence, check.probes
        trained = history.trained_scenes.union(*(check.batches if plan.blends else ()))
        pause = 0 if history.awaits_confirmation else _FRAMES_FOR_A_PROBE * len(probes)
        remembered = len(evidence.scenes if plan.is_shifted else probes)
        return replace(
            history,
            checks=history.checks + 1,
            resuming=False,
            checked_scenes=frozenset(s.number for s in probes if len(probes) < VARIED_SCENES),
            trained_scenes=trained & {scene.number for scene in evidence.scenes},
            check_at=evidence.looked_at + pause,
            train_at=evidence.discovered + min(remembered, _MOST_STEPS * self.recipe.buffer_size),
        )

    def _batches(self, evidence: Evidence, history: History) -> tuple[tuple[int, ...], ...]:
        """Of the scenes that no step has used. The probes are held out, to judge the result."""
        probes, size = evidence.probes, self.recipe.buffer_size
        # A few classes may be all there is, or the shift's doing. No step is safe for both.
        is_skewed = self._concentration(evidence) >= _MOST_CONCENTRATION_FOR_STEPS
        if is_skewed or len(probes) < VARIED_SCENES:
            return ()
        excluded = history.trained_scenes | {scene.number for scene in probes}
        unused = [s.number for s in evidence.scenes if s.number not in excluded and not s.is_stray]
        count = min(round(len(unused) / size), _MOST_STEPS)
        # A short batch repeats some scenes, as each batch size is a CUDA graph of its own.
        newest_first = cycle(reversed(unused))
        return tuple(tuple(islice(newest_first, size)) for _ in range(count))

    def _with_blends(self, plan: Plan, check: Check) -> Plan:
        """The statistics are a running mean over at most as many frames as there are scenes."""
        evidence, concentration = check.evidence, self._concentration(check.evidence)
        scenes = len(evidence.scenes)
        variety = scenes if len(check.probes) >= VARIED_SCENES else evidence.variety
        wanted = np.array([not scene.is_stray for scene in check.probes])
        rows = wanted if wanted.any() and not wanted.all() else None
        blends, total = [], 0 if plan.fallback else evidence.blended_frames
        for size in chain(map(len, check.batches), [int(wanted.sum()) or len(wanted)]):
            total = min(total + size, scenes)
            weights = _stream_weights(self.batch_norms, min(total, variety), concentration)
            blends.append(Blend(size / total, weights))
        blends[-1] = replace(blends[-1], rows=rows)
        return replace(plan, blends=tuple(blends), blended_frames=total)

    def _concentration(self, evidence: Evidence) -> float:
        classes = np.array([scene.class_index for scene in evidence.scenes])
        return class_concentration(classes, self.class_count)


def _stream_weights(layer_count: int, scene_count: float, concentration: float) -> Array:
    """The stream's weight in each BatchNorm layer's statistics.

    The deeper a layer, the more its statistics describe what is in the picture, and the more
    scenes and classes it takes to average that out.
    """
    depth = np.linspace(0, 1, layer_count)
    content = 0.5 * 16**depth * (1 / scene_count + depth * concentration)
    return np.asarray(_MOST_STREAM_WEIGHT / (1 + content))


def _view_is_new(evidence: Evidence, history: History) -> bool:
    """A state fitted to a few scenes must be checked again when a new scene or answer appears."""
    if not (history.is_shifted and history.checked_scenes):
        return False
    return any(
        scene.number not in history.checked_scenes
        or (evidence.version and scene.class_index != history.last_answers.get(region))
        for region, scene in _newest_by_region(evidence.this_round).items()
    )


def _last_answers(evidence: Evidence) -> dict[int, int]:
    return {key: scene.class_index for key, scene in _newest_by_region(evidence.scenes).items()}


def _newest_by_region(scenes: tuple[Scene, ...]) -> dict[int, Scene]:
    """Each scene among a detector's boxes counts as a region of its own."""
    return {-s.number if s.region == DETECTED_BOX else s.region: s for s in scenes}
