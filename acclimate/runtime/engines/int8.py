"""Lets an engine that runs an INT8 graph be refreshed with float weights, as any other is."""

from collections.abc import Mapping, Sequence

from acclimate.graph.quantization import Int8Graph
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine


class RequantizingEngine(Engine):
    def __init__(self, engine: Engine, graph: Int8Graph) -> None:
        self._engine, self._graph = engine, graph

    def run(self, frames: Array, outputs: Sequence[str], *rows: Array) -> list[Array]:
        return self._engine.run(frames, outputs, *rows)

    def refresh(self, weights: Mapping[str, Array]) -> None:
        self._engine.refresh(self._graph.engine_weights(weights))

    def close(self) -> None:
        self._engine.close()

    def disown(self) -> None:
        self._engine.disown()
