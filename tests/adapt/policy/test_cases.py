"""The rules of docs/auto.md as tables of cases. No data, model, thread or process is involved."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

from acclimate.adapt.evidence.appearance import USUAL_CONDITIONS
from acclimate.adapt.evidence.scenes import Scene
from acclimate.adapt.evidence.scores import SourceScores
from acclimate.adapt.evidence.summary import Evidence
from acclimate.adapt.policy.auto import AutoPolicy
from acclimate.adapt.policy.base import Check, History
from acclimate.adapt.policy.published import PublishedPolicy
from tests.adapt.builders import manifest, recipe_for_model, scores

# Distances from BatchNorm's statistics, for 16 scenes. One scene needs the large one.
CLEAN, BORDERLINE, SHIFTED = 0.05, 0.163, 1.0


def policy(method="auto", norm="batch", classes=1000, **options):
    kind = AutoPolicy if method == "auto" else PublishedPolicy
    recipe = recipe_for_model(method, manifest(norm, classes), **options)
    return kind(recipe, classes, 8 * (norm == "batch"))


AUTO, VIT, TENT = policy(), policy(norm="layer"), policy("tent")


def seen(count, *, classes=None, confidence=0.7, version=0, strays=(), light=0.0, **evidence):
    """The last `count` frames each showed another scene. Scenes are numbered from 0."""
    regions = np.resize(evidence.pop("regions", 0), count)
    classes = np.resize(range(count) if classes is None else classes, count)
    scenes = tuple(
        Scene(
            number=index,
            seen_at=1000 - count + 1 + index,
            region=regions[index],
            conditions=USUAL_CONDITIONS + light,
            class_index=classes[index],
            confidence=confidence,
            version=version,
            is_stray=index in strays,
        )
        for index in range(count)
    )
    usual = {"variety": count, "looked_at": 1000, "discovered": count, "round_length": 16}
    return Evidence(scenes=scenes, version=version, **usual | evidence)


NEW, RESUMING = History(), History(resuming=True)
ASLEEP = History(checks=1, check_at=2000)
ADAPTING = History(checks=1, check_at=2000, is_shifted=True)
SETTLED = replace(ADAPTING, checks=4)
ONE_SCENE = replace(ADAPTING, checked_scenes=frozenset([0]), last_answers={0: 0}, train_at=99)
CONFIRMING = replace(ONE_SCENE, awaits_confirmation=True, check_at=0)
TWO_BAYS = replace(ONE_SCENE, checked_scenes=frozenset([0, 1]), last_answers={1: 0, 2: 1})


@dataclass
class Case:
    """`outcome` is the verdict, or None for no decision. With a `candidate`, it must train."""

    evidence: Evidence
    history: History
    outcome: str | None
    reason: str = ""
    asks: bool = True
    steps: int = 0
    distance: float = SHIFTED
    source: float = 0.6  # the source model's confidence
    candidate: float | None = None
    candidate_classes: list[int] | None = None
    policy: object = AUTO

    def run(self):
        """The check, the plan, the action and the next history."""
        step, history = self.policy.schedule(self.evidence, self.history)
        if not isinstance(step, Check):
            return None, None, step, history
        classes = [scene.class_index for scene in step.probes]
        distance = self.distance if self.policy.batch_norms else None
        source = SourceScores(scores(classes, self.source), distance) if classes else None
        plan, candidate = self.policy.plan(step, source), None
        if plan.blends and self.candidate is not None and np.isfinite(self.candidate):
            candidate = scores(self.candidate_classes or classes, self.candidate)
        return step, plan, *self.policy.judge(step, plan, candidate)


def alone(*arguments, **settings):
    """A case that is decided without the sidecar."""
    return Case(*arguments, asks=False, **settings)


CASES = {
    # When it checks
    "a clean stream is left alone": Case(seen(16), NEW, "hold", "no shift", distance=CLEAN),
    "and then it sleeps": alone(seen(64), ASLEEP, None),
    "until a check is due": Case(seen(16), replace(ASLEEP, check_at=1000), "hold", distance=CLEAN),
    "or confidence moves": Case(seen(16, confidence_changed=True), ASLEEP, "hold", distance=CLEAN),
    "frames that show nothing decide nothing": alone(seen(0, version=3), NEW, None),
    "a round across a change decides nothing": alone(
        seen(16, version=3, conditions_changed=True), ADAPTING, None
    ),
    "but in the background its state goes at once": alone(
        seen(16, version=3, conditions_changed=True, in_background=True), ADAPTING, "roll back"
    ),
    # Shift
    "a shift is met at the first check": Case(seen(16), NEW, "publish", candidate=0.7),
    "a borderline shift doesn't begin": Case(seen(16), NEW, "hold", distance=BORDERLINE),
    "nor end": Case(seen(16), ADAPTING, "publish", distance=BORDERLINE, candidate=0.7),
    "low confidence tips it": Case(
        seen(16), NEW, "publish", distance=BORDERLINE, source=0.3, candidate=0.7
    ),
    "the end of a shift restores the source": Case(
        seen(64, version=3), ADAPTING, "roll back", "no shift", steps=3, distance=CLEAN
    ),
    "without BatchNorm, usual photos are clean": Case(
        seen(16), NEW, "hold", "no shift", source=0.7, policy=VIT
    ),
    "and unusual ones are shifted": Case(
        seen(32, light=-0.6), ADAPTING, "publish", steps=1, source=0.7, candidate=0.7, policy=VIT
    ),
    "as are unsure ones": Case(
        seen(32), ADAPTING, "publish", steps=1, source=0.5, candidate=0.7, policy=VIT
    ),
    # After a change of picture
    "a new state replaces the old, however sure that was": Case(
        seen(16, version=3, confidence=1.0), NEW, "publish", "changed", candidate=0.6
    ),
    "or else the source does": Case(
        seen(16, version=3), NEW, "roll back", "changed", candidate=0.3
    ),
    "at once, if the budget is spent": alone(
        seen(16, version=3, budget_level=-0.1), NEW, "roll back", "budget is spent"
    ),
    "or the sidecar is busy": alone(
        seen(16, version=3, sidecar_is_busy=True), NEW, "roll back", "sidecar is busy"
    ),
    "a checked state waits its turn": Case(
        seen(16, version=3, sidecar_is_busy=True), ADAPTING, "publish", candidate=0.7
    ),
    # Gradient steps
    "three steps at most": Case(seen(64), ADAPTING, "publish", steps=3, candidate=0.7),
    "none on a few classes": Case(seen(64, classes=[1, 2, 3]), ADAPTING, "publish", candidate=0.7),
    "none when one view keeps returning": Case(
        seen(64, variety=3), ADAPTING, "hold", "confirm", candidate=0.7
    ),
    "none on scenes that were used": Case(
        seen(64), replace(ADAPTING, trained_scenes=frozenset(range(48))), "publish", candidate=0.7
    ),
    "none on strays": Case(seen(64, strays=range(48)), ADAPTING, "publish", candidate=0.7),
    "without BatchNorm, no step means no update": Case(
        seen(1), NEW, "hold", "needs more scenes", source=0.3, policy=VIT
    ),
    # The budget
    "no check in debt": alone(seen(16, budget_level=0), NEW, None),
    "a change may spend the reserve": Case(
        seen(16, budget_level=0.1), NEW, "publish", candidate=0.7
    ),
    "the next updates may not": alone(seen(64, budget_level=0.2), ADAPTING, None),
    "but may spend down to it": Case(
        seen(64, budget_level=0.3), ADAPTING, "publish", steps=3, candidate=0.7
    ),
    "later ones wait until it is full": alone(seen(64, budget_level=0.9), SETTLED, None),
    # The guard
    "a worse candidate is held": Case(seen(16), NEW, "hold", "source model", candidate=0.4),
    "so is one behind the served state": Case(
        seen(16, version=3, confidence=0.9), ADAPTING, "hold", "served state", candidate=0.7
    ),
    "and one that isn't finite": Case(seen(16), NEW, "hold", "not finite", candidate=np.nan),
    "a served state behind the source goes": Case(
        seen(16, version=3, confidence=0.3), ADAPTING, "roll back", "served state", candidate=0.3
    ),
    "a collapsed candidate resets": Case(
        seen(16, version=3), ADAPTING, "reset", "collapsed", candidate=1, candidate_classes=[7] * 16
    ),
    "one class of two is not spread over both": Case(
        seen(16, classes=[0]),
        NEW,
        "hold",
        source=0.8,
        candidate=0.78,
        candidate_classes=[0, 1] * 8,
        policy=policy(classes=2),
    ),
    # A few scenes
    "one gain is not enough": Case(seen(1), NEW, "hold", "confirm", candidate=0.8),
    "two running are": Case(seen(1), CONFIRMING, "publish", candidate=0.8),
    "if they are large": Case(seen(1), CONFIRMING, "hold", candidate=0.63),
    "and confident": Case(seen(1), CONFIRMING, "hold", "only 0.30", source=0.1, candidate=0.3),
    "the same view is not checked again": alone(seen(1, version=3), ONE_SCENE, None),
    "a new scene is": Case(seen(2, classes=[0], version=3), ONE_SCENE, "hold", candidate=0.7),
    "a new answer is": Case(seen(1, classes=[5], version=3), ONE_SCENE, "hold", candidate=0.7),
    "a new scene with no budget restores the source": alone(
        seen(2, version=3, budget_level=0), ONE_SCENE, "roll back"
    ),
    "so does a change of picture": alone(
        seen(1, version=3, conditions_changed=True), ONE_SCENE, "roll back", "changed"
    ),
    "two regions may answer differently": alone(seen(2, version=3, regions=[1, 2]), TWO_BAYS, None),
    "but either's new answer is checked": Case(
        seen(2, classes=[1], version=3, regions=[1, 2]), TWO_BAYS, "hold", candidate=0.7
    ),
    # A saved state
    "it stays while it suits": Case(seen(16, version=3), RESUMING, "hold", "still suits"),
    "even while the sidecar starts": Case(
        seen(16, version=3, sidecar_is_busy=True), RESUMING, "hold", "still suits"
    ),
    "and goes on a clean picture": Case(seen(16, version=3), RESUMING, "roll back", distance=CLEAN),
    # The published methods
    "a round ends in an update, shifted or not": Case(
        seen(16, buffered=64), NEW, "publish", steps=1, distance=CLEAN, candidate=0.6, policy=TENT
    ),
    "unless the buffer is empty": alone(seen(16), NEW, None, policy=TENT),
    "which leaves a good state serving": Case(seen(16, version=3), NEW, None, policy=TENT),
    "but not a bad one": Case(seen(16, version=3, confidence=0.3), NEW, "roll back", policy=TENT),
    "a clean fixed camera is not learned from": Case(
        seen(4, buffered=64), NEW, "hold", "few scenes", steps=1, distance=CLEAN, policy=TENT
    ),
    "nor is an outage": alone(seen(0, buffered=64), NEW, "hold", "show nothing", policy=TENT),
    "with the guard lifted, anything finite is published": Case(
        seen(0, buffered=64),
        NEW,
        "publish",
        steps=1,
        candidate=0.0,
        policy=policy("tent", guard=False),
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_case(case):
    check, plan, action, _ = case.run()
    assert (check is not None) == case.asks
    assert (action.verdict if action else None) == case.outcome
    assert case.reason in (action.reason if action else "")
    if check:
        assert len(check.batches) == case.steps
        assert bool(plan.blends) == (case.candidate is not None)


def test_steps_use_neither_the_probes_nor_strays_nor_any_scene_twice():
    evidence = seen(64, strays=range(0, 64, 3))
    check, plan, _, history = Case(evidence, ADAPTING, "", candidate=0.7).run()
    assert check.reason == "there are new scenes to learn from"
    assert sorted(sum(check.batches, ())) == [number for number in range(48) if number % 3]
    assert plan.blends[-1].rows.tolist() == [not scene.is_stray for scene in check.probes]
    assert AUTO.schedule(evidence, replace(history, train_at=0))[0].batches == ()


def test_a_change_of_picture_forgets_all_that_was_learned():
    assert AUTO.schedule(seen(16, conditions_changed=True), SETTLED)[1] == NEW
    _, plan, *_ = Case(seen(16, version=3, blended_frames=64), NEW, "", candidate=0.7).run()
    assert plan.blends[-1].momentum == 1


def test_a_gain_on_one_scene_is_confirmed_by_the_very_next_check_or_not_at_all():
    history, verdicts = NEW, []
    for gain in (0.8, 0.6, 0.8, 0.8):
        history = replace(history, check_at=0) if verdicts == ["hold"] * 2 else history
        *_, action, history = Case(seen(1), history, "", candidate=gain).run()
        verdicts.append(action.verdict)
    assert verdicts == ["hold", "hold", "hold", "publish"]
    assert (AUTO.round_length(0, history), AUTO.round_length(1, history)) == (16, 2)


@pytest.mark.parametrize(
    "name",
    [
        "the end of a shift restores the source",
        "a new state replaces the old, however sure that was",
        "so does a change of picture",
        "but not a bad one",
    ],
)
def test_a_state_that_had_to_go_and_still_serves_is_rolled_back_again(name):
    case = CASES[name]
    evidence, history = replace(case.evidence, conditions_changed=False), case.run()[-1]
    for _ in range(2):
        action, history = case.policy.schedule(evidence, history)
        assert action.verdict == "roll back"
    step, _ = case.policy.schedule(replace(evidence, version=0), history)
    assert step is None or isinstance(step, Check)


def test_statistics_move_less_in_deep_layers_and_for_fewer_scenes_or_classes():
    def weights(evidence):
        return Case(evidence, NEW, "", candidate=0.7).run()[1].blends[-1].stream_weights

    varied = weights(seen(16))
    assert 0.3 >= varied[0] > varied[4] > varied[-1] > 0
    assert (weights(seen(2)) < varied).all()
    assert weights(seen(16, classes=[1, 2]))[-1] < varied[-1] / 2
