"""Turns some of a graph's constants into a second input, whose rows hold their values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx.shape_inference

from acclimate.errors import EngineError
from acclimate.graph.structure import Array, Graph, Node, Port, onnx_type

ROWS = "rows"


def row_of(names: Sequence[str], values: Mapping[str, Array], dtype: str) -> Array:
    return np.concatenate([values[name].ravel() for name in names], dtype=dtype, casting="unsafe")


def with_shared_row(graph: Graph, names: Sequence[str]) -> Graph:
    """The first row serves the whole batch. This works for any graph."""
    result = _with_rows_input(graph, names)
    first = result.add("Gather", [ROWS, result.constant(f"{ROWS}/0", np.array(0))], f"{ROWS}/first")
    for name, part in _split(result, first, names, graph.constants, axis=0).items():
        value = graph.constants[name]
        if value.dtype.kind != "f":
            part = result.add("Cast", [part], f"{part}/cast", to=onnx_type(value.dtype))
        result.add("Reshape", [part, result.constant(f"{name}/shape", np.array(value.shape))], name)
    result.nodes += graph.nodes
    return result


def with_row_for_each_frame(graph: Graph, names: Sequence[str]) -> Graph:
    """For constants that only scale or shift values whose first axis is the batch."""
    graph = _with_plain_layer_norms(graph, names)
    shapes, result = _inferred_shapes(graph), _with_rows_input(graph, names)
    parts = _split(result, ROWS, names, graph.constants, axis=1)
    for node in graph.nodes:
        if not parts.keys() & node.inputs:
            result.nodes.append(node)
        elif node.op in ("Cast", "Reshape", "Unsqueeze"):  # tracing leaves casts that do nothing
            parts[node.output] = parts[node.inputs[0]]
        elif node.op in ("Add", "Mul") and {*node.inputs, node.output} <= shapes.keys():
            inputs, rank = list(node.inputs), len(shapes[node.output])
            for position, name in enumerate(node.inputs):
                if name in parts:
                    key = f"{node.output}/{position}"
                    shape = [-1, *([1] * rank + shapes[name])[1 - rank :]]
                    target = result.constant(f"{key}/shape", np.array(shape))
                    inputs[position] = result.add("Reshape", [parts[name], target], f"{key}/rows")
            result.nodes.append(replace(node, inputs=tuple(inputs)))
        else:
            raise EngineError(f"{node.name} can't take other values for each frame")
    return result.trimmed()


def _with_rows_input(graph: Graph, names: Sequence[str]) -> Graph:
    """Without any nodes yet."""
    values = [graph.constants[name] for name in names]
    dtype = next(value.dtype.name for value in values if value.dtype.kind == "f")
    rows = Port(ROWS, dtype, (sum(value.size for value in values),))
    constants = {name: graph.constants[name] for name in graph.constants.keys() - {*names}}
    # In order, as a TensorRT plan is cached under the graph's bytes.
    return replace(graph, rows=rows, nodes=[], constants=dict(sorted(constants.items())))


def _split(
    graph: Graph, rows: str, names: Sequence[str], values: Mapping[str, Array], axis: int
) -> dict[str, str]:
    sizes = graph.constant(f"{ROWS}/sizes", np.array([values[name].size for name in names]))
    parts = {name: f"{ROWS}/{name}" for name in names}
    graph.nodes.append(Node("Split", (rows, sizes), tuple(parts.values()), {"axis": axis}))
    return parts


def _with_plain_layer_norms(graph: Graph, names: Sequence[str]) -> Graph:
    """A LayerNorm's own scale and shift are one for the batch, so they become nodes after it."""
    result = replace(graph.copy(), nodes=[])
    for node in graph.nodes:
        if node.op != "LayerNormalization" or node.inputs[1] not in names:
            result.nodes.append(node)
            continue
        source, scale, *shift = filter(None, node.inputs)
        ones = result.constant(f"{node.output}/ones", np.ones_like(graph.constants[scale]))
        plain = result.add(node.op, [source, ones], f"{node.output}/plain", **node.attributes)
        scaled = result.add("Mul", [plain, scale], node.output + "/scaled" * len(shift))
        if shift:
            result.add("Add", [scaled, *shift], node.output)
    return result


def _inferred_shapes(graph: Graph) -> dict[str, list[int]]:
    """Of the values whose rank is known. A size that isn't known is 0."""
    weights = [name for name, value in graph.constants.items() if value.size > 16]
    floats = [name for name in weights if graph.constants[name].dtype != np.int64]
    model = onnx.shape_inference.infer_shapes(graph.to_onnx(floats), data_prop=True).graph
    return {name: list(value.shape) for name, value in graph.constants.items()} | {
        value.name: [side.dim_value for side in value.type.tensor_type.shape.dim]
        for value in (*model.value_info, *model.output)
        if value.type.tensor_type.HasField("shape")
    }
