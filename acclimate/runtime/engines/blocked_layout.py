"""Keeps ONNX Runtime's fast memory layout in a graph that takes its scales and shifts as input.

On a CPU it runs convolutions in blocks of channels, but only while all their weights are constant.
Any other operator between two of them converts the layout there and back, which costs a quarter
of the rate. So each scale and shift is written as a depthwise convolution with stand-in weights,
the graph is optimized, and the stand-ins are then wired to the input.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from acclimate.errors import EngineError, first_line
from acclimate.graph.rows import ROWS
from acclimate.graph.structure import Graph, Node

# A stand-in holds this plus its place in the row. No real weight is so large.
_STAND_IN = 2**23
# These would fold other constants into the stand-ins.
_FUSIONS = ["ConvAddFusion", "ConvBNFusion", "ConvMulFusion"]


def with_blocked_layout(graph: Graph) -> Graph:
    """For a graph from `with_shared_row`. The result suits only this machine."""
    try:
        optimized = _optimized(_with_stand_ins(graph))
    except Exception as error:  # its errors share no base class
        raise EngineError(f"ONNX Runtime can't optimize the graph: {first_line(error)}") from error
    result = replace(optimized.copy(), nodes=[])
    # A layer's channels are padded to a whole block, and the last layer's would pass the row's end.
    padded = result.add("Concat", [ROWS, ROWS], f"{ROWS}/twice", axis=1)
    for name, value in optimized.constants.items():
        if value.dtype == np.float32 and value.size and _STAND_IN <= value.flat[0] < 2 * _STAND_IN:
            del result.constants[name]
            start = int(value.flat[0]) - _STAND_IN
            corners = {"start": [0, start], "end": [1, start + value.size]}
            bounds = [result.constant(f"{name}/{k}", np.array(v)) for k, v in corners.items()]
            part = result.add("Slice", [padded, *bounds], f"{name}/part")
            shape = result.constant(f"{name}/shape", np.array(value.shape))
            result.add("Reshape", [part, shape], name)
    result.nodes += optimized.nodes
    return result.trimmed()


def _with_stand_ins(graph: Graph) -> Graph:
    result, producers = replace(graph.copy(), nodes=[]), graph.producers()
    split = next(node for node in graph.nodes if node.op == "Split")
    sizes = graph.constants[split.inputs[1]]
    spans = dict(zip(split.outputs, zip(np.cumsum(sizes) - sizes, sizes, strict=True), strict=True))
    for node in graph.nodes:
        layer = producers.get(node.inputs[0]) if node.op == "BatchNormalization" else None
        if layer and layer.op == "Conv" and graph.constants[layer.inputs[1]].ndim == 4:
            names = []
            for name, shape in zip(node.inputs[1:3], ((-1, 1, 1, 1), (-1,)), strict=True):
                start, channels = spans[producers[name].inputs[0]]
                value = np.full(channels, _STAND_IN + start, np.float32).reshape(shape)
                names.append(result.constant(f"{name}/stand_in", value))
            node = Node("Conv", (node.inputs[0], *names), node.outputs, {"group": int(channels)})
        result.nodes.append(node)
    return result.trimmed()


def _optimized(graph: Graph) -> Graph:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = path = str(Path(folder, "optimized.onnx"))
        model = graph.to_onnx().SerializeToString()
        onnxruntime.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=_FUSIONS
        )
        optimized = Graph.from_onnx(onnx.load(path), {})
    return replace(optimized, outputs=graph.outputs)
