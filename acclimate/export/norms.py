"""Finds a model's normalization layers, and which of them form its last stage."""

import math
from collections.abc import Sequence

import msgspec
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from acclimate.bundle.manifest import NormLayer
from acclimate.errors import ModelError
from acclimate.export.runner import Shapes
from acclimate.graph.structure import Graph


def find_norms(module: nn.Module) -> list[NormLayer]:
    """Gives each BatchNorm that lacks them a neutral scale and shift, so pass a copy."""
    norms = []
    for name, layer in module.named_modules(remove_duplicate=False):
        statistics: tuple[str, ...] = ()
        if isinstance(layer, _BatchNorm):
            if layer.running_mean is None:
                raise ModelError(
                    f"{name} keeps no running statistics, so a frame's result would depend on "
                    "the rest of its batch. Train it with track_running_stats=True"
                )
            for key, fill in (("weight", torch.ones), ("bias", torch.zeros)):
                if getattr(layer, key) is None:
                    setattr(layer, key, nn.Parameter(fill(layer.num_features)))
            statistics = (f"{name}.running_mean", f"{name}.running_var")
        elif not isinstance(layer, nn.LayerNorm | nn.GroupNorm) or layer.weight is None:
            continue
        norms.append(
            NormLayer(
                name=name,
                kind="batch"
                if statistics
                else "group"
                if isinstance(layer, nn.GroupNorm)
                else "layer",
                parameters=tuple(
                    f"{name}.{key}" for key in ("weight", "bias") if getattr(layer, key) is not None
                ),
                statistics=statistics,
                epsilon=layer.eps,
                in_last_stage=False,
            )
        )
    return require_norms(norms)


def require_norms(norms: list[NormLayer]) -> list[NormLayer]:
    if not norms:
        raise ModelError(
            "the model has no BatchNorm, LayerNorm or GroupNorm layer with a scale, and those are "
            "what Acclimate adapts"
        )
    return norms


def place_norms(norms: Sequence[NormLayer], graph: Graph, shapes: Shapes) -> list[NormLayer]:
    """The layers that the logits depend on, in running order, with the last stage marked."""
    used = require_norms([layer for layer in norms if layer.parameters[0] in graph.constants])
    node_index = {layer.name: _first_application(graph, layer.parameters[0]) for layer in used}
    used.sort(key=lambda layer: node_index[layer.name])
    indices = [node_index[layer.name] for layer in used]
    positions = [
        math.prod(shapes[graph.nodes[index].output]) // graph.constants[layer.parameters[0]].size
        for layer, index in zip(used, indices, strict=True)
    ]
    first = indices[_last_resolution(positions)]
    # Go back to where that layer's block begins, unless the block is most of the model.
    earliest = indices[len(indices) // 4]
    start = max((cut + 1 for cut in graph.cut_points() if earliest <= cut < first), default=first)
    return [
        msgspec.structs.replace(layer, in_last_stage=index >= start and index > indices[0])
        for layer, index in zip(used, indices, strict=True)
    ]


def _last_resolution(positions: Sequence[int]) -> int:
    """The first layer at the final resolution; in a model of one resolution, its last quarter's."""
    # Layers with one position come after pooling, and say nothing about the stage.
    final = next((count for count in reversed(positions) if count > 1), 1)
    first = max((i + 1 for i, count in enumerate(positions) if count > final), default=0)
    return first if 2 * first >= len(positions) else 3 * len(positions) // 4


def _first_application(graph: Graph, scale: str) -> int:
    """The first node where a scale, perhaps reshaped on the way, meets the picture."""
    from_scale, from_frames = {scale}, {graph.input.name}
    for index, node in enumerate(graph.nodes):
        if from_scale.intersection(node.inputs):
            if from_frames.intersection(node.inputs):
                return index
            from_scale.update(node.outputs)
        elif from_frames.intersection(node.inputs):
            from_frames.update(node.outputs)
    raise ModelError(f"{scale} is never applied to the picture")
