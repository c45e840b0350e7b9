"""The interface of every engine."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from acclimate.graph.structure import Array

Device = Literal["cpu", "cuda"]
_Engine = TypeVar("_Engine", bound="Engine")


@dataclass(frozen=True)
class EngineSettings:
    device: Device = "cpu"
    batch_size: int = 8  # the usual size; any size works
    refreshable: tuple[str, ...] = ()  # the weights that `refresh` will be given


class Engine(ABC):
    """One compiled graph, made from `(graph, settings)`. Any thread may call it, one at a time."""

    is_thread_safe = False  # whether several may call `run` at once

    @abstractmethod
    def run(self, frames: Array, outputs: Sequence[str], *rows: Array) -> list[Array]:
        """The named outputs for uint8 RGB frames, shaped (batch, height, width, 3).

        `rows` is the graph's second input, if it has one.
        """

    @abstractmethod
    def refresh(self, weights: Mapping[str, Array]) -> None:
        """Replace all the refreshable weights. It may be slow, so it is done on standby."""

    @abstractmethod
    def close(self) -> None: ...

    def disown(self) -> None:  # noqa: B027 (most engines cache nothing)
        """It gave wrong results: drop whatever was cached from building it."""

    def __enter__(self: _Engine) -> _Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
