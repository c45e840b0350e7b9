"""Each operator's attributes, against ONNX Runtime. What isn't implemented must be refused."""

import inspect
from importlib.metadata import version

import numpy as np
import onnx
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from acclimate.errors import ModelError
from acclimate.graph.operators import OPERATORS
from acclimate.graph.program import Program
from acclimate.graph.structure import OPSET, Graph, Node, Port
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


X = noise(2, 4, 7, 6)
flags = st.integers(0, 1)
# The last ONNX Runtime for Python 3.10 departs from the standard in two corners.
IS_OLD_REFERENCE = version("onnxruntime").startswith("1.23")


def graph_of(op, *constants, x=X, **attributes):
    graph = Graph(Port("x", "float32", x.shape[1:]), [], [], {})
    names = [
        "" if value is None else graph.constant(f"c{i}", np.asarray(value))
        for i, value in enumerate(constants)
    ]
    graph.add(op, ["x", *names], "y", **attributes)
    return graph


def run(graph, x=X, output="y", fusion="training"):
    """On the meta device too, which has no values, so reading one raises."""
    meta, result = (
        Program(graph, [output], device, fusion=fusion)(torch.tensor(x, device=device))[0]
        for device in ("meta", "cpu")
    )
    assert meta.shape == result.shape
    return result.numpy()


def onnx_runtime(graph, like, x=X, output="y"):
    graph.outputs = [Port(output, like.dtype.name, like.shape[1:])]
    with OnnxRuntimeEngine(graph) as engine:
        return engine.run(x, [output])[0]


def assert_agrees(op, *constants, x=X, **attributes):
    graph = graph_of(op, *constants, x=x, **attributes)
    actual = run(graph, x)
    expected = onnx_runtime(graph, actual, x)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-4)


@st.composite
def windows(draw):
    """An input of one to three spatial axes, and attributes that ONNX Runtime accepts for it."""
    rank = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    x, kernel = noise(2, 4, *per_axis(5, 8)), per_axis(1, 3)
    window = {"kernel_shape": kernel, "strides": per_axis(1, 3)}
    auto_pad = draw(st.sampled_from(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    if auto_pad.startswith("SAME"):
        window["strides"] = [min(pair) for pair in zip(window["strides"], kernel, strict=True)]
    else:
        window["dilations"] = per_axis(1, draw(st.integers(1, 2)))
    if auto_pad == "NOTSET":
        begins = [draw(st.integers(0, size - 1)) for size in kernel]
        ends = begins if draw(flags) else [draw(st.integers(0, size - 1)) for size in kernel]
        window["pads"] = begins + ends
    return x, window | {"auto_pad": auto_pad}


@given(windows(), st.sampled_from([1, 2, 4]))
def test_convolution_alone_and_fused(case, group):
    x, window = case
    weight = noise(4, 4 // group, *window["kernel_shape"])
    graph = graph_of("Conv", weight, noise(4), x=x, group=group, **window)
    graph.add("Relu", ["y"], "z")
    alone, fused = (run(graph, x, "z", fusion) for fusion in (None, "inference"))
    np.testing.assert_allclose(alone, onnx_runtime(graph, alone, x, "z"), atol=1e-4)
    np.testing.assert_array_equal(fused, alone)


@settings(max_examples=100)
@given(windows(), flags, flags)
def test_pooling(case, ceil_mode, include):
    x, window = case
    window["ceil_mode"] = ceil_mode if "pads" in window else 0
    assert_agrees("MaxPool", x=x, **window)
    assume(not (IS_OLD_REFERENCE and include))
    assert_agrees("AveragePool", x=x, count_include_pad=include, **window)


@given(
    st.integers(-9, 9),
    st.integers(-9, 9),
    st.sampled_from([2, -1]),
    st.sampled_from([1, 2, -1, -3]),
)
def test_slicing(start, end, axis, step):
    assert_agrees("Slice", [start], [end], [axis], [step])


@given(st.data(), st.sampled_from(["constant", "reflect", "edge", "wrap"]))
def test_padding(data, mode):
    axes = data.draw(st.none() | st.lists(st.sampled_from([0, 1, -2, 3]), min_size=1, unique=True))
    count = 2 * len(axes or X.shape)
    pads = data.draw(st.lists(flags, min_size=count, max_size=count))
    assert_agrees("Pad", pads, np.float32(3), axes, mode=mode)


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.startswith("Reduce")])
@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, -2, 3]), unique=True), flags, flags)
def test_reductions(op, axes, keepdims, noop):
    assume(axes or keepdims or noop)
    assume(axes or not (IS_OLD_REFERENCE and noop))
    x = noise(2, 2, 3, 2)
    assert_agrees(op, np.array(axes, int), x=x, keepdims=keepdims, noop_with_empty_axes=noop)


@given(st.sampled_from([1, 2, -1]), flags, flags)
def test_cumulative_sums_and_ties_for_the_largest(axis, first, second):
    assert_agrees("CumSum", axis, exclusive=first, reverse=second)
    assert_agrees("ArgMax", x=X.round(), axis=axis, keepdims=first, select_last_index=second)


@pytest.mark.parametrize(
    "form",
    [
        {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        *(
            {"mode": mode, "coordinate_transformation_mode": coordinates}
            for mode in ("linear", "cubic")
            for coordinates in ("half_pixel", "pytorch_half_pixel", "align_corners")
        ),
        {"mode": "linear", "antialias": 1, "exclude_outside": 1},
        {"mode": "cubic", "antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ],
    ids=lambda form: "-".join(map(str, form.values())),
)
def test_resizing(form):
    for size in ([14, 9], [3, 4], [1, 5]):
        assert_agrees("Resize", None, None, [2, 4, *size], **form)
    for scales in ([2, 2], [1.5, 0.75]):
        assert_agrees("Resize", None, np.float32([1, 1, *scales]), **form)


@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("Gather", [-1], {"axis": 1}),
        ("Gather", [[3, 0, -2]], {"axis": 1}),
        ("Gather", [[[0, 1], [1, 1]]], {"axis": 1}),
        ("GatherElements", [np.full((2, 1, 7, 6), -2)], {"axis": 1}),
        ("GatherND", [[[1, -1], [0, 2]]], {}),
        ("GatherND", [[[[3, 1], [0, -2]], [[1, 1], [2, 6]]]], {"batch_dims": 1}),
        ("GatherND", [np.arange(8).reshape(2, 4, 1) % 7], {"batch_dims": 2}),
        ("ScatterND", [[[1, 2], [0, -1]], noise(2, 7, 6)], {}),
        ("ScatterND", [[[1, 2], [1, 2]], noise(2, 7, 6)], {"reduction": "add"}),
        ("Clip", [], {}),
        ("Flatten", [], {"axis": -2}),
        ("HardSigmoid", [], {"alpha": 0.3, "beta": 0.4}),
        ("LayerNormalization", [noise(7, 6), noise(7, 6)], {"axis": 2, "epsilon": 0.1}),
    ],
)
def test_other_operators(op, constants, attributes):
    assert_agrees(op, *constants, **attributes)


@pytest.mark.parametrize(
    ("op", "attributes", "named"),
    [
        ("BatchNormalization", {"training_mode": 1}, "training_mode=1"),
        ("Cast", {"to": onnx.TensorProto.STRING}, "to=8"),
        ("Constant", {"value_string": "a"}, "value_string='a'"),
        ("Conv", {"auto_pad": "SAME"}, "auto_pad='SAME'"),
        ("LayerNormalization", {"stash_type": 11}, "stash_type=11"),
        ("MaxPool", {"kernel_shape": [2] * 4}, "kernel_shape="),
        ("ReduceMean", {"axes": [1]}, "axes="),  # an input since opset 18
        ("Resize", {}, "nearest_mode='round_prefer_floor'"),
        ("Resize", {"mode": "linear", "axes": [2, 3]}, "axes="),
        ("Resize", {"mode": "linear", "antialias": 1}, "exclude_outside=0"),
        ("Resize", {"mode": "cubic", "cubic_coeff_a": -0.5}, "cubic_coeff_a=-0.5"),
        ("ScatterND", {"reduction": "mul"}, "reduction='mul'"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(op, attributes, named):
    with pytest.raises(ModelError, match=f"{op} with {named}"):
        Program(graph_of(op, **attributes), ["y"])


def test_no_operator_can_swallow_an_attribute(monkeypatch):
    monkeypatch.setitem(OPERATORS, "Careless", lambda x, **_: x)
    for op in OPERATORS:
        with pytest.raises(ModelError, match=f"{op} with alpha_2=1"):
            Program(graph_of(op, alpha_2=1), ["y"])


def test_operators_take_the_inputs_and_defaults_that_onnx_gives_them():
    for op, operator in OPERATORS.items():
        schema = onnx.defs.get_schema(op, OPSET)
        if not inspect.isfunction(operator) or operator.__module__.startswith("torch"):
            assert not schema.attributes, op
            continue
        inspect.signature(operator).bind_partial(*schema.inputs)
        for name, default in (operator.__kwdefaults__ or {}).items():
            if (given_default := schema.attributes[name].default_value).name:
                value = onnx.helper.get_attribute_value(given_default)
                expected = value.decode() if isinstance(value, bytes) else pytest.approx(value)
                assert default == expected, (op, name)


def test_a_further_output_is_refused_only_if_it_is_read():
    pool = Node("MaxPool", ("x",), ("y", "places"), {"kernel_shape": [7, 6]})
    graph = Graph(Port("x", "float32"), [], [pool], {})
    np.testing.assert_array_equal(run(graph), X.max(axis=(2, 3), keepdims=True))
    with pytest.raises(ModelError, match="MaxPool with its output 2"):
        Program(graph, ["places"])


def test_an_operator_outside_the_table_is_never_looked_up():
    with pytest.raises(ModelError, match=r"lacks these ONNX operators: os\.system"):
        Program(graph_of("os.system"), ["y"])
