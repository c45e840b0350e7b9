"""What the serving process asks of the learner, and what comes back. None of it needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from acclimate.adapt.methods import Recipe
from acclimate.bundle.manifest import NormLayer
from acclimate.graph.structure import Array, Graph


@dataclass(frozen=True, kw_only=True)
class SidecarSettings:
    device: str
    threads: int
    mixed_precision: bool
    memory_gb: float | None = None  # None for a share of the device's memory


@dataclass(frozen=True)
class Setup:
    graph: Graph
    norms: Sequence[NormLayer]
    recipe: Recipe
    settings: SidecarSettings


class Scores(NamedTuple):
    """What one state says of some frames."""

    class_index: Array
    confidence: Array

    def take(self, indices: Array) -> "Scores":
        return Scores(self.class_index[indices], self.confidence[indices])


@dataclass(frozen=True)
class Blend:
    """How a batch moves the statistics of a recipe that blends them."""

    momentum: float  # this batch's weight against the earlier ones'
    trust: Array  # for each BatchNorm layer, the stream's weight against the source's


@dataclass(frozen=True)
class Lesson:
    frames: Array
    blend: Blend | None = None


@dataclass(frozen=True)
class Progress:
    """All that a learner knows of one stream."""

    tensors: Mapping[str, Array]  # at least those that adaptation can change
    moments: Sequence[Array] = ()  # the optimizer's
    steps: int = 0
    averages: tuple[float, Array] | None = None


@dataclass(frozen=True)
class Update:
    progress: Progress | None  # None for the source model
    lessons: Sequence[Lesson]
    trial: Lesson | None


@dataclass(frozen=True)
class Candidate:
    progress: Progress
    scores: Scores | None  # on the trial's frames

    @property
    def tensors(self) -> Mapping[str, Array]:
        return self.progress.tensors


@dataclass(frozen=True)
class Survey:
    """What the source model makes of some frames."""

    scores: Scores
    statistics_distance: float | None  # from those it was trained with; None without BatchNorm


# Frames to survey, an update, or only whether it is ready.
Request = Array | Update | None
