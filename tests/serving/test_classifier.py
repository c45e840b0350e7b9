"""The whole loop through the Python API, with a real sidecar process."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from acclimate import Classifier, MethodOptions
from acclimate.adapt.learning.learner import Learner
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.methods import recipe_for
from acclimate.bundle.norm_state import NormState
from acclimate.export.norms import find_norms
from acclimate.runtime.sources.pictures import read_still
from tests import nets
from tests.running import EAGER, serve_until


def test_lockstep_depends_on_the_seed_and_not_on_the_batch_size(bundle, frames):
    def confidences(seed, batch_size):
        with Classifier(
            bundle, method="motta", options=EAGER, lockstep=True, seed=seed, batch_size=batch_size
        ) as classifier:
            predictions = classifier.predict_prepared(frames)
        assert [p.version for p in predictions] == [index // 8 for index in range(48)]
        return [p.confidence for p in predictions]

    first = confidences(seed=1, batch_size=1)
    assert confidences(seed=1, batch_size=1) == first
    assert confidences(seed=1, batch_size=5) == pytest.approx(first, rel=1e-5)
    assert confidences(seed=2, batch_size=1) != pytest.approx(first, rel=1e-5)


@pytest.mark.parametrize(("name", "method"), [("odd-norms", "sar"), ("transformer", "sparse-cl")])
def test_the_engine_serves_what_the_learner_learned(exported, frames, name, method):
    """The reference learner gets every frame, so this also shows that the gate loses nothing."""
    module, bundle = exported(name)
    options = MethodOptions(guard=False, buffer_size=24, learning_rate=0.05)
    with Classifier(
        bundle, method=method, options=options, lockstep=True, sidecar_precision="fp32"
    ) as classifier:
        served = [p.confidence for p in classifier.predict_prepared(frames[:40])[24:]]
    recipe = recipe_for(method, bundle.manifest, options)
    objective = Objective(bundle.graph("trainable"), bundle.manifest.norms, recipe)
    changed = nets.updated(Learner(objective), frames[:24])

    find_norms(module := copy.deepcopy(module))

    def confidence(tensors):
        logits = nets.logits_with(module, NormState(1, tensors), frames[24:40])
        return torch.tensor(logits).softmax(1).amax(1).tolist()

    assert served == pytest.approx(confidence(changed), rel=1e-4)
    assert served != pytest.approx(confidence(bundle.source_state.tensors), rel=1e-3)


def test_background_learning_equals_lockstep_on_the_frames_it_sees(bundle, frames):
    with Classifier(bundle, method="motta", options=EAGER, lockstep=True) as classifier:
        expected = [classifier.predict_prepared(frames[:8]) for _ in range(4)][-1]
    with Classifier(bundle, method="motta", options=EAGER) as classifier:
        actual = serve_until(classifier, frames[:8], lambda p: p[0].version == 3)
    # The sidecar has fewer threads here, so its sums round differently.
    assert [p.confidence for p in actual] == pytest.approx(
        [p.confidence for p in expected], rel=1e-3
    )


def test_a_non_finite_update_is_never_published(bundle, frames):
    options = MethodOptions(guard=False, buffer_size=8, learning_rate=3e37)
    with Classifier(bundle, method="motta", options=options, lockstep=True) as classifier:
        predictions = classifier.predict_prepared(frames)
        assert classifier.summary().holds > 0
    assert np.isfinite([p.confidence for p in predictions]).all()


def test_each_folder_adapts_from_the_source_model(bundle, stills):
    with Classifier(bundle, method="motta", options=EAGER, lockstep=True) as classifier:
        results = list(classifier.run(stills, stills))
        assert classifier.summary().updates == 2
    assert results[:12] == results[12:]
    assert results[-1].prediction.version == 1


def test_cameras_in_one_classifier_learn_as_each_would_alone(bundle, frames):
    streams = {"bright": frames, "dark": frames[::-1] // 4}
    with Classifier(bundle, method="motta", options=EAGER, lockstep=True) as classifier:
        together = {name: [] for name in streams}
        for start in range(0, 48, 8):
            for name, stream in streams.items():
                together[name] += classifier.camera(name).predict_prepared(stream[start:][:8])
        assert classifier.summary().updates == 2 * classifier.camera("dark").summary().updates == 12
        for name, stream in streams.items():
            classifier.reset()
            alone, shared = classifier.predict_prepared(stream), together[name]
            # A third norm state is served from the table, which rounds differently.
            assert [replace(p, confidence=pytest.approx(p.confidence)) for p in alone] == shared

        classifier.pause_learning("dark")
        assert {p.version for p in classifier.camera("dark").predict_prepared(frames)} == {6}
        classifier.pause_learning("dark", False)
        assert classifier.camera("dark").predict_prepared(frames)[-1].version == 11


def test_motta_recovers_real_photos_from_heavy_noise(exported, sample_data):
    bundle = exported("resnet18")[1]
    random = np.random.default_rng(0)
    paths = random.choice(sorted(sample_data.glob("imagenet/*/*")), 192, replace=False)
    labels = np.array([bundle.manifest.class_ids.index(path.parent.name) for path in paths])
    clean = np.stack([read_still(path, bundle.manifest.preprocessing) for path in paths])
    noisy = (clean + random.normal(0, 0.18 * 255, clean.shape)).clip(0, 255).astype(np.uint8)

    def late_error(method, **options):
        with Classifier(bundle, method=method, lockstep=True, **options) as classifier:
            predicted = [p.class_index for p in classifier.predict_prepared(noisy)]
        return np.mean((predicted != labels)[96:])

    quick = MethodOptions(buffer_size=16, first_order=False)
    assert late_error("motta", options=quick) < late_error("none") - 0.1
