"""INT8 as explicit Q/DQ nodes, in a form whose weights can be refreshed.

A norm state multiplies each output channel's weights by one number. So the weights are rounded
once, and a new state changes only each channel's scale, sign and bias.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from acclimate.graph.rounding import round_keeping_sums
from acclimate.graph.structure import Array, Graph, Node

Form = Literal["cpu", "tensorrt"]
Ranges = Mapping[str, tuple[float, float]]

# A CPU without VNNI saturates on 8-bit weights, and a bundle may run on any CPU.
_LARGEST_WEIGHT: dict[Form, int] = {"cpu": 63, "tensorrt": 127}
# TensorRT's scales are FP16.
_SMALLEST_SCALE: dict[Form, float] = {"cpu": 1e-12, "tensorrt": 2.0**-24}
# Half of INT32, which leaves the other half for the sum of the products.
_LARGEST_BIAS = 2**30
# Keeping sums matters only in the first layers, and doing it everywhere would slow the start.
_WEIGHTS_WITH_KEPT_SUMS = 2_000_000
_WEIGHTED = ("Conv", "Gemm", "MatMul")
# On a CPU these stay in integers between two layers. TensorRT fuses them by itself.
_GLUE = ("Add", "Clip", "MaxPool", "Relu")


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    form: Form
    weight: str
    bias: str | None  # if it is quantized too
    axis: int  # of the weight's output channels
    input_scale: float
    steps: Array  # the rounded weight, output channels first
    peaks: tuple[Array, ...]  # the index of each channel's largest step

    def scale_of(self, weight: Array) -> Array:
        """Each channel's, for a multiple of the weight that was rounded. It may be 0 or less."""
        steps = self.steps[self.peaks]
        values = np.moveaxis(weight, self.axis, 0)[self.peaks]
        return np.asarray(values / np.where(steps, steps, 1), np.float32)

    def scale_and_bias(self, scale: Array, bias: Array | None) -> dict[str, Array]:
        """The scale keeps its sign, and grows until it is usable and the bias fits."""
        size = np.maximum(np.abs(scale), _SMALLEST_SCALE[self.form])
        if bias is None:
            return {f"{self.name}/scale": np.copysign(size, scale)}
        size = np.maximum(size, np.abs(bias) / (self.input_scale * _LARGEST_BIAS))
        scale = np.copysign(size, scale)
        bias_scale = scale * np.float32(self.input_scale)
        return {
            f"{self.name}/scale": scale,
            f"{self.name}/bias_scale": bias_scale,
            f"{self.name}/int32": np.rint(bias / bias_scale).astype(np.int32),
        }

    def constants(self, floats: Mapping[str, Array]) -> dict[str, Array]:
        scale = self.scale_of(floats[self.weight])
        arrays = self.scale_and_bias(np.abs(scale), floats[self.bias] if self.bias else None)
        by_channel = (-1, *[1] * (self.steps.ndim - 1))
        steps = self.steps * np.sign(scale).astype(np.int8).reshape(by_channel)
        if self.form == "cpu":
            return arrays | {f"{self.name}/int8": np.moveaxis(steps, 0, self.axis)}
        # TensorRT rounds by itself, so it gets floats that lie on the steps.
        size = arrays[f"{self.name}/scale"].astype(np.float16).astype(np.float32)
        rounded = np.moveaxis(steps * size.reshape(by_channel), 0, self.axis)
        return {f"{self.name}/scale": size, f"{self.name}/rounded": rounded}


class Int8Graph:
    """`graph` has the `layers`, named by their outputs, in INT8, and the rest as it was.

    `unfolded` has, by a folded weight's name, the weight that all its values are multiples of.
    """

    def __init__(
        self,
        source: Graph,
        ranges: Ranges,
        layers: Collection[str],
        form: Form,
        unfolded: Mapping[str, Array] | None = None,
    ) -> None:
        self._form: Form = form
        self._unfolded = unfolded or {}
        self.layers: list[QuantizedLayer] = []
        chosen = [node for node in quantizable_layers(source) if node.output in layers]
        quantized = _quantized_values(source, ranges, chosen, form)
        graph = replace(source.copy(), nodes=[])
        for node in source.nodes:
            inputs = [f"{name}/dequantized" if name in quantized else name for name in node.inputs]
            if node in chosen:
                input_scale = graph.constants[f"{node.inputs[0]}/step"]
                inputs[1:] = self._add_weights(graph, node, float(input_scale))
            graph.nodes.append(replace(node, inputs=tuple(inputs)))
            for name in filter(quantized.__contains__, node.outputs):
                self._add_activation(graph, name, *quantized[name])
        self.graph = (_with_integer_convolutions(graph) if form == "cpu" else graph).trimmed()
        self._names = set(self.graph.constants)

    def engine_weights(self, floats: Mapping[str, Array]) -> dict[str, Array]:
        """What to give this graph's engine in the place of a norm state's float weights."""
        weights = dict(floats)
        for layer in self.layers:
            if layer.weight in floats:
                weights |= layer.constants(floats)
        return {name: value for name, value in weights.items() if name in self._names}

    def _add_activation(self, graph: Graph, name: str, low: float, high: float) -> None:
        low, high, smallest = min(low, 0), max(high, 0), _SMALLEST_SCALE[self._form]
        zero: Array
        if self._form == "cpu":
            step = max((high - low) / 255, smallest)
            zero = np.array(round(-low / step), np.uint8)
        else:
            step, zero = max(-low / 127, high / 127, smallest), np.array(0, np.int8)
        scaling = [
            graph.constant(f"{name}/step", np.array(step, np.float32)),
            graph.constant(f"{name}/zero_point", zero),
        ]
        steps = graph.add("QuantizeLinear", [name, *scaling], f"{name}/quantized")
        graph.add("DequantizeLinear", [steps, *scaling], f"{name}/dequantized")

    def _add_weights(self, graph: Graph, node: Node, input_scale: float) -> list[str]:
        """Adds the nodes that make the layer's weight and bias, and returns their names."""
        layer = self._rounded(graph, node, input_scale)
        self.layers.append(layer)
        graph.constants |= layer.constants(graph.constants)
        name, axis, channels = layer.name, layer.axis, len(layer.steps)
        scaling = [f"{name}/scale", graph.constant(f"{name}/zero", np.zeros(channels, np.int8))]
        if self._form == "tensorrt":
            graph.add("QuantizeLinear", [f"{name}/rounded", *scaling], f"{name}/int8", axis=axis)
        graph.add("DequantizeLinear", [f"{name}/int8", *scaling], name, axis=axis)
        if not layer.bias:
            return [name, *node.inputs[2:]]
        zero = graph.constant(f"{name}/bias_zero", np.zeros(channels, np.int32))
        inputs = [f"{name}/int32", f"{name}/bias_scale", zero]
        return [name, graph.add("DequantizeLinear", inputs, f"{name}/bias", axis=0)]

    def _rounded(self, graph: Graph, node: Node, input_scale: float) -> QuantizedLayer:
        name, *bias = node.inputs[1:]
        axis = 0 if node.op == "Conv" or node.attributes.get("transB") else 1
        weight = np.moveaxis(self._unfolded.get(name, graph.constants[name]), axis, 0)
        flat, channels = weight.reshape(len(weight), -1), np.arange(len(weight))
        peaks = np.abs(flat).argmax(1)
        largest = np.maximum(np.abs(flat[channels, peaks]), np.float32(1e-30))
        exact = (flat * (_LARGEST_WEIGHT[self._form] / largest)[:, None]).reshape(weight.shape)
        is_early = sum(layer.steps.size for layer in self.layers) < _WEIGHTS_WITH_KEPT_SUMS
        # TensorRT refuses a quantized bias.
        in_int32 = self._form == "cpu" and bias and graph.constants[bias[0]].shape == channels.shape
        return QuantizedLayer(
            name=f"{node.output}/weight",
            form=self._form,
            weight=name,
            bias=bias[0] if in_int32 else None,
            axis=axis,
            input_scale=input_scale,
            steps=(round_keeping_sums(exact) if is_early else np.rint(exact)).astype(np.int8),
            peaks=(channels, *np.unravel_index(peaks, weight.shape[1:])),
        )


def quantizable_layers(graph: Graph) -> list[Node]:
    return [
        node
        for node in graph.nodes
        if node.op in _WEIGHTED
        and node.inputs[0] not in graph.constants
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


def _with_integer_convolutions(graph: Graph) -> Graph:
    """ONNX Runtime does this too, but not for a layer whose scales are inputs of the graph."""
    producers, consumers = graph.producers(), graph.consumers()
    replacements: dict[Node, Node] = {}
    for conv in (node for node in graph.nodes if node.op == "Conv"):
        makers = [producers.get(name) for name in conv.inputs]
        sources = [node for node in makers if node and node.op == "DequantizeLinear"]
        reader, *others = consumers[conv.output] or [conv]
        if not others and _clips_around_zero(graph, reader):
            reader, *others = consumers[reader.output] or [conv]
        if len(sources) == len(makers) and not others and reader.op == "QuantizeLinear":
            values, weight, *bias = (source.inputs for source in sources)
            inputs = (*values, *weight, *reader.inputs[1:], *(each[0] for each in bias))
            replacements[reader] = Node("QLinearConv", inputs, reader.outputs, conv.attributes)
    return replace(graph, nodes=[replacements.get(node, node) for node in graph.nodes])


def _clips_around_zero(graph: Graph, node: Node) -> bool:
    """Then quantizing to its output's range does all that it does."""
    if node.op != "Clip":
        return node.op == "Relu"
    low, high = (graph.constants.get(name, np.nan) for name in (*node.inputs, "", "")[1:3])
    return bool(low <= 0 <= high)


def _quantized_values(graph: Graph, ranges: Ranges, layers: list[Node], form: Form) -> Ranges:
    """The activations that get a Q/DQ pair, each with its range."""
    values = {node.inputs[0]: ranges[node.inputs[0]] for node in layers}
    in_int8, glue = {node.output for node in layers if node.op == "Conv"}, []
    # One input in INT8 is enough, or a single float layer would keep a whole stage's sums in float.
    for node in _glue(graph, quantizable_layers(graph)):
        if in_int8.intersection(node.inputs):
            in_int8.add(node.output)
            glue.append(node)
    if form == "tensorrt":
        # TensorRT fuses an Add into its convolution if the other branch arrives in INT8.
        for add in (node for node in glue if node.op == "Add"):
            skip = min(add.inputs, key=lambda name: len(graph.upstream([name])))
            values[skip] = ranges[skip]
        return values
    values |= {node.output: ranges[node.output] for node in layers if node.op == "Conv"}
    consumers = graph.consumers()
    for node in glue:
        source = node.inputs[0]
        if node.op == "Add":
            values = {name: ranges[name] for name in node.inputs} | values
        values[node.output] = values[source] if node.op == "MaxPool" else ranges[node.output]
        if _clips_around_zero(graph, node) and len(consumers[source]) == 1:
            del values[source]
    return values
