"""`auto` and the guard on real models and photos: small, seeded versions of the safety table."""

import copy
import time
from contextlib import closing

import numpy as np
import pytest
import torch

from acclimate import Classifier, Decision, MethodOptions, export_bundle
from acclimate.bench.datasets import Dataset
from acclimate.bench.rendering import render
from acclimate.bench.scenarios import OUTAGES, Scenario, plan_stream
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.pictures import read_still


class Camera:
    """One adapting classifier and its frozen twin, reset for each stream."""

    def __init__(self, bundle, photos, **settings):
        self._dataset = Dataset(str(photos), bundle.manifest)
        self.preprocessing, self.decisions = bundle.manifest.preprocessing, []
        self.adapting = Classifier(bundle, on_decision=self.decisions.append, **settings)
        self.frozen = Classifier(bundle, method="none")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.adapting.close()
        self.frozen.close()

    def stream(self, *shifts, seed=0, **settings):
        shots = plan_stream(
            Scenario(shifts=shifts, severity=3, **settings), self._dataset, [], seed
        )
        rendered = render(list(set(shots)), self.preprocessing, lambda: None)
        frames = {shot: frame.load(self.preprocessing) for shot, frame in rendered.items()}
        return np.stack([frames[s] for s in shots]), np.array([s.photo.label for s in shots])

    def serve(self, frames):
        self.adapting.reset()
        self.decisions.clear()
        predictions = self.adapting.predict_prepared(frames)
        return np.array([(p.class_index, p.version) for p in predictions]).T

    def gain(self, frames, labels, first=0):
        """In points of error, over the frozen model."""
        frozen = [p.class_index for p in self.frozen.predict_prepared(frames[first:])]
        right = self.serve(frames)[0] == labels
        return 100 * (right[first:].mean() - np.mean(frozen == labels[first:]))


@pytest.fixture(scope="module")
def photos(sample_data):
    return sample_data / "imagenet"


@pytest.fixture(scope="module")
def camera(exported, photos):
    with Camera(exported("mobilenetv3")[1], photos, lockstep=True) as camera:
        yield camera


def test_a_clean_stream_is_checked_once_and_left_alone(camera):
    assert not camera.serve(camera.stream("clean", frames=128)[0])[1].any()
    assert [(d.verdict, d.reason[:17]) for d in camera.decisions] == [("hold", "there is no shift")]


def test_clean_scenes_and_a_real_clip_lose_nothing(camera, sample_data):
    assert camera.gain(*camera.stream("clean", frames=128, scenes=8)) >= -1
    clip = Source(sample_data / "videos/car-detection.mp4").frames(camera.preprocessing)
    assert not camera.serve(np.stack([frame.load() for frame in clip]))[1].any()


def test_shifted_scenes_gain_on_average(camera):
    assert camera.gain(*camera.stream("contrast", frames=256, scenes=8)) >= 0
    assert any(decision.verdict == "publish" for decision in camera.decisions)


def test_a_stream_sorted_by_class_gains(camera):
    assert camera.gain(*camera.stream("pixelate", frames=128, order="sorted")) > 0


def test_it_reacts_within_a_buffer_and_returns_to_the_source(camera):
    frames, labels = camera.stream("clean", "shot_noise", "clean", frames=120)
    classes, versions = camera.serve(frames)
    frozen = [p.class_index for p in camera.frozen.predict_prepared(frames[160:240])]
    assert np.mean(classes[160:240] == labels[160:240]) > np.mean(frozen == labels[160:240]) + 0.05
    assert not versions[:120].any()
    assert versions[120 + 64 : 240].all()
    assert not versions[240 + 64 :].any()
    assert "roll back" in [decision.verdict for decision in camera.decisions]


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_leaves_no_trace(camera, outage):
    versions = camera.serve(camera.stream("clean", outage, "clean", frames=80)[0])[1]
    assert not versions[-32:].any()


def test_a_shift_that_recurs_is_met_no_worse_than_before(camera):
    frames, labels = camera.stream("shot_noise", "contrast", frames=80)
    right = camera.serve(np.concatenate([frames] * 4))[0].reshape(4, -1) == labels
    assert right[3].mean() >= right[1].mean() - 0.03


def test_lockstep_repeats_itself(camera):
    frames, _ = camera.stream("shot_noise", frames=48)
    first = camera.serve(frames)
    assert first[1].any()
    np.testing.assert_array_equal(camera.serve(frames), first)


def test_a_saved_state_stays_only_while_it_suits_the_picture(camera, tmp_path):
    frames, _ = camera.stream("shot_noise", "clean", frames=64)
    with Classifier(camera.frozen.bundle, state=tmp_path, lockstep=True) as classifier:

        def versions_after_a_restart(frames):
            with closing(classifier.camera("gate")) as gate:
                return [prediction.version for prediction in gate.predict_prepared(frames)]

        learned = versions_after_a_restart(frames[:40])[-1]
        assert set(versions_after_a_restart(frames[40:64])) == {learned} != {0}
        assert versions_after_a_restart(frames[64:88])[::23] == [learned, 0]


def test_a_model_without_batch_norm_gains_and_sleeps(exported, photos):
    with Camera(exported("vit-tiny")[1], photos, lockstep=True) as camera:
        assert not camera.serve(camera.stream("clean", frames=48)[0])[1].any()
        assert camera.gain(*camera.stream("contrast", frames=176), first=112) > 5


def test_one_class_of_two_is_not_spread_over_both(exported, photos, tmp_path):
    """Dogs against furry wild animals, and only dogs pass, at dusk."""
    module = copy.deepcopy(exported("mobilenetv3")[0])
    rows = module.classifier.weight.detach()
    module.reset_classifier(2)
    module.classifier.weight.data = 3 * torch.stack([rows[151:269].mean(0), rows[269:300].mean(0)])
    module.classifier.bias.data.zero_()
    bundle = export_bundle(module, tmp_path / "bundle")
    folders = sorted(photos.iterdir())[151:269]
    files = np.random.default_rng(0).permutation([f for d in folders for f in sorted(d.iterdir())])
    dogs = np.stack([read_still(file, bundle.manifest.preprocessing) // 4 for file in files[:160]])
    with Classifier(bundle, method="none") as frozen, Classifier(bundle, lockstep=True) as auto:
        errors = [
            np.mean([p.class_index for p in c.predict_prepared(dogs)]) for c in (frozen, auto)
        ]
        assert auto.summary().updates + auto.summary().holds > 1  # it saw the shift
    assert errors[1] <= errors[0] + 0.02


def test_the_guard_saves_a_fixed_camera_from_a_published_method(exported, photos):
    errors = {}
    for guarded in (False, True):
        options = MethodOptions(guard=guarded, buffer_size=16)
        bundle = exported("mobilenetv3")[1]
        with Camera(bundle, photos, method="bn-stats", options=options, lockstep=True) as camera:
            errors[guarded] = -camera.gain(*camera.stream("clean", frames=96, scenes=4))
    assert errors[True] <= 1 < 30 < errors[False]


def test_the_default_adapts_in_the_background(exported, photos):
    with Camera(exported("mobilenetv3")[1], photos) as camera:
        frames, deadline = camera.stream("shot_noise", frames=64)[0], time.monotonic() + 120
        while not camera.adapting.predict_prepared(frames)[-1].version:
            assert time.monotonic() < deadline
    assert isinstance(camera.decisions[0], Decision)
    assert "for the source model" in camera.decisions[0].reason
