"""Finds a model's logits: its output, or what lies under a final softmax."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from acclimate.bundle.manifest import LOGITS
from acclimate.errors import ModelError
from acclimate.export.head import computed_from, head_nodes
from acclimate.export.runner import Shapes, shapes_of
from acclimate.export.tracing import without_identities
from acclimate.graph.structure import Graph, Node, onnx_type

ModelOutput = Literal["logits", "probabilities", "log-probabilities"]

# By the operators that end the model, the last one first.
_ENDINGS: dict[tuple[str, ...], ModelOutput] = {
    ("Softmax",): "probabilities",
    ("Exp", "LogSoftmax"): "probabilities",
    ("LogSoftmax",): "log-probabilities",
    ("Log", "Softmax"): "log-probabilities",
}
_MOVES = {"Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# What published classifiers put between the head and the logits. None of it makes probabilities.
_KEEPS_LOGITS = {
    *_MOVES,
    *("Add", "Concat", "Neg", "Split", "Sub"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "ReduceMax", "ReduceMean", "ReduceSum"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *("Elu", "Gelu", "HardSwish", "LeakyRelu", "PRelu", "Relu"),
    *("Abs", "Pow", "ReduceL1", "ReduceL2", "Sqrt"),  # distances to prototypes
}


def ending_in_logits(graph: Graph) -> tuple[Graph, Shapes, ModelOutput]:
    """The graph without its final softmax, its shapes, and what the model itself returns."""
    shapes, ending = shapes_of(graph), list[Node]()
    node = _source(graph, shapes, LOGITS)
    while node and node.op in ("Exp", "Log", "LogSoftmax", "Softmax"):
        ending.append(node)
        node = _source(graph, shapes, node.inputs[0])
    returns = _ENDINGS.get(tuple(node.op for node in ending), "logits")
    if returns != "logits":
        _check_over_classes(ending[-1], shapes)
        nodes = [Node("Identity", n.inputs, n.outputs) if n in ending else n for n in graph.nodes]
        graph = without_identities(replace(graph, nodes=nodes))
        shapes = shapes_of(graph)
    _check_after_head(graph, shapes)
    return graph, shapes, returns


def _source(graph: Graph, shapes: Shapes, name: str) -> Node | None:
    """The node that computes a value's numbers, however they were rearranged since."""
    node = graph.producers().get(name)
    if node and (node.op in _MOVES or _casts_to_float(node)):
        before = node.inputs[0]
        if before in shapes and math.prod(shapes[before]) == math.prod(shapes[name]):
            return _source(graph, shapes, before)
    return node


def _casts_to_float(node: Node) -> bool:
    return node.op == "Cast" and node.attributes["to"] == onnx_type(np.float32)


def _check_over_classes(softmax: Node, shapes: Shapes) -> None:
    axis = softmax.attributes.get("axis", -1)
    if shapes[softmax.output][axis] != math.prod(shapes[LOGITS]):
        raise ModelError(
            f"the model ends in a {softmax.op} along dim {axis}, which is not its classes: "
            "correct the dim, or remove it so that the model returns logits"
        )


def _check_after_head(graph: Graph, shapes: Shapes) -> None:
    heads = head_nodes(graph, shapes)
    # A cosine head also divides by the length of z, and that path leads back to earlier layers.
    earlier = set(graph.upstream(name for node in heads for name in node.inputs))
    heads = [node for node in heads if node not in earlier]
    scores = computed_from(graph, [node.output for node in heads] or [graph.input.name])
    refused = [
        node
        for node in graph.nodes
        if node not in heads and node.output in scores and not _keeps_logits(graph, node, scores)
    ]
    # A matrix that adds up probabilities, as from breeds to species, only looks like a head.
    sources = (_source(graph, shapes, node.inputs[0]) for node in heads)
    refused += [node for node in sources if node and node.op == "Softmax"]
    if refused:
        ops = " and ".join(dict.fromkeys(node.op for node in refused))
        raise ModelError(
            f"the model's head is followed by {ops}, so its output can't be taken for logits or "
            "their softmax. Remove that, and return the logits"
        )


def _keeps_logits(graph: Graph, node: Node, scores: set[str]) -> bool:
    if node.op == "Mul":
        return len(scores.intersection(node.inputs)) == 1
    if node.op == "Div":
        return node.inputs[1] not in scores
    if node.op == "Clip":  # from 0 to 1 it is a hard sigmoid
        return [float(graph.constants.get(name, np.nan)) for name in node.inputs[1:]] != [0, 1]
    return node.op in _KEEPS_LOGITS or _casts_to_float(node)
