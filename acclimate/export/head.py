"""Finds the classifier's last linear layer: its input is the feature vector z."""

from dataclasses import replace

import numpy as np

from acclimate.bundle.manifest import FEATURES, LOGITS
from acclimate.errors import ModelError
from acclimate.export.tracing import Shapes
from acclimate.graph.structure import Array, Graph, Node, Port


def split_head(graph: Graph, shapes: Shapes) -> tuple[Graph, Array]:
    """The graph from frames to z, and the head's weights with one row for each class.

    Parallel heads, as in distilled transformers, count as one head on their joined inputs.
    """
    class_count = shapes[LOGITS][1]
    body = graph.copy()
    features, rows = [], []
    for node in last_linear_nodes(graph):
        weight = graph.constants[node.inputs[1]]
        weight = weight if node.op == "Conv" or node.attributes.get("transB") else weight.T
        if len(weight) != class_count or weight.size != class_count * weight.shape[1]:
            raise ModelError("the model doesn't end in a linear layer or a 1x1 convolution")
        rows.append(weight.reshape(class_count, -1))
        z, rank = node.inputs[0], len(shapes[node.inputs[0]])
        if rank > 2:
            axes = np.arange(2, rank) if node.op == "Conv" else np.arange(1, rank - 1)
            inputs = [z, body.constant(f"{node.output}/positions", axes)]
            z = body.add("ReduceMean", inputs, f"{node.output}/pooled", keepdims=0)
        features.append(z)
    body.add("Concat", features, FEATURES, axis=1)
    weights = np.concatenate(rows, axis=1)
    return replace(body, outputs=[Port(FEATURES, "float32", weights.shape[1:])]).trimmed(), weights


def last_linear_nodes(graph: Graph) -> list[Node]:
    needed, found = {LOGITS}, []
    for node in reversed(graph.nodes):
        if not needed.intersection(node.outputs) or node.op == "Shape":
            continue
        if node.op in ("Conv", "Gemm", "MatMul") and node.inputs[1] in graph.constants:
            found.append(node)
        else:
            needed.update(node.inputs)
    if not found:
        raise ModelError("the model has no linear layer to serve as its head")
    return found[::-1]
