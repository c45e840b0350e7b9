"""The ODP engine against PyTorch's own masking of the user's module."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

from acclimate.bundle.manifest import FEATURES, ODP_DEGREES, PRUNED_FEATURES
from acclimate.export import pruning
from acclimate.export.networks import derive_networks
from acclimate.export.runner import shapes_of
from acclimate.graph.program import Program
from acclimate.graph.structure import Port
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from tests import nets


def masked_copy(module):
    module = copy.deepcopy(module)
    for name, layer in module.named_modules():
        if name.endswith("mlp.fc1") or (isinstance(layer, nn.Conv2d) and "patch_embed" not in name):
            prune.ln_structured(layer, "weight", amount=0.5, n=1, dim=0)
    return module


@torch.no_grad()
def features_and_angles(module, pixels):
    head = [layer for layer in module.modules() if isinstance(layer, nn.Linear)][-1]
    inputs = []
    with head.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        module(pixels)
    cosines = torch.cosine_similarity(inputs[0][:, None], head.weight[None], dim=2)
    return inputs[0].numpy(), cosines.acos().rad2deg().numpy()


@pytest.mark.parametrize(
    "name", [*nets.BUILDERS, "resnet18", "resnet50", "mobilenetv3", "vit-tiny", "resnet50-gn"]
)
def test_smaller_network_gives_the_masked_ones_features_and_score(exported, name):
    module, bundle = exported(name)
    frames = bundle.reference.frames[:, ::-1].copy()
    pixels = nets.normalized(frames, bundle.manifest.preprocessing)
    z, angles = features_and_angles(module, pixels)
    masked_z, masked_angles = features_and_angles(masked_copy(module), pixels)

    graph = bundle.graph("odp")
    ports = [Port(n, "float32", z.shape[1:]) for n in (FEATURES, PRUNED_FEATURES)]
    with OnnxRuntimeEngine(replace(graph, outputs=graph.outputs + ports)) as engine:
        degrees, pruned_z = engine.run(frames, [ODP_DEGREES, ports[1].name])
    np.testing.assert_allclose(pruned_z, masked_z, atol=1e-4 * np.abs(masked_z).max())
    np.testing.assert_allclose(degrees, np.abs(angles - masked_angles).max(axis=1), atol=0.01)

    def weight_count(port):
        part = replace(graph, outputs=[port]).trimmed()
        dense = [node.inputs[1] for node in part.nodes if node.op in ("Conv", "MatMul")]
        return sum(part.constants[name].size for name in dense if name in part.constants)

    share = weight_count(ports[1]) / weight_count(ports[0])
    assert share < {"resnet18": 0.4, "resnet50": 0.4, "odd-norms": 1}.get(name, 0.75)


@pytest.mark.parametrize("name", nets.BUILDERS)
def test_compacting_is_exact_for_any_choice_of_filters(name, frames):
    graph = derive_networks(nets.build(name), nets.SMALL, 0.5).pruned.features
    shapes = shapes_of(graph)
    layers = pruning.choose_filters(graph, shapes, 0.5, {})

    @settings(max_examples=15)
    @given(st.integers(0, 2**31), st.floats(0.05, 0.95))
    def check(seed, ratio):
        random = np.random.default_rng(seed)
        kept = {n: random.permutation(len(m)) >= ratio * (len(m) - 1) for n, m in layers.items()}
        masked = pruning.mask(graph, kept)
        expected, actual = (
            Program(g, [FEATURES])(torch.tensor(frames[:3]))[0]
            for g in (masked, pruning.compact(masked, shapes, kept))
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    check()


def test_padding_that_shifts_the_channels_is_compacted_exactly(frames):
    module = nets.build("plain")
    module.insert(7, nn.ConstantPad3d((0, 0, 0, 0, 1, -1), 0.0))
    pruned = derive_networks(module.eval(), nets.SMALL, 0.5).pruned
    expected, actual = (
        Program(graph, [FEATURES])(torch.tensor(frames[:3]))[0]
        for graph in (pruned.masked, pruned.compact)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
