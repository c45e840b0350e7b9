"""Judges a norm state without labels, by comparing its answers with the source model's."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from acclimate.adapt.messages import Scores
from acclimate.adapt.methods import PROBE_SCENES
from acclimate.graph.structure import Array

Verdict = Literal["publish", "hold", "roll back", "reset"]

VARIED_SCENES = 8
_LEAST_GAIN, _LEAST_CONFIDENCE = 0.05, 0.35  # for each of a few scenes
_SAMPLING_LOSS = 0.1  # in decisiveness, on a full set of probes
_COLLAPSE = 0.3  # more lumping than the source model's


class Ruling(NamedTuple):
    verdict: Verdict
    reason: str


def lumping(class_index: Array, class_count: int) -> float:
    """How much more often than by chance two scenes get one class: from 0, to 1 for always."""
    if (count := len(class_index)) < 2:
        return 0.0
    sizes = np.unique(class_index, return_counts=True)[1]
    same = (sizes * (sizes - 1)).sum() / (count * (count - 1))
    return max(0.0, float(same * class_count - 1) / (class_count - 1))


def decisiveness(scores: Scores, class_count: int) -> float:
    """Up to 1, for sure answers that tell the scenes apart.

    It is the nuclear norm of the matrix of top probabilities, over the most that it can be.
    """
    count, by_class = len(scores.confidence), np.bincount(scores.class_index, scores.confidence**2)
    return float(np.sqrt(by_class).sum() / math.sqrt(count * min(count, class_count)))


@dataclass(frozen=True)
class Guard:
    """The evidence of one round: answers for the newest distinct scenes."""

    class_count: int
    shift: float
    source: Scores
    served: Scores
    is_current: Array  # which of `served` came from the adapted state that is serving now

    @property
    def is_varied(self) -> bool:
        return len(self.is_current) >= VARIED_SCENES

    def judge_served(self) -> Ruling | None:
        """None if it may stay. These frames came after it, so it can't have learned them."""
        if not self._knows_served:
            return None
        served, source = self.served.take(self.is_current), self.source.take(self.is_current)
        if collapse := self._collapse("the served state", served, source):
            return collapse
        falls_short, comparison = self._compare(served, source, gain=0)
        reason = f"the served state scores {comparison} for the source model"
        return Ruling("roll back", reason) if falls_short else None

    def judge_candidate(self, candidate: Scores) -> Ruling:
        if collapse := self._collapse("the candidate", candidate, self.source):
            return collapse
        falls_short, comparison = self._compare(candidate, self.source)
        reason = f"the candidate scores {comparison} for the source model"
        if falls_short:
            return Ruling("hold", reason)
        if not self.is_varied and (least := candidate.confidence.min()) < _LEAST_CONFIDENCE:
            return Ruling("hold", f"the candidate's confidence is only {least:.2f} on a lone scene")
        if self._knows_served:
            ours, served = candidate.take(self.is_current), self.served.take(self.is_current)
            falls_short, comparison = self._compare(ours, served)
            if falls_short:
                return Ruling("hold", f"the candidate scores {comparison} for the served state")
        return Ruling("publish", reason)

    @property
    def _knows_served(self) -> bool:
        return bool(self.is_current.sum() >= (VARIED_SCENES if self.is_varied else 1))

    def _compare(self, ours: Scores, rival: Scores, gain: float = _LEAST_GAIN) -> tuple[bool, str]:
        """Each of a few scenes must show the `gain`. Many may lose what sampling can explain."""
        count = len(ours.confidence)
        if self.is_varied and self.class_count < PROBE_SCENES:
            # One class of a few may well fill the stream, so spreading the answers earns nothing.
            score, rivals = float(ours.confidence.mean()), float(rival.confidence.mean())
            gain, where = 0, f"{count} scenes"
        elif self.is_varied:
            score, rivals = (decisiveness(scores, self.class_count) for scores in (ours, rival))
            gain = -_SAMPLING_LOSS * (count - VARIED_SCENES) / (PROBE_SCENES - VARIED_SCENES)
            where = f"{count} scenes"
        else:
            worst = np.argmin(ours.confidence - rival.confidence)
            score, rivals = float(ours.confidence[worst]), float(rival.confidence[worst])
            where = "one scene" if count == 1 else f"the worst of {count} scenes"
        return score - rivals < gain, f"{score:.2f} on {where}, against {rivals:.2f}"

    def _collapse(self, subject: str, ours: Scores, source: Scores) -> Ruling | None:
        count = len(ours.class_index)
        lumped, usual = (lumping(scores.class_index, self.class_count) for scores in (ours, source))
        if count < VARIED_SCENES or lumped - usual < _COLLAPSE:
            return None
        largest = np.bincount(ours.class_index).max()
        return Ruling(
            "reset", f"{subject} has collapsed: one class for {largest} of {count} scenes"
        )
