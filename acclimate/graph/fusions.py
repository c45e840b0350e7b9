"""Finds the groups of ONNX nodes that PyTorch runs faster, and in less memory, as one call."""

from collections.abc import Collection
from dataclasses import replace
from typing import Literal

from acclimate.graph.structure import Graph, Node

# Inference may also use calls that have no gradient.
Fusion = Literal["training", "inference"]


def fuse(graph: Graph, outputs: Collection[str], fusion: Fusion) -> Graph:
    """Replace the last node of each group. The others are left with no reader, and never run."""
    matcher = _Matcher(graph, outputs, fusion)
    return replace(graph, nodes=[matcher.fused(node) or node for node in graph.nodes])


class _Matcher:
    def __init__(self, graph: Graph, outputs: Collection[str], fusion: Fusion) -> None:
        self._constants, self._fusion = graph.constants, fusion
        consumers = graph.consumers()
        self._private = {
            name: node
            for name, node in graph.producers().items()
            if len(consumers[name]) == 1 and name not in outputs
        }

    def fused(self, node: Node) -> Node | None:
        match node.op:
            case "MatMul":
                return self._attention(node)
            case "Add":
                return self._linear(node)
            case "Mul":
                return self._silu(node)
            case "Gather":
                return self._select(node)
            case "Relu" if self._fusion == "inference" and (fused := self._conv_relu(node)):
                return fused
            # No backward pass reads the output of these three, so it can be overwritten.
            case "Relu" if self._made_by(node.inputs[0], "Add", "BatchNormalization", "Conv"):
                return replace(node, op="ReluInPlace")
        return None

    def _made_by(self, name: str, *ops: str) -> Node | None:
        """The producer of a value that has only one reader, if it is one of `ops`."""
        node = self._private.get(name)
        return node if node and node.op in ops else None

    def _conv_relu(self, node: Node) -> Node | None:
        add = self._made_by(node.inputs[0], "Add")
        for source, *residual in (add.inputs, add.inputs[::-1]) if add else [node.inputs]:
            conv = self._made_by(source, "Conv")
            if conv and len(conv.inputs) == 3:
                return Node("ConvRelu", (*conv.inputs, *residual), node.outputs, conv.attributes)
        return None

    def _attention(self, node: Node) -> Node | None:
        softmax = self._made_by(node.inputs[0], "Softmax")
        if not softmax or softmax.attributes.get("axis", -1) != -1:
            return None
        biased = self._made_by(softmax.inputs[0], "Add")
        scores, *bias = (biased or softmax).inputs
        product = self._made_by(scores, "MatMul")
        return product and Node("Attention", (*product.inputs, node.inputs[1], *bias), node.outputs)

    def _linear(self, node: Node) -> Node | None:
        product, bias = self._made_by(node.inputs[0], "MatMul"), self._constants.get(node.inputs[1])
        weight = self._constants.get(product.inputs[1]) if product else None
        if not product or weight is None or bias is None:
            return None
        if weight.ndim != 2 or weight.shape[1:] != bias.shape:
            return None
        return Node("Linear", (*product.inputs, node.inputs[1]), node.outputs)

    def _silu(self, node: Node) -> Node | None:
        gate = self._made_by(node.inputs[1], "Sigmoid")
        if gate and gate.inputs == node.inputs[:1]:
            return Node("Silu", gate.inputs, node.outputs)
        return None

    def _select(self, node: Node) -> Node | None:
        index = self._constants.get(node.inputs[1])
        if index is None or index.ndim:
            return None
        attributes = {"axis": node.attributes.get("axis", 0), "index": int(index)}
        return Node("Select", node.inputs[:1], node.outputs, attributes)
