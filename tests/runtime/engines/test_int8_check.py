"""INT8 serves a camera's frames only where it agrees with floating point."""

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from acclimate import Bundle, Classifier
from acclimate.bundle.manifest import LOGITS
from acclimate.bundle.reference import probe_frames
from acclimate.calibration.samples import run_all
from acclimate.graph.quantization import Int8Graph, quantizable_layers
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.engines.int8_check import Int8Check, expected_loss
from acclimate.runtime.engines.self_check import relative_difference
from acclimate.runtime.sources.pictures import read_still

DAY = probe_frames((32, 32), 400)
NIGHT = DAY // 8


@settings(max_examples=12)
@given(st.sampled_from([2, 10, 1000]), st.floats(0.2, 0.8))
def test_the_estimate_is_near_the_accuracy_that_is_really_lost(classes, noise):
    random = np.random.default_rng(0)
    exact = random.normal(0, 4, (min(20_000, 3_000_000 // classes), classes))
    rounded = exact + random.normal(0, noise, exact.shape)
    chance = softmax(exact, axis=1)
    lost = 100 * (chance.max(1) - chance[np.arange(len(exact)), rounded.argmax(1)]).mean()
    assert expected_loss(exact, rounded).mean() == pytest.approx(lost, rel=0.45)


def in_float(check, frames, noise, batch_size=8, version=0):
    """Which frames get the exact answer, when INT8 is simulated by `noise` in each one's logits."""
    random = np.random.default_rng(0)
    exact = random.normal(0, 2, (len(frames), 10))
    logits = exact + np.reshape(noise, (-1, 1)) * random.normal(size=exact.shape)
    frames = frames.copy()
    frames[:, 1, 1, 0], frames[:, 1, 1, 2] = np.divmod(np.arange(len(frames)), 256)

    def run_in_float(some):
        return {LOGITS: exact[256 * some[:, 1, 1, 0].astype(int) + some[:, 1, 1, 2]]}

    for start in range(0, len(frames), batch_size):
        part = slice(start, start + batch_size)
        check.review(frames[part], version, {LOGITS: logits[part]}, run_in_float)
    return (logits == exact).all(1)


def test_bad_int8_serves_no_dark_frame_from_the_first_and_still_serves_the_day():
    is_dark = np.arange(400) % 100 >= 50
    frames = np.where(is_dark[:, None, None, None], NIGHT, DAY)
    served = in_float(Int8Check("gate"), frames, np.where(is_dark, 1.5, 0.05))
    assert served[is_dark].all()
    assert served[~is_dark].mean() < 0.1


def test_int8_that_fails_on_the_same_kind_of_picture_is_dropped_and_comes_back():
    check = Int8Check("gate")
    assert in_float(check, DAY, 0.05)[50:].mean() < 0.02
    assert in_float(check, DAY, 1.5)[150:].all()
    assert in_float(check, DAY, 0.05)[50:].mean() < 0.02
    # A new norm state is looked at without that wait.
    assert in_float(check, DAY, 1.5, version=1).all()


@given(st.integers(2, 200), st.floats(0.1, 0.8))
def test_the_batch_size_changes_no_answer(batch_size, noise):
    frames = np.concatenate([DAY[:150], NIGHT[:50]])
    one_by_one = in_float(Int8Check("gate"), frames, noise, 1)
    np.testing.assert_array_equal(
        in_float(Int8Check("gate"), frames, noise, batch_size), one_by_one
    )


def test_a_real_int8_engine_that_is_wrong_gives_fp32s_answers(quantized):
    bundle = Bundle(quantized("plain").path)
    int8 = bundle.manifest.int8
    # As if it had been calibrated on pictures with far less contrast.
    int8.ranges.update({name: (low / 20, high / 20) for name, (low, high) in int8.ranges.items()})
    int8.forms["cpu"] = msgspec.structs.replace(int8.forms["cpu"], tolerance=10)
    answers = {}
    for precision in ("int8", "fp32"):
        with Classifier(bundle, method="none", precision=precision) as classifier:
            answers[precision] = [p.confidence for p in classifier.predict_prepared(DAY[:96])]
            assert classifier.summary().float_frames == (96 if precision == "int8" else 0)
    assert answers["int8"] == pytest.approx(answers["fp32"], abs=1e-4)


@pytest.mark.parametrize("name", ["plain", "odd-norms", "transformer"])
def test_the_int8_table_follows_each_state_even_to_negative_and_zero_scales(quantized, name):
    bundle = quantized(name)
    tensors = {key: value.copy() for key, value in bundle.source_state.perturbed(1).tensors.items()}
    for layer in bundle.manifest.norms[-3:]:
        tensors[layer.parameters[0]][:2] *= [0, -1]
    state = type(bundle.source_state)(1, tensors)
    exact = bundle.graph("classifier").with_constants(bundle.engine_weights(state))
    table = choose_engine("onnxruntime", "int8").open_table(bundle)
    (logits,) = table.run(DAY[:16], [LOGITS], [state, bundle.source_state] * 8)
    expected = run_all(exact, DAY[:16], LOGITS)
    error = relative_difference(logits[::2], expected[::2])
    assert 1e-4 < error < min(0.08, relative_difference(logits[1::2], expected[1::2]) / 2)


def test_rounding_a_real_first_layer_leaves_dark_photos_their_answers(exported, sample_data):
    bundle = exported("resnet50")[1]
    paths = sorted(sample_data.glob("imagenet/*/*"))[::270]
    photos = np.stack([read_still(path, bundle.manifest.preprocessing) for path in paths])
    dark, graph = (0.13 * photos).round().astype(np.uint8), bundle.graph("classifier")
    conv = quantizable_layers(graph)[0]
    ranges = dict.fromkeys([conv.inputs[0], *graph.producers()], (-1.0, 1.0))
    (layer,) = Int8Graph(graph, ranges, [conv.output], "cpu").layers
    weight = graph.constants[layer.weight]
    step = layer.scale_of(weight)[:, None, None, None]
    exact = run_all(graph, dark, LOGITS)
    ours, nearest = (
        run_all(graph.with_constants({layer.weight: steps * step}), dark, LOGITS) - exact
        for steps in (layer.steps, np.rint(weight / step))
    )
    assert np.square(ours).mean() < np.square(nearest).mean() / 4
