"""Our mathematics against outputs of the MoTTA and SAR authors' code, in float64."""

import math
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.numpy import load_file
from torch import nn

from acclimate import MethodOptions, Preprocessing, export_bundle
from acclimate.adapt.learning.learner import Learner
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.methods import recipe_for
from acclimate.bundle.manifest import ODP_DEGREES, PRUNED_FEATURES
from acclimate.graph.structure import Port
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from tests import nets

GOLDEN = load_file(Path(__file__).parents[2] / "data/golden.safetensors")
WEIGHTS = {key.removeprefix("init."): value for key, value in GOLDEN.items() if "init." in key}


@pytest.fixture(scope="module")
def golden_bundle(tmp_path_factory):
    module = nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 8, 3, padding=1, bias=False),
            bn1=nn.BatchNorm2d(8),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(8, 16, 3, stride=2, padding=1, bias=False),
            bn2=nn.BatchNorm2d(16),
            relu2=nn.ReLU(),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(16, 20),
        )
    )
    module.load_state_dict({name: torch.tensor(value) for name, value in WEIGHTS.items()})
    size = Preprocessing(size_hw=(8, 8), resize_hw=(8, 8))
    return export_bundle(module, tmp_path_factory.mktemp("golden"), preprocessing=size)


def from_pixels(graph):
    """The golden inputs are normalized already, so they enter after the frame conversion."""
    nodes = [node for node in graph.nodes if node.output != "pixels"]
    return replace(graph, input=Port("pixels", "float32", (3, 8, 8)), nodes=nodes).trimmed()


def learner(bundle, method, **changes):
    graph = from_pixels(bundle.graph("trainable"))
    graph.constants.update(WEIGHTS)
    recipe = recipe_for(method, bundle.manifest, MethodOptions())
    recipe = replace(recipe, train_last_stage=True, **changes)
    return Learner(Objective(graph, bundle.manifest.norms, recipe))


def test_flatem(golden_bundle):
    motta = learner(golden_bundle, "motta")
    for index, batch in enumerate(GOLDEN["x"]):
        nets.updated(motta, batch)
        assert_allclose(motta.theta.grad, GOLDEN[f"flatem.{index}.direction"], atol=1e-5, rtol=0)
        assert_allclose(motta.theta, GOLDEN[f"flatem.{index}.params"], atol=1e-6, rtol=0)
        assert_allclose(motta.statistics, GOLDEN[f"flatem.{index}.stats"], atol=1e-6, rtol=0)


def test_sar(golden_bundle):
    sar = learner(golden_bundle, "sar", learning_rate=0.01, entropy_margin=0.6 * math.log(20))
    for index, batch in enumerate(GOLDEN["x"]):
        nets.updated(sar, batch)
        assert_allclose(sar.theta, GOLDEN[f"sar.{index}.params"], atol=1e-6, rtol=0)


def test_odp_engine(golden_bundle):
    graph = from_pixels(golden_bundle.graph("odp"))
    graph.outputs.append(Port(PRUNED_FEATURES, "float32", (16,)))
    with OnnxRuntimeEngine(graph) as engine:
        batch = GOLDEN["x"][0].astype(np.float32)
        degrees, features = engine.run(batch, [ODP_DEGREES, PRUNED_FEATURES])
    assert_allclose(features, GOLDEN["odp.pruned_features"], atol=1e-5, rtol=0)
    assert_allclose(degrees, GOLDEN["odp.degrees"], atol=1e-4, rtol=0)
