"""Judges a norm state without labels, by comparing its answers with the source model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from acclimate.adapt.evidence.scenes import PROBE_SCENES, VARIED_SCENES, Scene
from acclimate.adapt.evidence.scores import Scores, SourceScores, class_concentration, nuclear_norm
from acclimate.adapt.evidence.shift import shift_level
from acclimate.graph.structure import Array

Verdict = Literal["publish", "hold", "roll back", "reset"]

_LEAST_GAIN, _LEAST_CONFIDENCE = 0.05, 0.35  # for each of a few scenes
_SAMPLING_LOSS = 0.1  # in nuclear norm, on a full set of probes
_COLLAPSE = 0.3  # more class concentration than the source model's


class Action(NamedTuple):
    verdict: Verdict
    reason: str

    @property
    def restores_source(self) -> bool:
        return self.verdict in ("roll back", "reset")


@dataclass(frozen=True)
class Guard:
    """The source model's and the served state's answers on the probe scenes."""

    class_count: int
    shift: float
    source: Scores
    served: Scores
    is_current: Array  # which of `served` came from the adapted state that is serving now

    @classmethod
    def on(
        cls, probes: Sequence[Scene], source: SourceScores, version: int, class_count: int
    ) -> "Guard":
        """`version` is the served state's, or 0 to leave that state out of the comparison."""
        shift = shift_level(source, [scene.conditions for scene in probes], class_count)
        classes, confidence = zip(*((s.class_index, s.confidence) for s in probes), strict=True)
        served = Scores(np.array(classes), np.array(confidence))
        is_current = np.array([scene.version == version != 0 for scene in probes])
        return cls(class_count, shift, source.scores, served, is_current)

    @property
    def is_varied(self) -> bool:
        return len(self.is_current) >= VARIED_SCENES

    def judge_served(self) -> Action | None:
        """None if it may stay. These frames came after it, so it can't have learned them."""
        if not self._knows_served:
            return None
        served, source = self.served.take(self.is_current), self.source.take(self.is_current)
        if collapse := self._collapse("the served state", served, source):
            return collapse
        falls_short, comparison = self._compare(served, source, gain=0)
        reason = f"the served state scores {comparison} for the source model"
        return Action("roll back", reason) if falls_short else None

    def judge_candidate(self, candidate: Scores) -> Action:
        if collapse := self._collapse("the candidate", candidate, self.source):
            return collapse
        falls_short, comparison = self._compare(candidate, self.source)
        reason = f"the candidate scores {comparison} for the source model"
        if falls_short:
            return Action("hold", reason)
        if not self.is_varied and (least := candidate.confidence.min()) < _LEAST_CONFIDENCE:
            return Action("hold", f"the candidate's confidence is only {least:.2f} on a lone scene")
        if self._knows_served:
            ours, served = candidate.take(self.is_current), self.served.take(self.is_current)
            falls_short, comparison = self._compare(ours, served)
            if falls_short:
                return Action("hold", f"the candidate scores {comparison} for the served state")
        return Action("publish", reason)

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
            score, rivals = (nuclear_norm(scores, self.class_count) for scores in (ours, rival))
            gain = -_SAMPLING_LOSS * (count - VARIED_SCENES) / (PROBE_SCENES - VARIED_SCENES)
            where = f"{count} scenes"
        else:
            worst = np.argmin(ours.confidence - rival.confidence)
            score, rivals = float(ours.confidence[worst]), float(rival.confidence[worst])
            where = "one scene" if count == 1 else f"the worst of {count} scenes"
        return score - rivals < gain, f"{score:.2f} on {where}, against {rivals:.2f}"

    def _collapse(self, subject: str, ours: Scores, source: Scores) -> Action | None:
        count = len(ours.class_index)
        now, usual = (class_concentration(s.class_index, self.class_count) for s in (ours, source))
        if count < VARIED_SCENES or now - usual < _COLLAPSE:
            return None
        largest = np.bincount(ours.class_index).max()
        return Action(
            "reset", f"{subject} has collapsed: one class for {largest} of {count} scenes"
        )
