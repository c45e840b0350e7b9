"""Traces a module into a plain graph in which the norm tensors keep their names."""

import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import onnx.inliner
import torch
from torch import Tensor, nn

from acclimate.bundle.manifest import LOGITS, PIXELS
from acclimate.errors import ModelError, first_line
from acclimate.export.runner import run_on_zeros, shapes_of
from acclimate.export.translations import TRANSLATIONS
from acclimate.graph.structure import OPSET, Graph, Node, onnx_type

# PyTorch would take a batch of one to be fixed.
_TRACE_BATCH = 2


def trace(module: nn.Module, size_hw: tuple[int, int], variables: Collection[str]) -> Graph:
    """The graph from normalized pixels to logits. Constants in `variables` are never folded."""
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                module,
                (torch.zeros(_TRACE_BATCH, 3, *size_hw),),
                input_names=[PIXELS],
                output_names=[LOGITS],
                opset_version=OPSET,
                dynamo=True,
                dynamic_shapes=({0: torch.export.Dim.AUTO},),
                custom_translation_table=TRANSLATIONS,
                # The optimizer folds BatchNorm away and merges norm tensors that are equal.
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise ModelError(f"PyTorch can't export this model to ONNX: {cause}") from error
    assert program is not None
    model = program.model_proto
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    return _simplify(Graph.from_onnx(model, {}).trimmed(), variables)


def _simplify(graph: Graph, variables: Collection[str]) -> Graph:
    """Precompute all that depends on neither the pixels nor the batch size, by running it."""
    varying = {graph.input.name, *variables}
    for node in graph.nodes:
        inputs = node.inputs[:1] if node.op == "CastLike" else node.inputs
        if node.op != "Shape" and varying.intersection(inputs):
            varying.update(node.outputs)

    shapes = {graph.input.name: (_TRACE_BATCH, *graph.input.shape)}

    def record(batch: int) -> dict[str, Tensor]:
        values = {}

        def keep(name: str, value: Tensor) -> None:
            shapes.setdefault(name, tuple(value.shape))
            values[name] = value.new_empty(0) if name in varying else value

        run_on_zeros(graph, batch, keep)
        return values

    first, second = record(_TRACE_BATCH), record(_TRACE_BATCH + 1)
    graph = graph.copy()
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        computed = [name for name in node.outputs if name in first]
        if all(n not in varying and torch.equal(first[n], second[n]) for n in computed):
            graph.constants.update({name: first[name].contiguous().numpy() for name in computed})
            continue
        if node.op == "Reshape" and node.inputs[1] not in graph.constants:
            shape, other = first[node.inputs[1]].numpy(), second[node.inputs[1]].numpy()
            if np.sum(free := (shape != other) | (shape == -1)) == 1:
                target = graph.constant(f"{node.output}/shape", np.where(free, -1, shape))
                node = Node("Reshape", (node.inputs[0], target), node.outputs)
        elif node.op == "Squeeze" and len(node.inputs) == 1:
            # With no axes named, it would also drop a batch of one.
            axes = np.flatnonzero(np.equal(shapes[node.inputs[0]], 1))
            inputs = (*node.inputs, graph.constant(f"{node.output}/axes", axes))
            node = replace(node, inputs=inputs) if len(axes) else replace(node, op="Identity")
        elif node.op == "CastLike":
            to = onnx_type(first[node.output].numpy().dtype)
            node = Node("Cast", node.inputs[:1], node.outputs, {"to": to})
        elif node.op == "Conv" and _is_zero_bias(graph, node):
            node = replace(node, inputs=node.inputs[:2])
        graph.nodes.append(node)
    return _with_splits(without_identities(graph).trimmed()).trimmed()


def _is_zero_bias(graph: Graph, conv: Node) -> bool:
    return conv.inputs[-1] in conv.inputs[2:] and not np.any(graph.constants.get(conv.inputs[2], 1))


def without_identities(graph: Graph) -> Graph:
    names: dict[str, str] = {}
    for node in graph.nodes:
        if node.op == "Identity":
            names[node.output] = names.get(node.inputs[0], node.inputs[0])
    kept = replace(graph, nodes=[node for node in graph.nodes if node.op != "Identity"])
    return kept.renamed(names).renamed({names.get(LOGITS, LOGITS): LOGITS})


def _with_splits(graph: Graph) -> Graph:
    """Slices that tile one axis become a Split, whose gradient is one copy and not one for each."""
    shapes, graph = shapes_of(graph), graph.copy()
    for source, readers in graph.consumers().items():
        spans = {}
        for node in (node for node in readers if node.op == "Slice" and source in shapes):
            bounds = [graph.constants.get(name, np.empty(0)).tolist() for name in node.inputs[1:]]
            match bounds:
                case [[start], [end], [axis]] | [[start], [end], [axis], [1]]:
                    spans[node] = axis, range(shapes[source][axis])[start:end]
        axes = {axis for axis, _ in spans.values()}
        if len(spans) < 2 or len(axes) > 1:
            continue
        axis, slices = axes.pop(), sorted(spans, key=lambda node: spans[node][1].start)
        if [i for node in slices for i in spans[node][1]] == list(range(shapes[source][axis])):
            sizes = np.array([len(spans[node][1]) for node in slices])
            inputs = (source, graph.constant(f"{source}/sizes", sizes))
            split = Node("Split", inputs, tuple(node.output for node in slices), {"axis": axis})
            graph.nodes[graph.nodes.index(next(iter(spans)))] = split
            graph.nodes = [node for node in graph.nodes if node not in spans]
    return graph


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """PyTorch's exporter warns about its internals. The self-check finds real faults."""
    logging.disable(max(previous := logging.root.manager.disable, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)
