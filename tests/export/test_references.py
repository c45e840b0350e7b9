"""The stored features, and a perturbed state that a stale engine can't pass for."""

import numpy as np
import onnx
import pytest

from acclimate import Bundle
from acclimate.bench.class_mask import with_classes
from acclimate.bundle.manifest import FEATURES, LOGITS
from acclimate.bundle.saved_state import encode_state
from acclimate.errors import EngineError
from acclimate.export import references
from acclimate.export.baking import bake_state
from acclimate.export.networks import networks_of
from acclimate.export.runner import Runner
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.engines.self_check import TOLERANCES, check_classifier
from tests import nets
from tests.export.test_pruning import features_and_angles


def change(reference):
    moved = reference.perturbed_features - reference.features
    return np.linalg.norm(moved) / np.linalg.norm(reference.features)


@pytest.mark.parametrize("name", nets.BUILDERS)
def test_features_are_the_heads_input_and_hold_in_fp16_and_in_a_table(exported, name):
    module, bundle = exported(name)
    features, _ = features_and_angles(module, nets.normalized(bundle.reference.frames))
    np.testing.assert_allclose(bundle.reference.features, features, atol=1e-4)
    assert 0.15 < change(bundle.reference) < 0.4
    for precision in TOLERANCES:
        choice = choose_engine("onnxruntime", precision)
        choice.open_classifier(bundle, thorough=True).close()
        choice.open_table(bundle).close()


def test_a_refresh_that_does_nothing_fails_even_in_fp16(bundle):
    stale = Runner(bundle.graph("classifier"))
    stale.refresh = lambda weights: None
    with pytest.raises(EngineError, match="after a refresh"):
        check_classifier(stale, bundle, TOLERANCES["fp16"])


def test_a_state_that_overflows_fp16_is_not_chosen(bundle):
    graph, usual, largest = bundle.graph("trainable"), bundle.reference, 65520  # rounds to inf
    weight, bias = graph.producers()[LOGITS].inputs[1:]
    # One class's highest logit overflows on the way from the source to the usual state.
    source, growth = usual.logits.max(0), usual.perturbed_logits.max(0) - usual.logits.max(0)
    offset = np.where(growth == growth.max(), largest - 1e4 * (source + 0.9 * growth), 0)
    head = {weight: 1e4 * graph.constants[weight], bias: 1e4 * graph.constants[bias] + offset}
    networks = networks_of(graph.with_constants(head), bundle.manifest.norms, 0.5)
    reference = references.make_reference(networks, usual.frames, None)
    assert 0 < change(reference) < change(usual)
    assert reference.perturbed_logits.max() < largest


def test_baking_and_masking_keep_the_features_and_plain_onnx_has_none(bundle, tmp_path):
    state = tmp_path / "state.safetensors"
    state.write_bytes(encode_state(bundle.reference.perturbed_state, bundle, "gate"))
    bake_state(bundle, state, tmp_path / "baked")
    baked = Bundle(tmp_path / "baked").reference
    np.testing.assert_allclose(baked.features, bundle.reference.perturbed_features, atol=1e-5)
    bake_state(bundle, state, tmp_path / "plain.onnx")
    assert [port.name for port in onnx.load(tmp_path / "plain.onnx").graph.output] == [LOGITS]
    (tmp_path / "masked").mkdir()
    masked = with_classes(bundle, [1, 4], tmp_path / "masked")
    with choose_engine("onnxruntime", "fp16").open_classifier(masked, thorough=True) as engine:
        (features,) = engine.run(masked.reference.frames, [FEATURES])
    np.testing.assert_allclose(features, bundle.reference.features, atol=0.02)
