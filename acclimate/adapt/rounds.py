"""What happens in a round: the part that all methods share, and the published methods' own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from acclimate.adapt.buffer import BUFFERS
from acclimate.adapt.gates import ServedBatch, passes_gate
from acclimate.adapt.guard import VARIED_SCENES, Guard, Ruling, Verdict
from acclimate.adapt.messages import Candidate, Lesson, Scores
from acclimate.adapt.methods import PROBE_SCENES, Recipe
from acclimate.adapt.publisher import NOT_FINITE, Publisher
from acclimate.adapt.remote import RemoteLearner
from acclimate.adapt.scenes import RECENT_FRAMES, Scene, SceneMemory, frames_of
from acclimate.adapt.shift import shift_level
from acclimate.bundle.manifest import Manifest
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine

# Of a few scenes, only those in view matter.
_FRAMES_IN_VIEW = VARIED_SCENES - 1


@dataclass(frozen=True)
class Parts:
    """What a stream's rounds work with."""

    manifest: Manifest
    recipe: Recipe
    learner: RemoteLearner
    publisher: Publisher


class Rounds(ABC):
    """One stream's. Everything here runs on the adapter's thread."""

    def __init__(self, parts: Parts, remembered_scenes: int) -> None:
        self._recipe, self._learner = parts.recipe, parts.learner
        self.publisher = parts.publisher
        self._class_count = len(parts.manifest.class_names)
        self._batch_norms = sum(layer.kind == "batch" for layer in parts.manifest.norms)
        self._memory = SceneMemory(remembered_scenes)
        self._awaits_confirmation = False

    @property
    def length(self) -> int:
        """The frames that the next round looks at."""
        return self._recipe.update_every

    @abstractmethod
    def look(self, batch: ServedBatch, version: int) -> Array:
        """Which of the frames were admitted."""

    @abstractmethod
    def conclude(self) -> None:
        """The round has looked at all its frames."""

    def _probes(self) -> list[Scene]:
        recent = self._memory.within(RECENT_FRAMES)[-PROBE_SCENES:]
        if self._memory.variety >= VARIED_SCENES:
            return recent
        return self._memory.within(_FRAMES_IN_VIEW) or recent[-1:]

    def _guard(self, probes: list[Scene], *, served_counts: bool = True) -> Guard:
        survey = self._learner.survey(frames_of(probes))
        version, conditions = self.publisher.version, [scene.conditions for scene in probes]
        self.publisher.shift = shift = shift_level(survey, conditions, self._class_count)
        return Guard(
            self._class_count,
            shift,
            survey.scores,
            Scores(
                np.array([s.class_index for s in probes]), np.array([s.confidence for s in probes])
            ),
            np.array([served_counts and scene.version == version != 0 for scene in probes]),
        )

    def _decline(self, reason: str) -> None:
        """Nothing adapted should serve."""
        self._awaits_confirmation = False
        verdict: Verdict = "roll back" if self.publisher.version else "hold"
        self.publisher.carry_out(Ruling(verdict, reason))

    def _submit(
        self, candidate: Candidate | None, guard: Guard | None, otherwise: Ruling | None = None
    ) -> Verdict:
        """`otherwise` is for the served state, if the candidate doesn't take its place."""
        confirms, self._awaits_confirmation = self._awaits_confirmation, False
        if candidate is None:
            return self.publisher.carry_out(otherwise or NOT_FINITE)
        ruling = Ruling("publish", "the guard is lifted")
        if guard and self._recipe.guarded and candidate.scores:
            ruling = guard.judge_candidate(candidate.scores)
            # Confidence swings from one frame of a scene to the next, so one gain proves little.
            if ruling.verdict == "publish" and not (guard.is_varied or confirms):
                self._awaits_confirmation = True
                ruling = Ruling("hold", f"{ruling.reason}, which a second frame must confirm")
        if otherwise and ruling.verdict == "hold":
            ruling = otherwise
        elif otherwise:
            ruling = ruling._replace(reason=f"{otherwise.reason}, and {ruling.reason}")
        return self.publisher.carry_out(ruling, candidate.tensors)


class FixedRounds(Rounds):
    """As in the papers: a gate fills a buffer, and every round ends in an update."""

    def __init__(self, parts: Parts, odp_engine: Engine | None, seed: int) -> None:
        super().__init__(parts, PROBE_SCENES)
        self._odp_engine = odp_engine
        size_hw = parts.manifest.preprocessing.size_hw
        storage = np.empty((parts.recipe.buffer_size, *size_hw, 3), np.uint8)
        self._buffer = BUFFERS[parts.recipe.buffer](storage, seed)

    def look(self, batch: ServedBatch, version: int) -> Array:
        if self._recipe.guarded:
            self._memory.add(batch, version)
        admitted = np.arange(len(batch)) < self._buffer.ungated_room
        admitted |= passes_gate(batch, ~admitted, self._recipe, self._odp_engine)
        for index in np.flatnonzero(admitted):
            self._buffer.add(batch.frames[index], int(batch.class_index[index]))
        return admitted

    def conclude(self) -> None:
        # Batch statistics need two frames.
        has_enough = len(self._buffer) >= (2 if self._batch_norms else 1)
        lessons = [Lesson(self._buffer.frames)] if has_enough else []
        if self._recipe.guarded:
            self._guarded_update(lessons)
        elif lessons:
            self._submit(self._learner.update(lessons), None)
        if lessons:
            self._buffer.after_update()

    def _guarded_update(self, lessons: list[Lesson]) -> None:
        if not self._memory.within(self._recipe.update_every):
            self.publisher.carry_out(Ruling("hold", "the frames show nothing"))
            return
        probes = self._probes()
        if not probes or not (lessons or self.publisher.version):
            return
        guard = self._guard(probes)
        if guard.shift < 1 and not guard.is_varied:
            self._decline(f"there are few scenes, and no shift (level {guard.shift:.2f})")
        elif ruling := guard.judge_served():
            self.publisher.carry_out(ruling)
        elif lessons:
            self._submit(self._learner.update(lessons, Lesson(frames_of(probes))), guard)
