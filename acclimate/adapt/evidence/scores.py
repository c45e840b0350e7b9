"""What a state answers on some frames, and what that says of it without labels."""

import math
from typing import NamedTuple

import numpy as np

from acclimate.graph.structure import Array


class Scores(NamedTuple):
    class_index: Array
    confidence: Array

    def take(self, indices: Array) -> "Scores":
        return Scores(self.class_index[indices], self.confidence[indices])


class SourceScores(NamedTuple):
    scores: Scores
    statistics_distance: float | None  # from those it was trained with; None without BatchNorm


def class_concentration(class_index: Array, class_count: int) -> float:
    """How much more often than by chance two scenes get one class: from 0, to 1 for always."""
    if (count := len(class_index)) < 2:
        return 0.0
    sizes = np.unique(class_index, return_counts=True)[1]
    same = (sizes * (sizes - 1)).sum() / (count * (count - 1))
    return max(0.0, float(same * class_count - 1) / (class_count - 1))


def nuclear_norm(scores: Scores, class_count: int) -> float:
    """Of the matrix of top probabilities, scaled to 1 for confident answers that all differ."""
    count, by_class = len(scores.confidence), np.bincount(scores.class_index, scores.confidence**2)
    return float(np.sqrt(by_class).sum() / math.sqrt(count * min(count, class_count)))
