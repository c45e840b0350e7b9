"""Takes BatchNorm out of a graph, and records how to fold any norm state into what is left."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from acclimate.bundle.manifest import Fold, NormLayer
from acclimate.bundle.norm_state import engine_weights
from acclimate.errors import ModelError
from acclimate.export.runner import Shapes
from acclimate.graph.structure import Graph, Node


def fold_batch_norms(
    graph: Graph, norms: Sequence[NormLayer], shapes: Shapes
) -> tuple[Graph, list[Fold]]:
    """The folded graph still holds the unfolded arrays that its folds start from."""
    layer_names = {layer.parameters[0]: layer.name for layer in norms}
    producers, consumers = graph.producers(), graph.consumers()
    folded = replace(graph.copy(), nodes=[])
    folds = []
    for node in graph.nodes:
        if node.op != "BatchNormalization":
            folded.nodes.append(node)
            continue
        if node.inputs[1] not in layer_names:
            raise ModelError(f"the batch norm at {node.output} belongs to no BatchNorm module")
        source, name = node.inputs[0], layer_names[node.inputs[1]]
        _, channels, *spatial = shapes[source]
        # The value's name tells apart two uses of one layer.
        key = f"{name}/{node.output}"
        weight, bias = f"{key}/folded_weight", f"{key}/folded_bias"
        host = producers.get(source)
        if host and len(consumers[source]) == 1 and _can_absorb(graph, host):
            folded.nodes.remove(host)
            folded.add(host.op, [host.inputs[0], weight, bias], node.output, **host.attributes)
            stored, bias_shape = list(host.inputs[1:]), [channels]
        else:
            folded.add(
                "Add", [folded.add("Mul", [source, weight], f"{key}/scaled"), bias], node.output
            )
            bias_shape = [channels, *[1] * len(spatial)]
            stored = [folded.constant(f"{key}/ones", np.ones(bias_shape, np.float32))]
        if len(stored) == 1:
            stored.append(folded.constant(f"{key}/zeros", np.zeros(bias_shape, np.float32)))
        folds.append(
            Fold(
                norm=name, weight=stored[0], bias=stored[1], folded_weight=weight, folded_bias=bias
            )
        )
    folded.constants.update(engine_weights(norms, folds, folded.constants, graph.constants))
    return folded, folds


def _can_absorb(graph: Graph, node: Node) -> bool:
    """Whether the node has fixed weights with one row for each output channel."""
    plain_gemm = (
        node.op == "Gemm" and node.attributes.get("transB") and node.attributes.get("beta", 1) == 1
    )
    return bool(node.op == "Conv" or plain_gemm) and all(
        n in graph.constants for n in node.inputs[1:]
    )
