"""Refuses a graph that asks for more than the operators implement."""

from collections.abc import Collection, Iterator

from acclimate.errors import ModelError
from acclimate.graph.operators import OPERATORS
from acclimate.graph.operators.attributes import unsupported_attributes
from acclimate.graph.operators.resizing import unsupported_form
from acclimate.graph.structure import Graph, Node


def check_supported(graph: Graph, outputs: Collection[str]) -> None:
    used = {*outputs, *(name for node in graph.nodes for name in node.inputs if name)}
    if problems := sorted({text for node in graph.nodes for text in _problems(node, used)}):
        raise ModelError(f"the model uses unsupported ONNX operators: {', '.join(problems)}")


def _problems(node: Node, used: Collection[str]) -> Iterator[str]:
    if node.op not in OPERATORS:
        yield node.op
        return
    names = unsupported_attributes(OPERATORS[node.op], node.attributes)
    refused = {name: node.attributes[name] for name in names}
    if node.op == "Resize" and not refused:
        refused = unsupported_form(node.attributes)
    for name, value in refused.items():
        yield f"{node.op} with {name}={value!r:.40}"
    for position, name in enumerate(node.outputs):
        if position and name in used and node.op != "Split":
            yield f"{node.op} with its output {position + 1}"
