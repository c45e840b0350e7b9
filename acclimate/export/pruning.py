"""The pruned network of the ODP score: first masked, then made physically smaller."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from acclimate.export.channels import ELEMENTWISE, TOKENS, channel_groups, dense_axis
from acclimate.export.runner import Shapes, run_on_zeros
from acclimate.graph.operators import OPERATORS
from acclimate.graph.structure import Array, Graph, Node


def choose_filters(
    graph: Graph, shapes: Shapes, ratio: float, unfolded: Mapping[str, Array]
) -> dict[str, Array]:
    """For each layer to prune, by its output's name, a mask of the filters with most L1 norm.

    Filters are ranked by their `unfolded` weights, before BatchNorm scaled them.
    """
    kept, linear = {}, []
    for node in graph.nodes:
        weight = graph.constants.get(node.inputs[1]) if node.op in ("Conv", "MatMul") else None
        if weight is None:
            continue
        if dense_axis(graph, node) == TOKENS and len(shapes[node.output]) > 2:
            linear.append(node.output)
            norms = np.abs(weight).sum(axis=0)
        elif node.op == "Conv" and weight.ndim == 4 and not _embeds_patches(node, weight):
            norms = np.abs(unfolded.get(node.inputs[1], weight)).sum(axis=(1, 2, 3))
        else:
            continue
        ranks = np.argsort(np.argsort(norms, kind="stable"))
        kept[node.output] = ranks >= min(round(ratio * len(norms)), len(norms) - 1)
    # A linear layer holds an MLP's hidden units if only other linear layers read it.
    groups = channel_groups(graph, shapes, kept)
    return {name: mask for name, mask in kept.items() if name not in linear or groups[name].closed}


def mask(graph: Graph, kept: Mapping[str, Array]) -> Graph:
    """Zero the other filters. Biases stay, so a pruned channel is a constant and not zero."""
    masked = graph.copy()
    for index, node in enumerate(graph.nodes):
        if node.output in kept:
            factor = (
                kept[node.output][:, None, None, None] if node.op == "Conv" else kept[node.output]
            )
            weight = masked.constant(
                f"{node.output}/masked", graph.constants[node.inputs[1]] * factor
            )
            masked.nodes[index] = replace(node, inputs=(node.inputs[0], weight, *node.inputs[2:]))
    return masked.trimmed()


def compact(masked: Graph, shapes: Shapes, kept: Mapping[str, Array]) -> Graph:
    """The same function as the masked graph, without computing its constant channels."""
    return _Compactor(masked, shapes, kept).graph.trimmed()


def _embeds_patches(conv: Node, weight: Array) -> bool:
    kernel = list(weight.shape[2:])
    return weight.shape[1] == 3 and kernel != [1, 1] and conv.attributes.get("strides") == kernel


def _aligned(needed: Array) -> Array:
    """Indices of the needed channels, and of enough others to fill the engines' vector lanes."""
    lanes = 16 if len(needed) >= 64 else 4
    count = max(lanes, -(-int(needed.sum()) // lanes) * lanes)
    return np.sort(np.argsort(~needed, kind="stable")[:count])


class _Compactor:
    def __init__(self, masked: Graph, shapes: Shapes, kept: Mapping[str, Array]) -> None:
        self.graph = replace(masked.copy(), nodes=[])
        self._kept = kept
        self._groups = channel_groups(masked, shapes, kept)
        self._channels = {
            name: _aligned(group.needed) for name, group in self._groups.items() if group.closed
        }
        # Channels that are dropped hold the same numbers for every picture, so one run finds them.
        self._probe: dict[str, Tensor] = {}
        run_on_zeros(masked, 1, self._probe.__setitem__)
        for node in masked.nodes:
            if (axis := dense_axis(masked, node)) is not None:
                self._add_dense(node, axis)
            elif node.output in self._channels:
                self._add_channelwise(node)
            else:
                self.graph.nodes.append(node)

    def _add_channelwise(self, node: Node) -> None:
        channels, group = self._channels[node.output], self._groups[node.output]
        inputs, attributes = list(node.inputs), dict(node.attributes)
        axis = 0 if node.op == "Conv" else group.axis
        for position, name in enumerate(node.inputs):
            value = self.graph.constants.get(name)
            is_per_channel = value is not None and (
                node.op == "Conv"
                or (node.op in ELEMENTWISE and value.ndim >= -axis and value.shape[axis] > 1)
            )
            if value is not None and is_per_channel:
                inputs[position] = self._constant(node, str(position), value.take(channels, axis))
        if node.op == "Conv":
            attributes["group"] = len(channels)
        self.graph.add(node.op, inputs, node.output, **attributes)

    def _add_dense(self, node: Node, axis: int) -> None:
        source, graph = node.inputs[0], self.graph
        if source not in self._channels and node.output not in self._kept:
            graph.nodes.append(node)
            return
        in_axis, out_axis = (0, 1) if axis == TOKENS else (1, 0)
        weight = graph.constants[node.inputs[1]]
        offset = self._constant_part(node, axis)
        if source in self._channels:
            weight = weight.take(self._channels[source], in_axis)
        places = None
        if node.output in self._channels:
            weight = weight.take(self._channels[node.output], out_axis)
            offset = offset.take(self._channels[node.output], axis)
        elif node.output in self._kept:
            weight, places = _shared_zero_filter(weight, self._kept[node.output])

        inputs = [source, self._constant(node, "weight", weight)]
        if places is None and node.op == "Conv" and offset.size == offset.shape[axis]:
            inputs.append(self._constant(node, "bias", offset.ravel()))
            graph.add(node.op, inputs, node.output, **node.attributes)
            return
        result = graph.add(node.op, inputs, f"{node.output}/compact", **node.attributes)
        if places is not None:
            inputs = [result, self._constant(node, "places", places)]
            result = graph.add("Gather", inputs, f"{node.output}/spread", axis=1)
        graph.add("Add", [result, self._constant(node, "offset", offset)], node.output)

    def _constant_part(self, node: Node, axis: int) -> Array:
        """The bias plus what the dropped inputs add: by channel, or a map if padding matters."""
        source = node.inputs[0]
        parameters = [torch.tensor(self.graph.constants[name]).double() for name in node.inputs[1:]]
        if source in self._channels:
            dropped = self._probe[source].double()
            dropped.index_fill_(axis, torch.from_numpy(self._channels[source]), 0)
            result = OPERATORS[node.op](dropped, *parameters, **node.attributes)
        else:
            result = torch.zeros_like(self._probe[node.output])
            result += parameters[1][:, None, None] if parameters[1:] else 0
        part: Array = result.float().numpy()
        corner = part[(0,) * (part.ndim - 1)] if axis == TOKENS else part[:, :, :1, :1]
        return corner if np.allclose(part, corner, rtol=1e-6, atol=1e-7) else part

    def _constant(self, node: Node, role: str, value: Array) -> str:
        return self.graph.constant(f"{node.output}/compact_{role}", value)


def _shared_zero_filter(weight: Array, kept: Array) -> tuple[Array, Array]:
    """For readers that need every channel: the kept filters, and where each channel finds its own.

    All pruned channels read one filter of zeros.
    """
    filters = _aligned(kept | (np.arange(len(kept)) == np.argmin(kept)))
    places = np.searchsorted(filters, np.where(kept, np.arange(len(kept)), np.argmin(kept)))
    return weight[filters], places
