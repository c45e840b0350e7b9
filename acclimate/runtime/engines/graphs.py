"""A bundle's graphs in each precision: with a norm state folded in, or read from a row."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import FEATURES, LOGITS, PIXELS, PRUNED_FEATURES
from acclimate.bundle.norm_state import NormState, engine_weights, tensor_names
from acclimate.graph.precision import with_half_precision
from acclimate.graph.quantization import Form, Int8Graph
from acclimate.graph.rows import row_of, with_row_for_each_frame, with_shared_row
from acclimate.graph.structure import Array, Graph


def unfolded_weights(bundle: Bundle) -> dict[str, Array]:
    return {fold.folded_weight: bundle.weights[fold.weight] for fold in bundle.manifest.folds}


def int8_graph(bundle: Bundle, graph: Graph, form: Form) -> Int8Graph:
    """For a bundle that has the form."""
    int8 = bundle.manifest.int8
    assert int8
    return Int8Graph(graph, int8.ranges, int8.forms[form].layers, form, unfolded_weights(bundle))


def in_half_precision(graph: Graph) -> Graph:
    """Up to the features and the logits. The scores that follow from those stay in FP32."""
    ends = [name for name in (LOGITS, FEATURES, PRUNED_FEATURES) if name in graph.producers()]
    return with_half_precision(graph, PIXELS, ends)


class TableGraph:
    """The classifier with fixed weights. It takes a norm state as a row of scales and shifts.

    With `per_frame` each frame has its own row, and otherwise the first serves the batch.
    """

    def __init__(self, bundle: Bundle, *, int8: Form | None, half: bool, per_frame: bool) -> None:
        manifest, source = bundle.manifest, bundle.source_state.tensors
        self._bundle, self._norms = bundle, {layer.name: layer for layer in manifest.norms}
        # With the source's statistics folded in, each layer's output is standardized, and so safe
        # in FP16. Its scale is left out, as a zero there could never be undone.
        standard = dict(source)
        for scale, shift in (layer.parameters for layer in manifest.norms if layer.statistics):
            standard |= {scale: np.ones_like(source[scale]), shift: np.zeros_like(source[shift])}
        graph = bundle.graph("classifier")
        graph = graph.with_constants(bundle.engine_weights(NormState(0, standard)))
        layers = {n.inputs[1]: n.output for n in graph.nodes if n.op in ("Conv", "Gemm")}
        self._absorbed = [fold for fold in manifest.folds if fold.folded_weight in layers]
        self._others = [fold for fold in manifest.folds if fold.folded_weight not in layers]
        ranks = {f.folded_weight: graph.constants[f.folded_weight].ndim for f in self._absorbed}

        # A CPU's INT8 convolution has a scale and a bias for each channel already.
        quantized = int8_graph(bundle, graph, int8) if int8 else None
        self._quantized = {
            layer.weight: (
                replace(layer, steps=layer.steps[:0].copy()),
                layer.scale_of(graph.constants[layer.weight]),
                graph.constants[layer.bias],
            )
            for layer in (quantized.layers if quantized else ())
            if layer.bias and layer.weight in ranks
        }
        graph = quantized.graph if quantized else graph
        values = self._values(bundle.source_state)
        scaled = {layers[name]: name for name in ranks if name not in self._quantized}
        graph = _with_scales_and_shifts(graph, scaled, ranks, values, per_frame)
        self._names = [name for name in values if name in graph.constants]
        with_rows = with_row_for_each_frame if per_frame else with_shared_row
        self._graph = with_rows(in_half_precision(graph) if half else graph, self._names)
        self._dtype = self._graph.inputs[1].dtype

    def take_graph(self) -> Graph:
        """Only once: the weights need not stay in memory after an engine has copied them."""
        graph = self._graph
        del self._graph
        return graph

    def row(self, state: NormState) -> Array:
        return row_of(self._names, self._values(state), self._dtype)

    def _values(self, state: NormState) -> dict[str, Array]:
        bundle = self._bundle
        values = engine_weights(bundle.manifest.norms, self._others, bundle.weights, state.tensors)
        for fold in self._absorbed:
            norm, name = self._norms[fold.norm], fold.folded_weight
            scale, shift, mean, variance = (state.tensors[n] for n in tensor_names([norm]))
            source_mean, source_variance = (bundle.source_state.tensors[n] for n in norm.statistics)
            scale = scale / np.sqrt(variance + norm.epsilon)
            shift = shift + scale * (source_mean - mean)
            scale = scale * np.sqrt(source_variance + norm.epsilon)
            if name in self._quantized:
                layer, step, bias = self._quantized[name]
                values |= layer.scale_and_bias(step * scale, bias * scale + shift)
                # ONNX Runtime 1.23 drops a bias that is an input, unless this is one too.
                values[f"{layer.name}/zero"] = np.zeros(len(scale), np.int8)
            else:
                values |= {f"{name}/scale": scale, f"{name}/shift": shift}
        return values


def _with_scales_and_shifts(
    graph: Graph,
    weights: Mapping[str, str],
    ranks: Mapping[str, int],
    values: Mapping[str, Array],
    per_frame: bool,
) -> Graph:
    """After each layer in `weights`, which has its weight's name by its output's."""
    result = replace(graph.copy(), nodes=[])
    for node in graph.nodes:
        if (name := weights.get(node.output)) is None:
            result.nodes.append(node)
            continue
        standard = result.add(node.op, node.inputs, f"{node.output}/standard", **node.attributes)
        shape = (-1, *[1] * (ranks[name] - 2) * per_frame)
        scale, shift = (
            result.constant(key, values[key].reshape(shape))
            for key in (f"{name}/scale", f"{name}/shift")
        )
        if per_frame:
            scaled = result.add("Mul", [standard, scale], f"{node.output}/scaled")
            result.add("Add", [scaled, shift], node.output)
        else:  # one pass over the memory, and not two
            zeros = result.constant(f"{name}/zeros", np.zeros_like(values[scale]))
            ones = result.constant(f"{name}/ones", np.full_like(values[scale], 1 - 1e-5))
            inputs = [standard, scale, shift, zeros, ones]
            result.add("BatchNormalization", inputs, node.output, epsilon=1e-5)
    return result
