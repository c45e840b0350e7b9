"""Finds the classifier's head, which scores the classes. Its input is the feature vector z."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from acclimate.bundle.manifest import FEATURES, LOGITS
from acclimate.errors import ModelError
from acclimate.export.runner import Shapes
from acclimate.graph.structure import Array, Graph, Node, Port


def with_features(graph: Graph, shapes: Shapes) -> tuple[Graph, Array] | None:
    """The graph with z as a further output, and the head's weights with a row for each class.

    None if the head isn't linear. Parallel heads, as in distilled transformers, count as one
    head on their joined inputs.
    """
    class_count, graph = shapes[LOGITS][1], graph.copy()
    features, rows = [], []
    for node in head_nodes(graph, shapes):
        if not _is_linear(graph, node):
            return None
        z, weight = node.inputs[0], graph.constants[node.inputs[1]]
        weight = weight if node.op == "Conv" or node.attributes.get("transB") else weight.T
        if weight.ndim < 2 or len(weight) != class_count or math.prod(weight.shape[2:]) > 1:
            return None
        is_conv, rank = node.op == "Conv", len(shapes[z])
        # A grouped convolution reads a part of z, and a batch may have been merged with an axis.
        if (shapes[z][0], shapes[z][1 if is_conv else -1]) != (1, weight.shape[1]):
            return None
        if rank > 2:
            axes = np.arange(2, rank) if is_conv else np.arange(1, rank - 1)
            inputs = [z, graph.constant(f"{node.output}/positions", axes)]
            z = graph.add("ReduceMean", inputs, f"{node.output}/pooled", keepdims=0)
        features.append(z)
        rows.append(weight.reshape(class_count, -1))
    if not rows:
        return None
    weights = np.concatenate(rows, axis=1)
    graph.add("Concat", features, FEATURES, axis=1)
    graph.outputs.append(Port(FEATURES, "float32", weights.shape[1:]))
    return graph, weights


def head_nodes(graph: Graph, shapes: Shapes) -> list[Node]:
    """The last nodes where the picture meets weights: linear layers, or class prototypes."""
    class_count, from_pixels = math.prod(shapes[LOGITS]), computed_from(graph, [graph.input.name])

    def holds_prototypes(name: str) -> bool:
        shape = graph.constants[name].shape if name in graph.constants else shapes.get(name, ())
        return name not in from_pixels and class_count in shape and math.prod(shape) > class_count

    def scores_classes(node: Node) -> bool:
        has_weights = _is_linear(graph, node) or any(map(holds_prototypes, node.inputs))
        return has_weights and node.output in from_pixels

    return _last_nodes(graph, scores_classes)


def last_linear_nodes(graph: Graph) -> list[Node]:
    if not (found := _last_nodes(graph, lambda node: _is_linear(graph, node))):
        raise ModelError("the model has no linear layer or convolution")
    return found


def computed_from(graph: Graph, names: Iterable[str]) -> set[str]:
    """Those values, and all that depend on their numbers and not only on their shapes."""
    values = set(names)
    for node in graph.nodes:
        if node.op != "Shape" and values.intersection(node.inputs):
            values.update(filter(None, node.outputs))
    return values


def _is_linear(graph: Graph, node: Node) -> bool:
    return node.op in ("Conv", "Gemm", "MatMul") and node.inputs[1] in graph.constants


def _last_nodes(graph: Graph, is_wanted: Callable[[Node], bool]) -> list[Node]:
    """The first wanted node on each path back from the logits."""
    needed, found = {LOGITS}, []
    for node in reversed(graph.nodes):
        if not needed.intersection(node.outputs) or node.op == "Shape":
            continue
        if is_wanted(node):
            found.append(node)
        else:
            needed.update(node.inputs)
    return found[::-1]
