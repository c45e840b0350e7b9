"""What the serving process asks of the learner, and what comes back. None of it needs torch."""

from dataclasses import dataclass
from typing import NamedTuple

from acclimate.graph.structure import Array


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
    frames: Array  # between the processes, their slots in shared memory
    blend: Blend | None = None


@dataclass(frozen=True)
class Candidate:
    tensors: dict[str, Array]  # those that adaptation can change
    scores: Scores | None  # on the trial's frames


@dataclass(frozen=True)
class Survey:
    """What the source model makes of some frames."""

    scores: Scores
    statistics_distance: float | None  # from those it was trained with; None without BatchNorm
