"""Scenes, regions, strays and drift, from real pixels."""

import numpy as np
import pytest

from acclimate.adapt.evidence.appearance import appearance
from acclimate.adapt.evidence.batch import RegionSampler
from acclimate.adapt.evidence.collectors import SceneCollector
from acclimate.adapt.evidence.drift import DriftDetector
from acclimate.adapt.evidence.scenes import SceneMemory
from acclimate.bundle.reference import probe_frames
from tests.adapt.builders import manifest, recipe_for_model, served_batch

PICTURES = probe_frames((224, 224), 21)


@pytest.mark.parametrize(("step", "rounds_to_notice"), [(3.0, 1), (1.2, 2)])
def test_drift_is_quiet_for_long_and_then_quick(step, rounds_to_notice):
    random, drift = np.random.default_rng(0), DriftDetector(least_spread=1.0, threshold=4.5)
    assert not any(drift.has_moved(list(random.normal(size=(16, 5))), [0] * 16) for _ in range(300))
    moved = (random.normal(size=(16, 5)) + step * np.eye(5)[0] for _ in range(rounds_to_notice))
    assert any(drift.has_moved(list(rows), [0] * 16) for rows in moved)


def remembered(frames, slots=64):
    memory = SceneMemory(slots)
    memory.add(served_batch(frames, class_index=np.arange(len(frames))), 0)
    for scene in memory.scenes:
        np.testing.assert_array_equal(memory.frames([scene.number])[0], frames[scene.class_index])
    return memory


def test_a_scene_is_kept_once_through_noise_and_dim_light():
    pictures, random = PICTURES[:12], np.random.default_rng(0)
    takes = [pictures, 0.2 * pictures, pictures + random.normal(0, 30, pictures.shape)]
    frames = np.concatenate(takes).clip(0, 255).astype(np.uint8)
    memory = remembered(frames)
    assert [scene.class_index for scene in memory.scenes] == list(range(24, 36))
    assert (memory.discovered, memory.variety) == (12, 12)
    assert [scene.class_index for scene in remembered(pictures, 5).scenes] == list(range(7, 12))


def test_a_view_that_keeps_returning_is_not_variety():
    pictures = PICTURES
    memory = remembered(pictures[[index * (gap == 0) for index in range(21) for gap in range(3)]])
    assert len(memory.scenes) == 21
    assert memory.variety < 3


@pytest.mark.parametrize("size", [(224, 224), (32, 48), (2, 2), (1, 300)])
def test_flat_frames_show_nothing_and_any_size_has_finite_conditions(size):
    assert appearance(np.full((*size, 3), 7, np.uint8)) is None
    noise = appearance(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8))
    assert noise is None if min(size) > 16 else np.isfinite(noise.conditions).all()


def test_pure_noise_is_no_scene():
    noise = np.random.default_rng(0).integers(256, size=(4, 224, 224, 3), dtype=np.uint8)
    assert remembered(noise).scenes == ()


@pytest.mark.parametrize(("regions", "scenes"), [([0] * 9, 1), ([-1] * 9, 1), (range(1, 10), 9)])
def test_regions_that_look_alike_are_still_a_scene_each(regions, scenes):
    memory = SceneMemory(64)
    for _ in range(2):
        memory.add(served_batch(PICTURES[[0] * 9], region=regions), 0)
    assert (memory.discovered, memory.variety) == (scenes, scenes)


def test_going_from_sunny_regions_to_shaded_ones_is_no_change_but_dusk_is():
    collector = SceneCollector(recipe_for_model("auto", manifest()))

    def changed(first_region, light):
        frames = (PICTURES[:16] * light).astype(np.uint8)
        collector.add(served_batch(frames, region=first_region + np.arange(16)), 0)
        return collector.end_round(16).conditions_changed

    assert not any(changed(*row) for row in [(1, 1.0), (17, 0.2)] * 2)
    assert changed(1, 0.2)
    assert collector.memory.scenes == ()


@pytest.mark.parametrize("batch_size", [1, 8, 1000])
@pytest.mark.parametrize("regions", [range(1, 57), range(1, 1001), [-1] * 56])
def test_rounds_reach_every_region_in_turn(regions, batch_size):
    """A round opens at the start of each frame, as it does for a slow camera."""
    sampler, count, looked_at = RegionSampler(), len(regions), []
    for number in range(count // 16 + 2):
        frame, room = served_batch(np.arange(count), region=regions, frame_numbers=number), 16
        for start in range(0, count, batch_size):
            batch = frame.take(np.arange(count)[start : start + batch_size])
            rows = sampler.select(batch, room)
            looked_at, room = looked_at + batch.frames[rows].tolist(), room - len(rows)
    assert looked_at[: count + 1] == [*range(count), 0]


def test_a_region_that_has_gone_is_not_waited_for():
    sampler, crops = RegionSampler(), np.arange(4)
    sampler.select(served_batch(crops, region=[1, 2, 3, 4]), 2)
    assert sampler.select(served_batch(crops, region=[1, 2, 1, 2]), 2).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("threshold", "familiarity", "strays"),
    [
        (None, [0.9] * 16 + [0.1], []),
        (0.5, [0.9] * 16 + [0.1, 0.6], [16]),
        (0.5, [0.3, 0.2] * 8 + [0.1, 0.2, 0.3], [16]),  # a shift has lowered every score
        (0.5, [0.9] * 4 + [0.1], []),  # too few scenes to tell
    ],
)
def test_the_calibrated_gate_rejects_strays_and_not_a_shift(threshold, familiarity, strays):
    memory = SceneMemory(64, threshold)
    admitted = memory.add(served_batch(PICTURES[: len(familiarity)], confidence=familiarity), 0)
    assert np.flatnonzero(~admitted).tolist() == strays
    assert [scene.is_stray for scene in memory.scenes] == (~admitted).tolist()
