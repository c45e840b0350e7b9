"""Finds what a graph asks for that the operators don't implement."""

from collections.abc import Collection, Iterator

from acclimate.graph.operators import OPERATORS
from acclimate.graph.operators.attributes import unsupported_attributes
from acclimate.graph.operators.resizing import unsupported_form
from acclimate.graph.structure import Graph, Node


def unsupported_nodes(graph: Graph, outputs: Collection[str]) -> dict[Node, list[str]]:
    """Each with the operator, attributes or outputs that are missing."""
    used = {*outputs, *(name for node in graph.nodes for name in node.inputs if name)}
    return {node: problems for node in graph.nodes if (problems := list(_problems(node, used)))}


def why_unsupported(graph: Graph, outputs: Collection[str]) -> str | None:
    problems = {text for texts in unsupported_nodes(graph, outputs).values() for text in texts}
    if not problems:
        return None
    return f"the PyTorch graph runner lacks these ONNX operators: {', '.join(sorted(problems))}"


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
