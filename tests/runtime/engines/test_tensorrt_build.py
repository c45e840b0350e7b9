"""Our build code on NVIDIA's real parser and builder, as tensorrt-rtx has them with no GPU."""

import importlib
import pickle
import sys

import numpy as np
import pytest

from acclimate.errors import EngineError
from acclimate.graph.quantization import Int8Graph, quantizable_layers, ranged_values
from acclimate.runtime.engines.graphs import TableGraph, in_half_precision
from acclimate.runtime.engines.plan_cache import CacheEntry

trt = pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx exists for x86-64 only")


@pytest.fixture(scope="module")
def build_module():
    name = "acclimate.runtime.engines.tensorrt_build"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", trt)
        patch.delitem(sys.modules, name, raising=False)
        module = importlib.import_module(name)
        del sys.modules[name]
    return module


@pytest.fixture
def new_builder(build_module):
    return lambda graph, names: build_module.PlanBuilder(
        graph.to_onnx().SerializeToString(), graph.inputs, 32, names
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_that_were_pickled_are_taken(build_module, dtype):
    """`bench` and Ray send the bundle to another process."""
    sent = pickle.loads(pickle.dumps(np.arange(6, dtype=dtype).reshape(2, 3).T))
    weights = trt.Weights(buffer := build_module.weights_buffer(sent))
    assert (trt.nptype(weights.dtype).__name__, weights.size) == (dtype, 6)
    np.testing.assert_array_equal(buffer, sent)


@pytest.mark.parametrize("name", ["resnet18", "odd-norms", "group-norm", "transformer"])
def test_the_table_builds_with_a_row_for_each_frame(new_builder, exported, name):
    graph = TableGraph(exported(name)[1], int8=None, half=True, per_frame=True).take_graph()
    assert_builds(new_builder(graph, []), graph, [])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("graph_name", ["classifier", "odp"])
@pytest.mark.parametrize("name", ["resnet50", "mobilenetv3", "vit-tiny", "odd-norms", "group-norm"])
def test_builds_with_every_refreshed_weight_refittable(
    new_builder, exported, name, graph_name, precision
):
    bundle = exported(name)[1]
    graph = bundle.graph(graph_name)
    graph = in_half_precision(graph) if precision == "fp16" else graph
    refreshed = (
        bundle.engine_weights(bundle.reference.perturbed_state)
        if graph_name == "classifier"
        else {}
    )
    assert_builds(new_builder(graph, refreshed), graph, refreshed)


@pytest.mark.parametrize("graph_name", ["classifier", "odp"])
@pytest.mark.parametrize("name", ["resnet50", "odd-norms", "transformer"])
def test_int8_builds_with_every_refreshed_weight_refittable(
    new_builder, exported, name, graph_name
):
    bundle = exported(name)[1]
    source = bundle.graph(graph_name)
    # Building needs ranges of the right kind, and not right ones.
    ranges = {name: (-1.0, 2.0 + i / 100) for i, name in enumerate(sorted(ranged_values(source)))}
    layers = [node.output for node in quantizable_layers(source)][:-1]
    int8 = Int8Graph(source, ranges, layers, "tensorrt")
    floats = bundle.engine_weights(bundle.reference.perturbed_state)
    refreshed = int8.engine_weights(floats) if graph_name == "classifier" else {}
    if (name, graph_name) == ("resnet50", "classifier"):
        assert len(refreshed) == 3 * len(bundle.manifest.folds)  # weights, biases and scales
    graph = in_half_precision(int8.graph)
    assert all((graph.constants[n] > 0).all() for n in graph.constants if n.endswith("/scale"))
    assert_builds(new_builder(graph, refreshed), graph, refreshed, shrinks_by=8)


def assert_builds(builder, graph, refreshed, shrinks_by=2):
    network = builder.network
    assert all(network.are_weights_marked_refittable(weight) for weight in refreshed)
    assert builder.config.get_flag(trt.BuilderFlag.REFIT_INDIVIDUAL) == bool(refreshed)
    # The buffers are sized from the ports, so TensorRT must see the same types and shapes.
    tensors = [*map(network.get_input, range(network.num_inputs))]
    tensors += map(network.get_output, range(network.num_outputs))
    assert [(t.name, trt.nptype(t.dtype).__name__, tuple(t.shape)) for t in tensors] == [
        (port.name, port.dtype, (-1, *port.shape)) for port in (*graph.inputs, *graph.outputs)
    ]

    # With no driver it can't build with a refit flag, and has to be given a target.
    builder.config.clear_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
    for weight in refreshed:
        network.unmark_weights_refittable(weight)
    builder.config.num_compute_capabilities = 1
    builder.config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    plan = builder.build(CacheEntry("timings", "test"))
    assert len(plan) > sum(value.nbytes for value in graph.constants.values()) / shrinks_by


def test_a_wrong_weight_name_is_refused(new_builder, bundle):
    with pytest.raises(EngineError, match="can't make the weight missing refittable"):
        new_builder(bundle.graph("classifier"), ["missing"])


def test_a_parser_error_is_passed_on(new_builder, bundle):
    graph = bundle.graph("classifier")
    graph.add("Unheard", ["logits"], "odd")
    with pytest.raises(EngineError, match=r"can't parse the graph: .*[Pp]lugin"):
        new_builder(graph, [])
