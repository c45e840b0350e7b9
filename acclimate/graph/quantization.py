"""INT8 as explicit Q/DQ nodes, in a form whose weights can be refreshed.

ONNX Runtime's quantizer places the activations' nodes. The weights' are placed here, under names
that a refresh can write to, since a new norm state changes every folded weight.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from onnx import TensorProto, helper

from acclimate.graph.structure import Array, Graph, Node

Form = Literal["cpu", "tensorrt"]
Ranges = Mapping[str, tuple[float, float]]

# A CPU without VNNI saturates on 8-bit weights, and a bundle may run on any CPU.
_LARGEST_WEIGHT: dict[Form, int] = {"cpu": 63, "tensorrt": 127}
# Half of INT32, which leaves the other half for the sum of the products.
_LARGEST_BIAS = 2**30
_SMALLEST_SCALE = 1e-12
_WEIGHTED = ("Conv", "Gemm", "MatMul")
# On a CPU these stay in integers between two layers. TensorRT fuses them by itself.
_GLUE = ("Add", "Clip", "MaxPool", "Relu")


@dataclass(frozen=True)
class _Layer:
    name: str
    weight: str
    bias: str | None  # if it is quantized too
    axis: int  # of the weight's output channels
    input_scale: float

    def quantize(self, constants: Mapping[str, Array], form: Form) -> dict[str, Array]:
        weight = constants[self.weight]
        others = tuple(axis for axis in range(weight.ndim) if axis != self.axis)
        # A norm's scale of zero leaves a channel of zeros, and its Q/DQ scale must stay positive.
        scale = np.maximum(np.abs(weight).max(others) / _LARGEST_WEIGHT[form], _SMALLEST_SCALE)
        if form == "tensorrt":
            return {f"{self.name}/scale": scale}
        arrays = {}
        if self.bias:
            bias = constants[self.bias]
            scale = np.maximum(scale, np.abs(bias) / (self.input_scale * _LARGEST_BIAS))
            bias_scale = arrays[f"{self.name}/bias_scale"] = scale * np.float32(self.input_scale)
            arrays[f"{self.name}/int32"] = np.rint(bias / bias_scale).astype(np.int32)
        steps = np.rint(weight / np.expand_dims(scale, others)).astype(np.int8)
        return arrays | {f"{self.name}/scale": scale, f"{self.name}/int8": steps}


class Int8Graph:
    """`graph` has the `layers`, named by their outputs, in INT8, and the rest as it was."""

    def __init__(self, source: Graph, ranges: Ranges, layers: Collection[str], form: Form) -> None:
        self._form: Form = form
        self._source = source.constants
        chosen = [node for node in quantizable_layers(source) if node.output in layers]
        placed, originals = _with_quantized_activations(source, ranges, chosen, form)
        self._layers: list[_Layer] = []
        graph, producers = replace(placed, nodes=[]), placed.producers()
        for node in placed.nodes:
            if original := originals.get(node):
                input_scale = float(placed.constants[producers[node.inputs[0]].inputs[1]])
                node = replace(
                    node, inputs=(node.inputs[0], *self._weigh(graph, original, input_scale))
                )
            graph.nodes.append(node)
        self.graph = graph.trimmed()

    def engine_weights(self, floats: Mapping[str, Array]) -> dict[str, Array]:
        """What to give this graph's engine in the place of new float weights."""
        weights, constants = dict(floats), {**self._source, **floats}
        for layer in self._layers:
            if layer.weight in floats:
                weights |= layer.quantize(constants, self._form)
        return {name: value for name, value in weights.items() if name in self.graph.constants}

    def _weigh(self, graph: Graph, node: Node, input_scale: float) -> list[str]:
        """Adds the nodes that make the layer's weight and bias, and returns their names."""
        weight, *bias = node.inputs[1:]
        axis = 0 if node.op == "Conv" or node.attributes.get("transB") else 1
        name, channels = f"{node.output}/weight", self._source[weight].shape[axis]
        # TensorRT refuses a quantized bias.
        in_int32 = self._form == "cpu" and bias and self._source[bias[0]].shape == (channels,)
        layer = _Layer(name, weight, bias[0] if in_int32 else None, axis, input_scale)
        self._layers.append(layer)
        graph.constants |= layer.quantize(self._source, self._form)
        scaling = [f"{name}/scale", graph.constant(f"{name}/zero", np.zeros(channels, np.int8))]
        if self._form == "tensorrt":
            graph.add("QuantizeLinear", [weight, *scaling], f"{name}/int8", axis=axis)
        graph.add("DequantizeLinear", [f"{name}/int8", *scaling], name, axis=axis)
        if layer.bias:
            zero = graph.constant(f"{name}/bias_zero", np.zeros(channels, np.int32))
            inputs = [f"{name}/int32", f"{name}/bias_scale", zero]
            bias = [graph.add("DequantizeLinear", inputs, f"{name}/bias", axis=0)]
        return [name, *bias]


def quantizable_layers(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if node.op in _WEIGHTED
        and all(name in graph.constants for name in node.inputs[1:])
        and (node.op == "Conv" or graph.constants[node.inputs[1]].ndim == 2)
    ]


def ranged_values(graph: Graph) -> set[str]:
    """Those that need a range, whichever of the layers are quantized."""
    layers = quantizable_layers(graph)
    nodes = layers + _glue(graph, layers)
    return {
        n for node in nodes for n in node.inputs + node.outputs if n not in ("", *graph.constants)
    }


def _glue(graph: Graph, layers: list[Node]) -> list[Node]:
    """The nodes that only join INT8 convolutions, which a transformer's residual Adds don't."""
    in_int8, glue = {node.output for node in layers if node.op == "Conv"}, []
    for node in graph.nodes:
        data = node.inputs if node.op == "Add" else node.inputs[:1]
        if node.op in _GLUE and in_int8.issuperset(data):
            in_int8.add(node.output)
            glue.append(node)
    return glue


def _with_quantized_activations(
    source: Graph, ranges: Ranges, layers: list[Node], form: Form
) -> tuple[Graph, dict[Node, Node]]:
    """The graph, and for each of its quantized layers the source's node."""
    from onnxruntime.quantization import QDQQuantizer, QuantType
    from onnxruntime.quantization.calibrate import CalibrationMethod, TensorsData

    if not layers:  # to the quantizer, no nodes means all of them
        return source.copy(), {}
    # Its work on the weights is thrown away, so it gets a small stand-in for each.
    large = {
        name: np.ones(1, np.float32) for name, value in source.constants.items() if value.size > 16
    }
    model = replace(source, constants=source.constants | large).to_onnx()
    model.graph.value_info.extend(
        helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in ranges
    )
    on_cpu, glue = form == "cpu", _glue(source, layers)
    quantizer = QDQQuantizer(
        model,
        per_channel=False,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8 if on_cpu else QuantType.QInt8,
        tensors_range=TensorsData(
            CalibrationMethod.MinMax,
            {
                name: tuple(np.array(end, np.float32) for end in ends)
                for name, ends in ranges.items()
            },
        ),
        nodes_to_quantize=[node.name for node in layers + glue * on_cpu],
        nodes_to_exclude=[],
        op_types_to_quantize=[*_WEIGHTED, *_GLUE],
        extra_options={
            "ActivationSymmetric": not on_cpu,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"] if on_cpu else _WEIGHTED,
        },
    )
    if not on_cpu:
        # TensorRT fuses an Add into its convolution if the other branch arrives in INT8.
        for add in (node for node in glue if node.op == "Add"):
            skip = min(add.inputs, key=lambda name: len(source.upstream([name])))
            quantizer.quantize_activation_tensor(skip)
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    placed = Graph.from_onnx(quantizer.model.model, {})
    placed.constants |= source.constants
    by_name, originals = {node.name: node for node in quantizable_layers(source)}, {}
    for index, proto in enumerate(quantizer.model.nodes()):
        if original := by_name.get(proto.name):
            # A float layer that shares its weight with a quantized one got the stand-in too.
            node = placed.nodes[index]
            node = placed.nodes[index] = replace(node, inputs=node.inputs[:1] + original.inputs[1:])
            if original in layers:
                originals[node] = original
    return placed, originals
