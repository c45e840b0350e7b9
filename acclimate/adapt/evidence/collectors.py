"""Gathers a camera's frames through a round, and sums them up for the policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from acclimate.adapt.evidence.appearance import CONDITIONS_SPREAD
from acclimate.adapt.evidence.batch import ServedBatch
from acclimate.adapt.evidence.buffer import BUFFERS
from acclimate.adapt.evidence.drift import DriftDetector
from acclimate.adapt.evidence.gates import passes_gate
from acclimate.adapt.evidence.scenes import (
    PROBE_SCENES,
    RECENT_FRAMES,
    REMEMBERED_SCENES,
    VARIED_SCENES,
    Scene,
    SceneMemory,
)
from acclimate.adapt.methods import Recipe
from acclimate.bundle.manifest import Manifest
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """All that the policy knows of a camera at the end of a round. It holds no pixels."""

    scenes: tuple[Scene, ...]  # the last was seen last
    variety: float
    looked_at: int  # frames, so far
    discovered: int  # scenes, so far
    round_length: int
    conditions_changed: bool = False
    confidence_changed: bool = False  # since the last check
    buffered: int = 0  # frames ready for a published method's update

    version: int = 0  # of the state that serves
    blended_frames: int = 0  # in its statistics
    budget_level: float = 1.0
    sidecar_is_busy: bool = False  # starting, or working for another camera

    @property
    def this_round(self) -> tuple[Scene, ...]:
        return self._within(self.round_length)

    @property
    def probes(self) -> tuple[Scene, ...]:
        """The newest scenes, on which states are compared. Of a few, only those still in view."""
        recent = self._within(RECENT_FRAMES)[-PROBE_SCENES:]
        if self.variety >= VARIED_SCENES:
            return recent
        return self._within(VARIED_SCENES - 1) or recent[-1:]

    def _within(self, frames: int) -> tuple[Scene, ...]:
        return tuple(scene for scene in self.scenes if scene.seen_at > self.looked_at - frames)


class Collector(ABC):
    memory: SceneMemory

    @abstractmethod
    def add(self, batch: ServedBatch, version: int) -> Array:
        """Which rows were admitted for learning."""

    @abstractmethod
    def training_frames(self, numbers: Sequence[int]) -> Array:
        """The pixels for one of a `Check`'s batches."""

    def end_round(self, length: int) -> Evidence:
        memory = self.memory
        return Evidence(
            scenes=memory.scenes,
            variety=memory.variety,
            looked_at=memory.looked_at,
            discovered=memory.discovered,
            round_length=length,
        )

    def after_check(self, probes: Sequence[int], *, is_shifted: bool) -> None:  # noqa: B027
        """The sidecar has answered."""


class SceneCollector(Collector):
    """For `auto`: the distinct scenes since the picture last changed, and whether they drift."""

    def __init__(self, recipe: Recipe) -> None:
        self.memory = SceneMemory(REMEMBERED_SCENES, recipe.min_familiarity)
        self._conditions = DriftDetector(CONDITIONS_SPREAD, threshold=4.5)
        self._confidence = DriftDetector(least_spread=0.25, threshold=3.5)

    def add(self, batch: ServedBatch, version: int) -> Array:
        return self.memory.add(batch, version)

    def training_frames(self, numbers: Sequence[int]) -> Array:
        return self.memory.frames(numbers)

    def end_round(self, length: int) -> Evidence:
        evidence = super().end_round(length)
        if not (seen := evidence.this_round):
            return evidence
        regions = [scene.region for scene in seen]
        if self._conditions.has_moved([scene.conditions for scene in seen], regions):
            self.memory.clear()
            self._conditions.reset()
            self._confidence.reset()
            return replace(evidence, conditions_changed=True)
        moved = self._confidence.has_moved([np.array(s.confidence) for s in seen], regions)
        return replace(evidence, confidence_changed=moved)

    def after_check(self, probes: Sequence[int], *, is_shifted: bool) -> None:
        self._confidence.reset()
        if not is_shifted:  # a later shift must not be learned from unshifted scenes
            self.memory.keep_only(probes)


class BufferCollector(Collector):
    """For the published methods: a gate fills a buffer, and the guard keeps its probe scenes."""

    def __init__(self, recipe: Recipe, model: Manifest, odp: Engine | None, seed: int) -> None:
        self.memory = SceneMemory(PROBE_SCENES)
        self._recipe, self._odp = recipe, odp
        self._storage = np.empty((recipe.buffer_size, *model.preprocessing.size_hw, 3), np.uint8)
        self._buffer = BUFFERS[recipe.buffer](self._storage, seed)
        self._least_frames = 2 if model.has_norm("batch") else 1  # for batch statistics

    def add(self, batch: ServedBatch, version: int) -> Array:
        if self._recipe.guarded:
            self.memory.add(batch, version)
        admitted = np.arange(len(batch)) < self._buffer.ungated_room
        admitted |= passes_gate(batch, ~admitted, self._recipe, self._odp)
        for index in np.flatnonzero(admitted):
            self._buffer.add(batch.frames[index], int(batch.class_index[index]))
        return admitted

    def training_frames(self, numbers: Sequence[int]) -> Array:
        # A view is safe, as no frame is added until the update is done.
        return self._storage[: len(numbers)]

    def end_round(self, length: int) -> Evidence:
        buffered = len(self._buffer) if len(self._buffer) >= self._least_frames else 0
        if buffered:
            self._buffer.after_update()
        return replace(super().end_round(length), buffered=buffered)
