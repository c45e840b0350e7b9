"""The rules that `auto` and the guard decide by, without a model."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate.adapt.appearance import appearance
from acclimate.adapt.auto import trust
from acclimate.adapt.budget import SAVING_SECONDS, Budget
from acclimate.adapt.drift import Drift
from acclimate.adapt.gates import ServedBatch
from acclimate.adapt.guard import Guard, decisiveness, lumping
from acclimate.adapt.messages import Scores
from acclimate.adapt.scenes import SceneMemory
from acclimate.bundle.reference import probe_frames


def scores(classes, confidence):
    return Scores(np.array(classes), np.resize(confidence, len(classes)))


def guard(source, served=None):
    current = np.full(len(source.confidence), served is not None)
    return Guard(1000, 2.0, source, served or source, current)


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0.2, 1)), min_size=1, max_size=16))
def test_decisiveness_is_the_nuclear_norm_of_the_top_probabilities(answers):
    answers, matrix = scores(*zip(*answers, strict=True)), np.zeros((len(answers), 5))
    matrix[np.arange(len(matrix)), answers.class_index] = answers.confidence
    most = np.sqrt(len(matrix) * min(len(matrix), 5))
    assert decisiveness(answers, 5) == pytest.approx(np.linalg.norm(matrix, "nuc") / most)
    assert decisiveness(answers, 5) <= 1 + 1e-9


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_lumping_means_the_same_for_any_class_count(classes):
    assert lumping(np.zeros(64, int), classes) == 1
    assert lumping(np.random.default_rng(0).integers(classes, size=2000), classes) < 0.01


@pytest.mark.parametrize(
    ("source", "candidate", "verdict"),
    [
        (scores([1], 0.4), scores([2], 0.6), "publish"),
        (scores([1], 0.4), scores([2], 0.42), "hold"),
        (scores([1], 0.1), scores([2], 0.2), "hold"),
        (scores([1, 2], [0.4, 0.5]), scores([1, 2], [0.99, 0.45]), "hold"),
        (scores(range(16), 0.3), scores(range(16), 0.25), "publish"),
        (scores(range(16), 0.5), scores(range(16), 0.3), "hold"),
        (scores([7] * 16, 0.9), scores(range(16), 0.3), "publish"),  # the source is sure, and wrong
        (scores(range(16), 0.1), scores([7] * 12 + [1, 2, 3, 4], 1.0), "reset"),
    ],
)
def test_a_candidate_is_judged_against_the_source(source, candidate, verdict):
    assert guard(source).judge_candidate(candidate).verdict == verdict


def test_with_few_classes_spreading_the_answers_earns_nothing():
    source = scores([0] * 14 + [1] * 2, 0.8)
    few = Guard(2, 2.0, source, source, np.zeros(16, bool))
    assert few.judge_candidate(scores([0, 1] * 8, 0.78)).verdict == "hold"
    assert few.judge_candidate(scores([0] * 14 + [1] * 2, 0.82)).verdict == "publish"


def test_the_served_state_is_judged_too_and_is_a_rival():
    source = scores([1], 0.5)
    assert guard(source).judge_served() is None
    assert guard(source, scores([1], 0.6)).judge_served() is None
    assert guard(source, scores([2], 0.4)).judge_served().verdict == "roll back"
    assert guard(scores(range(16), 0.1), scores([3] * 16, 1.0)).judge_served().verdict == "reset"
    ruling = guard(source, scores([1], 0.9)).judge_candidate(scores([1], 0.7))
    assert ruling == (
        "hold",
        "the candidate scores 0.70 on one scene, against 0.90 for the served state",
    )


@given(st.integers(1, 60), st.floats(1, 64), st.floats(0, 1))
def test_trust_falls_with_depth_with_fewer_scenes_and_with_fewer_classes(layers, scenes, lumped):
    weights = trust(layers, scenes, lumped)
    assert (weights > 0).all()
    assert (np.diff(weights) < 0).all()
    assert (weights < trust(layers, 2 * scenes, lumped)).all()
    assert (weights <= trust(layers, scenes, lumped / 2)).all()


@given(st.floats(0.01, 1), st.lists(st.tuples(st.floats(0, 20), st.floats(0, 5)), max_size=200))
def test_a_greedy_sidecar_spends_its_savings_and_its_share_and_no_more(share, waits_and_jobs):
    now = spent = 0.0
    budget = Budget(share, lambda: now).open()
    for wait, job in waits_and_jobs:
        now += wait
        if budget.level > 0:
            with budget.spending():
                now, spent = now + job, spent + job
    assert spent <= share * (SAVING_SECONDS + now) + 5 + 1e-6
    now += (SAVING_SECONDS + 5) / share
    assert budget.level == 1


@given(st.lists(st.floats(0.1, 3), min_size=1, max_size=5), st.integers(0, 3))
def test_greedy_cameras_split_the_whole_share_evenly_however_long_their_jobs(jobs, sleepers):
    now, spent = 0.0, [0.0] * len(jobs)
    budget = Budget(0.2, lambda: now)
    accounts = [budget.open() for _ in range(len(jobs) + sleepers)]
    while now < 1000:
        now += 0.2
        for index, job in enumerate(jobs):
            if accounts[index].level > 0:
                with accounts[index].spending():
                    now, spent[index] = now + job, spent[index] + job
    assert spent == pytest.approx([0.2 * now / len(jobs)] * len(jobs), abs=0.2 * SAVING_SECONDS + 3)


def test_a_new_camera_brings_no_savings():
    now = 0.0
    budget = Budget(0.1, lambda: now)
    with (first := budget.open()).spending():
        now += 10
    first.close()
    assert budget.open().level < 0


@pytest.mark.parametrize(("step", "rounds_to_notice"), [(3.0, 1), (1.2, 2)])
def test_drift_is_quiet_for_long_and_then_quick(step, rounds_to_notice):
    random, drift = np.random.default_rng(0), Drift(least_spread=1.0, threshold=4.5)
    assert not any(drift.has_moved(list(random.normal(size=(16, 5)))) for _ in range(300))
    moved = (random.normal(size=(16, 5)) + step * np.eye(5)[0] for _ in range(rounds_to_notice))
    assert any(drift.has_moved(list(rows)) for rows in moved)


def remembered(frames, slots=64):
    memory, numbers = SceneMemory(slots), np.arange(len(frames))
    memory.add(ServedBatch(numbers, frames, numbers, *np.ones((3, len(frames)))), 0)
    for scene in memory.scenes:
        np.testing.assert_array_equal(scene.frame, frames[scene.class_index])
    return memory


def test_a_scene_is_kept_once_through_noise_and_dim_light():
    pictures, random = probe_frames((224, 224), 12), np.random.default_rng(0)
    takes = [pictures, 0.2 * pictures, pictures + random.normal(0, 30, pictures.shape)]
    frames = np.concatenate(takes).clip(0, 255).astype(np.uint8)
    memory = remembered(frames)
    assert [scene.class_index for scene in memory.scenes] == list(range(24, 36))
    assert (memory.discovered, memory.variety) == (12, 12)
    assert [scene.class_index for scene in remembered(pictures, 5).scenes] == list(range(7, 12))


def test_a_view_that_keeps_returning_is_not_variety():
    pictures = probe_frames((224, 224), 21)
    memory = remembered(pictures[[index * (gap == 0) for index in range(21) for gap in range(3)]])
    assert len(memory.scenes) == 21
    assert memory.variety < 3


@pytest.mark.parametrize("size", [(224, 224), (32, 48), (2, 2), (1, 300)])
def test_flat_frames_show_nothing_and_any_size_has_finite_conditions(size):
    assert appearance(np.full((*size, 3), 7, np.uint8)) is None
    noise = appearance(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    assert noise is None if min(size) > 16 else np.isfinite(noise.conditions).all()
