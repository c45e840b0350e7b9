"""Gathers a camera's frames through a round, and sums them up for the policy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from acclimate.adapt.evidence.appearance import CONDITIONS_SPREAD
from acclimate.adapt.evidence.batch import ServedBatch
from acclimate.adapt.evidence.buffer import BUFFERS
from acclimate.adapt.evidence.drift import DriftDetector
from acclimate.adapt.evidence.gates import passes_gate
from acclimate.adapt.evidence.scenes import PROBE_SCENES, REMEMBERED_SCENES, SceneMemory
from acclimate.adapt.evidence.summary import Evidence
from acclimate.adapt.methods import Recipe
from acclimate.bundle.manifest import Manifest
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine


class Collector:
    """What every method keeps: the distinct scenes."""

    memory: SceneMemory

    def add(self, batch: ServedBatch, version: int) -> Array:
        """Which rows were admitted for learning."""
        return self.memory.add(batch, version)

    def training_frames(self, numbers: Sequence[int]) -> list[Array]:
        """The pixels for one of a `Check`'s batches."""
        return self.memory.frames(numbers)

    def end_round(self, length: int) -> Evidence:
        memory = self.memory
        return Evidence(
            scenes=memory.scenes,
            variety=memory.variety,
            looked_at=memory.looked_at,
            discovered=memory.discovered,
            round_length=length,
        )

    def after_check(self, probes: Sequence[int], *, is_shifted: bool) -> None:
        """The sidecar has answered."""


class SceneCollector(Collector):
    """For `auto`: the distinct scenes since the picture last changed, and whether they drift."""

    def __init__(self, recipe: Recipe) -> None:
        self.memory = SceneMemory(REMEMBERED_SCENES, recipe.min_familiarity)
        self._conditions = DriftDetector(CONDITIONS_SPREAD, threshold=4.5)
        self._confidence = DriftDetector(least_spread=0.25, threshold=3.5)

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

    def training_frames(self, numbers: Sequence[int]) -> list[Array]:
        # Views are safe, as no frame is added until the update is done.
        return [self._storage[slot] for slot in numbers]

    def end_round(self, length: int) -> Evidence:
        buffered = len(self._buffer) if len(self._buffer) >= self._least_frames else 0
        if buffered:
            self._buffer.after_update()
        return replace(super().end_round(length), buffered=buffered)
