"""One suite for every engine and precision. Those that can't run here skip, and say why."""

import threading
from contextlib import closing
from unittest import mock

import numpy as np
import pytest
import torch

from acclimate import Classifier, MethodOptions
from acclimate.adapt.learning.losses import entropy
from acclimate.bundle.manifest import CLASS_INDEX, CONFIDENCE, ENTROPY, LOGITS, ODP_DEGREES
from acclimate.bundle.norm_state import NormState
from acclimate.errors import EngineError
from acclimate.runtime.engines import choice as choice_module
from acclimate.runtime.engines.availability import has_onnx_runtime
from acclimate.runtime.engines.choice import ENGINES, choose_engine, open_on_cpu
from acclimate.runtime.engines.self_check import TOLERANCES
from acclimate.runtime.engines.swap import EnginePool
from tests import nets


@pytest.fixture(params=[(e, p) for e in ENGINES for p in TOLERANCES], ids="-".join)
def choice(request):
    try:
        return choose_engine(*request.param, batch_size=8)
    except EngineError as error:
        pytest.skip(str(error))


def relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def served(pool, camera, frames):
    (answers,) = pool.run([(camera, frames)], [LOGITS])
    return answers.version, answers.outputs[LOGITS]


@pytest.mark.parametrize(
    "name", ["resnet18", "resnet50", "mobilenetv3", "vit-tiny", "resnet50-gn", "odd-norms"]
)
def test_a_swap_matches_pytorch_and_version_zero_comes_back(choice, exported, name):
    if (choice.device, choice.precision) == ("cpu", "fp16") and name not in nets.BUILDERS:
        pytest.skip("full-size FP16 models on a CPU are covered by test_precision.py")
    module, bundle = exported(name)
    frames, preprocessing = bundle.reference.frames[:2, ::-1], bundle.manifest.preprocessing
    state = bundle.source_state.perturbed(seed=123)
    expected = nets.logits_with(module, state, frames.copy(), preprocessing)
    with closing(EnginePool(bundle, choice)) as pool:
        engine = pool.add("gate")
        _, source = served(pool, engine, frames)
        assert engine.swap(state)
        version, logits = served(pool, engine, frames)
        assert version == 1
        assert relative_error(logits, expected) < TOLERANCES[choice.precision]
        assert relative_error(source, expected) > 5 * relative_error(logits, expected)

        assert engine.swap(bundle.source_state)
        version, logits = served(pool, engine, frames)
        assert version == 0
        # On a GPU the standby may have picked other kernels.
        rounding = 0 if choice.device == "cpu" else TOLERANCES[choice.precision] / 10
        assert relative_error(logits, source) <= rounding


@pytest.mark.parametrize("name", nets.BUILDERS)
def test_any_batch_size_gives_each_frame_its_own_scores(choice, exported, frames, name):
    module, bundle = exported(name)
    expected = nets.logits_with(module, bundle.source_state, frames)
    with open_on_cpu(bundle.graph("odp")) as reference:
        (degrees,) = reference.run(frames, [ODP_DEGREES])
    tolerance = TOLERANCES[choice.precision]
    with choice.open_classifier(bundle) as engine, choice.open_odp(bundle) as odp:
        # All are run before any is checked, so that a result in a reused buffer would show.
        parts = [slice(0, 1), slice(1, 4), slice(4, 12), slice(12, 47), slice(47, 48)]
        results = [engine.run(frames[p], [ENTROPY, LOGITS, CLASS_INDEX, CONFIDENCE]) for p in parts]
        scores = np.concatenate([odp.run(frames[part], [ODP_DEGREES])[0] for part in parts])
    entropies, logits, classes, confidences = map(np.concatenate, zip(*results, strict=True))
    assert relative_error(logits, expected) < tolerance
    assert relative_error(scores, degrees) < tolerance
    np.testing.assert_array_equal(classes, logits.argmax(1))
    np.testing.assert_allclose(confidences, torch.tensor(logits).softmax(1).amax(1), atol=1e-5)
    np.testing.assert_allclose(entropies, entropy(torch.tensor(logits)), atol=1e-4)


def test_no_batch_mixes_versions_under_constant_swapping(choice, exported, frames):
    module, bundle = exported("plain")
    frames = frames[:20]
    states = [bundle.source_state.perturbed(seed, spread=0.3) for seed in range(4)]
    states.insert(0, bundle.source_state)
    expected = np.stack([nets.logits_with(module, state, frames) for state in states])
    with closing(EnginePool(bundle, choice)) as pool:
        engine = pool.add("gate")
        pool.reserve(1)

        def swap_constantly():
            for version in range(1, 150):
                engine.swap(NormState(version, states[version % len(states)].tensors))

        swapper = threading.Thread(target=swap_constantly)
        swapper.start()
        answers = []
        while swapper.is_alive():
            answers.append(served(pool, engine, frames))
        assert engine.version == 149
    for version, logits in answers:
        errors = np.abs(expected - logits).max(axis=2)
        assert (errors.argmin(axis=0) == version % len(states)).all()
        assert (
            relative_error(logits, expected[version % len(states)]) < TOLERANCES[choice.precision]
        )
    versions = [version for version, _ in answers]
    assert versions == sorted(versions)
    assert len(set(versions)) > 5


@pytest.mark.parametrize("name", [*nets.BUILDERS, "mobilenetv3", "vit-tiny"])
def test_one_batch_gives_each_camera_its_own_state(choice, exported, name):
    if (choice.device, choice.precision) == ("cpu", "fp16") and name not in nets.BUILDERS:
        pytest.skip("full-size FP16 models on a CPU are covered by test_precision.py")
    module, bundle = exported(name)
    frames, preprocessing = bundle.reference.frames, bundle.manifest.preprocessing
    states = [bundle.source_state, *(bundle.source_state.perturbed(seed) for seed in (1, 2, 3))]
    parts = [frames[:1], frames[1:], frames[2:], frames[:2]]
    with (
        mock.patch.object(choice_module._log, "warning") as slower_way,
        closing(EnginePool(bundle, choice)) as pool,
    ):
        cameras = [pool.add(str(number), state) for number, state in enumerate(states)]
        batch = pool.run(list(zip(cameras, parts, strict=True)), [LOGITS])
    slower_way.assert_not_called()
    for state, part, answers in zip(states, parts, batch, strict=True):
        expected = nets.logits_with(module, state, part, preprocessing)
        assert answers.version == state.version
        assert relative_error(answers.outputs[LOGITS], expected) < TOLERANCES[choice.precision]


def test_a_state_that_overflows_is_refused(choice, bundle, frames):
    huge = {name: value * 1e30 for name, value in bundle.source_state.tensors.items()}
    with closing(EnginePool(bundle, choice)) as pool:
        engine = pool.add("gate")
        assert not engine.swap(NormState(1, huge))
        version, logits = served(pool, engine, frames)
    assert version == 0
    assert np.isfinite(logits).all()


@pytest.mark.parametrize(("name", "method"), [("plain", "motta"), ("transformer", "sparse-cl")])
def test_a_gpu_adapts_as_the_cpu_does(choice, exported, frames, name, method):
    if choice.device == "cpu":
        pytest.skip("compares a GPU's sidecar with the CPU's")

    def confidences(**hardware):
        options = MethodOptions(guard=False, buffer_size=12)
        with Classifier(
            exported(name)[1], method=method, options=options, lockstep=True, **hardware
        ) as c:
            predictions = c.predict_prepared(frames)
        assert predictions[-1].version == 3
        return [prediction.confidence for prediction in predictions]

    cpu = "onnxruntime" if has_onnx_runtime() else choice.name
    on_gpu = confidences(engine=choice.name, precision=choice.precision, batch_size=8)
    assert on_gpu == pytest.approx(confidences(engine=cpu, sidecar_device="cpu"), abs=0.03)
