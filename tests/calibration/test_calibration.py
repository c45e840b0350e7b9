"""`calibrate` on small real networks, and what `run` and `bench` then make of the bundle."""

import os
import shutil
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax

from acclimate import Bundle, Classifier, MethodOptions, calibrate
from acclimate.adapt.methods import recipe_for
from acclimate.bundle.manifest import LOGITS
from acclimate.bundle.norm_state import NormState
from acclimate.calibration import precisions
from acclimate.calibration.confidence import fit_temperature
from acclimate.calibration.gates import Score
from acclimate.calibration.samples import MOST_SAMPLES, read_samples
from acclimate.errors import CalibrationError, EngineError, InputError
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.engines.graphs import int8_graph
from acclimate.runtime.engines.int8 import RequantizingEngine
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from acclimate.runtime.engines.self_check import relative_difference
from tests import nets
from tests.pictures import PICTURES, saved
from tests.running import acclimate, records


def contents(folder):
    return {path: path.read_bytes() for path in folder.parent.rglob("*") if path.is_file()}


@pytest.fixture
def copy(bundle, tmp_path):
    return shutil.copytree(bundle.path, tmp_path / "home" / "bundle")


@pytest.mark.parametrize("form", ["cpu", "tensorrt"])
@pytest.mark.parametrize("name", nets.BUILDERS)
def test_int8_follows_a_refresh_even_to_negative_and_zero_scales(
    exported, quantized, frames, name, form
):
    module, bundle = exported(name)[0], quantized(name)
    graph = int8_graph(bundle, bundle.graph("classifier"), form)
    assert any(node.op == "DequantizeLinear" for node in graph.graph.nodes)
    engine = RequantizingEngine(OnnxRuntimeEngine(graph.graph), graph)
    (as_built,) = engine.run(frames, [LOGITS])
    tensors = {key: value.copy() for key, value in bundle.source_state.perturbed(1).tensors.items()}
    for layer in bundle.manifest.norms[-3:]:
        tensors[layer.parameters[0]][:2] *= [0, -1]
    weights = bundle.engine_weights(NormState(1, tensors))
    engine.refresh(weights)
    with OnnxRuntimeEngine(bundle.graph("classifier").with_constants(weights)) as exact:
        (expected,) = exact.run(frames, [LOGITS])
    error = relative_difference(engine.run(frames, [LOGITS])[0], expected)
    assert error < min(0.08, relative_difference(as_built, expected) / 2)
    assert relative_difference(as_built, module(nets.normalized(frames)).detach().numpy()) < 0.05
    engine.refresh(bundle.source_engine_weights)
    np.testing.assert_array_equal(engine.run(frames, [LOGITS])[0], as_built)


@settings(max_examples=15)
@given(st.floats(-1e3, 1e3), st.sampled_from([0, 1e-30, -1e-9, 1e4]))
def test_no_gain_or_bias_overflows_the_integers(quantized, shift, gain):
    bundle = quantized("plain")
    graph, fold = int8_graph(bundle, bundle.graph("classifier"), "cpu"), bundle.manifest.folds[1]
    floats = dict(bundle.source_engine_weights)
    floats[fold.folded_weight] = floats[fold.folded_weight] * np.float32(gain)
    floats[fold.folded_bias] = np.full_like(floats[fold.folded_bias], shift)
    weights = graph.engine_weights(floats)
    layer = next(layer for layer in graph.layers if layer.weight == fold.folded_weight)
    name = layer.name
    step = weights[f"{name}/scale"] * layer.input_scale
    assert (step > 0).all()
    assert np.abs(weights[f"{name}/int8"]).max() <= 63
    assert (np.abs(weights[f"{name}/int32"] * step - shift) <= step + 1e-6 * abs(shift)).all()


def test_the_tensorrt_form_keeps_tensorrts_rules(quantized):
    bundle = quantized("plain")
    graph = int8_graph(bundle, bundle.graph("classifier"), "tensorrt").graph
    producers = graph.producers()
    for node in graph.nodes:
        if node.op == "DequantizeLinear":
            scale, zero = (graph.constants[name] for name in node.inputs[1:])
            assert (scale > 0).all()
            assert (zero.dtype, zero.any()) == (np.int8, False)
    (add,) = (node for node in graph.nodes if node.op == "Add")
    assert sorted(producers[name].op for name in add.inputs) == ["Conv", "DequantizeLinear"]


def test_a_calibrated_bundle_serves_and_adapts_in_int8_unless_told_not_to(quantized, frames):
    options = MethodOptions(guard=False, buffer_size=16)
    results = {}
    for precision in (None, "fp32"):
        with Classifier(
            quantized("plain"), method="motta", options=options, precision=precision, lockstep=True
        ) as classifier:
            results[classifier.engine.precision] = classifier.predict_prepared(frames)
    assert [p.version for p in results["int8"]] == [index // 16 for index in range(48)]
    int8, fp32 = ([p.confidence for p in results[key]] for key in ("int8", "fp32"))
    assert 0 < np.abs(np.subtract(int8, fp32)).mean() < 0.05


def test_int8_is_never_faked(bundle):
    with pytest.raises(EngineError, match="has no INT8: acclimate calibrate"):
        Classifier(bundle, method="none", precision="int8")
    with pytest.raises(EngineError, match="not on the pytorch engine"):
        choose_engine("pytorch", "int8")


def test_a_layer_that_int8_ruins_is_found_and_left_in_float(exported, frames):
    bundle = exported("transformer")[1]
    graph, samples = bundle.graph("classifier"), PICTURES[:96, :32, :32].copy()
    ranges = precisions._ranges(graph, samples[:32])
    victim = precisions.quantizable_layers(graph)[0]
    ranges[victim.inputs[0]] = (-300.0, 300.0)
    search = precisions.LayerSearch(bundle, ranges, samples[:32], samples[32:])
    layers, agreement = search.most_layers("cpu")
    assert (agreement.fault, search._most_sensitive_first[0]) == (None, victim.output)
    assert agreement.float_layers <= 2  # the second may be for darkness
    assert victim.output not in layers


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_a_refused_precision_says_what_to_do_and_changes_nothing(copy, samples, precision):
    before = contents(copy)
    with (
        mock.patch("acclimate.calibration.agreement.MOST_LOSS", -1),
        pytest.raises(CalibrationError, match=r"is refused: .*would lose.*(FP32|fp32)"),
    ):
        calibrate(copy, samples, precision=precision)
    assert contents(copy) == before


def test_an_interruption_at_the_last_step_changes_nothing(copy, samples):
    before = contents(copy)
    with (
        mock.patch("acclimate.calibration.figure.draw", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        calibrate(copy, samples)
    assert contents(copy) == before


def test_too_few_or_near_identical_samples_are_refused(copy, tmp_path):
    with pytest.raises(InputError, match="has 20 readable frames, and 64 are needed"):
        calibrate(copy, saved(PICTURES[:20], tmp_path / "few"))
    takes = PICTURES[[0, 1] * 40] + np.random.default_rng(0).integers(2, size=(80, 36, 36, 3))
    with pytest.raises(InputError, match="near-identical or blank: only 2 of 80"):
        calibrate(copy, saved(takes.clip(0, 255).astype(np.uint8), tmp_path / "same"))


def test_the_draw_is_even_and_its_memory_is_flat(bundle, tmp_path):
    first, peaks = saved(PICTURES, tmp_path / "first"), []
    for repeats in (1, 8):
        folder = tmp_path / f"many{repeats}"
        for index in range(repeats):
            shutil.copytree(first, folder / f"part{index}", copy_function=os.link)
        tracemalloc.start()
        assert len(read_samples(folder, bundle.manifest).frames) <= MOST_SAMPLES
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
    labels = read_samples(
        saved(PICTURES, tmp_path / "sorted", np.arange(500) // 50), bundle.manifest
    ).labels
    assert np.bincount(labels).min() > 25


@given(st.floats(0.3, 4), st.sampled_from([2, 10, 200]))
def test_the_temperature_is_the_one_that_made_the_labels(temperature, classes):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2.5, (2000, classes))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.1)


def test_samples_that_are_all_right_do_not_call_for_certainty():
    logits = np.random.default_rng(0).normal(size=(64, 10))
    confidence = softmax(logits / fit_temperature(logits, logits.argmax(1)), axis=1).max(1)
    assert confidence.mean() < 0.99


def test_a_useless_score_seldom_passes_for_a_gate():
    random = np.random.default_rng(0)
    useless = [Score("", random.normal(size=128), random.normal(size=32)) for _ in range(200)]
    assert sum(score.beats_chance for score in useless) <= 10
    assert Score("", random.normal(size=128), random.normal(1, size=32), True).beats_chance


def test_strays_like_the_samples_switch_the_gates_off_and_that_is_kept(copy, samples, tmp_path):
    (copy / "notes.txt").write_text("mine")
    report = calibrate(copy, samples, strays=samples)
    assert (report.gates.in_use, len(report.gates.scores)) == ([], 5)
    calibrate(copy, samples)
    recipe = recipe_for("motta", Bundle(copy).manifest, MethodOptions())
    assert (recipe.min_confidence, recipe.min_familiarity, recipe.max_odp_degrees) == (None,) * 3
    assert (copy / "notes.txt").read_text() == "mine"


def test_a_better_pruning_ratio_is_stored_with_its_own_int8(quantized, samples, tmp_path):
    path = shutil.copytree(quantized("plain").path, tmp_path / "bundle")

    def only_the_lightest_works(score):
        return 0.9 if score.name == "ODP, 10% pruned" else 0.5

    with mock.patch.object(Score, "auroc", property(only_the_lightest_works)):
        report = calibrate(path, samples, strays=samples)
    bundle = Bundle(path)
    assert (bundle.manifest.prune_ratio, len(report.agreements)) == (0.1, 2)
    for precision in ("fp32", "int8"):
        with choose_engine("onnxruntime", precision).open_odp(bundle) as engine:
            (degrees,) = engine.run(read_samples(samples, bundle.manifest).frames, ["odp_degrees"])
        limit = recipe_for("motta", bundle.manifest, MethodOptions()).max_odp_degrees
        assert np.mean(degrees <= limit) == pytest.approx(0.9, abs=0.1)


def test_the_command_with_labels_then_run_and_bench(exported, copy, tmp_path):
    random, pictures = np.random.default_rng(0), PICTURES[:400]
    logits = exported("plain")[0](nets.normalized(pictures[:, 2:34, 2:34])).detach().numpy()
    labels = (logits / 3 + random.gumbel(size=logits.shape)).argmax(1)
    labelled = saved(pictures[:200], tmp_path / "labelled", labels)
    result = acclimate("calibrate", copy, labelled, "--precision", "int8")
    for part in ("admits from", "Noisy samples, auto", "INT8 for CPUs: passed", "TensorRT: passed"):
        assert part in result.stdout, result.stderr
    assert Image.open(copy / "calibration.png").width > 1000
    assert Bundle(copy).manifest.calibration.temperature == pytest.approx(3, rel=0.3)

    unseen = saved(pictures[200:], tmp_path / "unseen")
    result = acclimate("run", copy, unseen, "--method", "none", "--false-alarm-rate", 0.2)
    assert "INT8" in result.stderr
    lines = records(result.stdout)
    assert np.mean([line["unknown"] for line in lines]) == pytest.approx(0.2, abs=0.1)
    accuracy = np.mean([line["class_index"] for line in lines] == labels[200:])
    assert np.mean([line["confidence"] for line in lines]) == pytest.approx(accuracy, abs=0.1)

    both = ["--precision", "fp32", "--precision", "int8", "--method", "none", "--seeds", 1]
    result = acclimate("bench", copy, "--data", labelled, "-o", tmp_path / "report", *both)
    assert ("none FP32" in result.stdout, "none INT8" in result.stdout) == (True, True)


def test_a_false_alarm_rate_needs_enough_samples(bundle, quantized):
    with pytest.raises(InputError, match="needs a calibrated bundle"):
        Classifier(bundle, false_alarm_rate=0.05)
    with pytest.raises(InputError, match=r"160 samples support a false-alarm rate of 0\.0063"):
        Classifier(quantized("plain"), false_alarm_rate=0.001)
