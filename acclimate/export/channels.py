"""Works out which channels of a pruned network still depend on the picture.

Values joined by operators that treat each channel on its own form a group. If a group is read
only by dense layers, its channels that reach them as constants can be taken out of all of it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from acclimate.export.runner import Shapes
from acclimate.graph.structure import Array, Graph, Node

# Channel axes, counted from the end so that they hold for broadcast constants too.
PLANES, TOKENS = -3, -1

ELEMENTWISE = {
    *("Add", "Div", "Mul", "PRelu", "Pow", "Sub"),
    *("Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid"),
    *("Softplus", "Tanh"),
}
_POOLS = {"AveragePool", "GlobalAveragePool", "MaxPool"}


@dataclass(eq=False)
class ChannelGroup:
    axis: int
    needed: Array  # the channels that some dense layer reads, and that depend on the picture
    values: list[str] = field(default_factory=list)
    closed: bool = True  # read by nothing that needs every channel in its place


def dense_axis(graph: Graph, node: Node) -> int | None:
    """The channel axis, if the node mixes all its input channels by fixed weights."""
    if node.op not in ("Conv", "MatMul") or not all(n in graph.constants for n in node.inputs[1:]):
        return None
    rank = graph.constants[node.inputs[1]].ndim
    if node.op == "MatMul":
        return TOKENS if rank == 2 else None
    return PLANES if rank == 4 and node.attributes.get("group", 1) == 1 else None


def channel_groups(
    graph: Graph, shapes: Shapes, kept_filters: Mapping[str, Array]
) -> dict[str, ChannelGroup]:
    """The group of each value that comes from pruned layers, given those layers' filter masks."""
    groups: dict[str, ChannelGroup] = {}
    live: dict[str, Array] = {}
    for node in graph.nodes:
        data = [name for name in node.inputs if name and name not in graph.constants]
        sources = list(dict.fromkeys(groups[name] for name in data if name in groups))
        axis = dense_axis(graph, node)
        if axis is not None:
            for source in sources:
                source.closed &= source.axis == axis
                source.needed = source.needed | live[data[0]]
            if node.output in kept_filters:
                live[node.output] = kept_filters[node.output]
                nothing = np.zeros_like(live[node.output])
                groups[node.output] = ChannelGroup(axis, nothing, [node.output])
        elif _keeps_channels_apart(graph, node, shapes, [groups.get(name) for name in data]):
            merged = sources[0]
            for other in sources[1:]:
                merged.needed = merged.needed | other.needed
                merged.closed &= other.closed
                merged.values += other.values
                groups.update(dict.fromkeys(other.values, merged))
            merged.values.append(node.output)
            groups[node.output] = merged
            from_inputs = np.logical_or.reduce([live[name] for name in data])
            live[node.output] = from_inputs & kept_filters.get(node.output, True)
        else:
            for source in sources:
                source.closed = False
    for port in graph.outputs:
        if port.name in groups:
            groups[port.name].closed = False
    return groups


def _keeps_channels_apart(
    graph: Graph, node: Node, shapes: Shapes, sources: list[ChannelGroup | None]
) -> bool:
    layouts = {(source.axis, len(source.needed)) if source else None for source in sources}
    if len(layouts) != 1 or (layout := layouts.pop()) is None:
        return False
    axis, channels = layout
    shape = shapes[node.output]
    if len(shape) < -axis or shape[axis] != channels:
        return False
    if node.op in ELEMENTWISE:
        return True
    if axis != PLANES or len(shape) != 4 or len(sources) != 1:
        return False
    if node.op == "ReduceMean":
        return shape[2:] == (1, 1)
    if node.op == "Conv":
        return bool(node.attributes.get("group") == channels)
    if node.op == "Pad":
        # Padding one end of the channels and cutting the other shifts them.
        pads = graph.constants[node.inputs[1]]
        return not any(node.inputs[3:]) and not pads[1]
    return node.op in _POOLS
