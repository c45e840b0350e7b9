"""Reads BatchNorm's inputs during a pass: to compare or blend them with the source's."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from acclimate.bundle.manifest import NormLayer
from acclimate.graph.program import Observer
from acclimate.graph.structure import Array, Graph

# Deeper layers answer to what is in the picture more than to its conditions.
_DEEPEST_COMPARED = 0.6
# One layer of vectors has no variance at all in a single frame.
_LARGEST_DISTANCE = 2.0


class BatchStatistics:
    def __init__(
        self, graph: Graph, norms: Sequence[NormLayer], source: Mapping[str, Tensor]
    ) -> None:
        self._source = source
        by_mean = {layer.statistics[0]: layer for layer in norms if layer.statistics}
        nodes = [node for node in graph.nodes if node.op == "BatchNormalization"]
        # In the order in which they run, which need not be that of their definition.
        self._layers = list(dict.fromkeys(by_mean[node.inputs[3]] for node in nodes))
        self._readers: dict[str, list[int]] = defaultdict(list)
        for node in nodes:
            self._readers[node.inputs[0]].append(self._layers.index(by_mean[node.inputs[3]]))

    def blending(
        self, running: Mapping[str, Tensor], blend: Tensor, rows: Array | None = None
    ) -> Observer:
        """Moves each layer's `running` statistics, in place, just before the layer uses them.

        So a layer corrects only what the layers before it have left. `blend` is a `Blend`'s
        momentum, then its stream weights. With `rows`, only those frames are measured.
        """

        def move(index: int, moments: Sequence[Tensor]) -> None:
            for name, moment in zip(self._layers[index].statistics, moments, strict=True):
                running[name].data.lerp_(
                    self._source[name].lerp(moment, blend[1 + index]), blend[0]
                )

        observe = self._observer(move, len(self._layers))
        if rows is None:
            return observe

        def observe_rows(name: str, value: Tensor) -> None:
            if name in self._readers:
                # A network may have folded patches or windows into the batch axis.
                by_frame = value.unflatten(0, (len(rows), -1))
                observe(name, by_frame[rows.tolist()].flatten(0, 1))

        return observe_rows

    def comparing(self, distances: list[Tensor]) -> Observer:
        """Appends how far each early layer's typical channel lies from the source's statistics."""

        def compare(index: int, moments: Sequence[Tensor]) -> None:
            layer = self._layers[index]
            mean, variance = (self._source[name] for name in layer.statistics)
            variance = variance + layer.epsilon
            moved = (moments[0] - mean).square() / variance
            stretched = (((moments[1] + layer.epsilon) / variance).log() / 2).square()
            distances.append((moved + stretched).median().sqrt().clamp(max=_LARGEST_DISTANCE))

        return self._observer(compare, _DEEPEST_COMPARED * len(self._layers))

    def _observer(self, use: Callable[[int, Sequence[Tensor]], None], depth: float) -> Observer:
        def observe(name: str, value: Tensor) -> None:
            for index in self._readers.get(name, ()):
                if index < depth:
                    # Spare statistics make it sum a 16-bit input in full precision.
                    mean, variance = (
                        self._source[n].clone() for n in self._layers[index].statistics
                    )
                    use(index, torch.batch_norm_update_stats(value.detach(), mean, variance, 0.0))

        return observe
