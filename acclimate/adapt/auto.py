"""`auto`: sleeps until the picture shifts, then adapts as far as the scenes and the budget allow.

docs/auto.md gives the reasons for each rule.
"""

from dataclasses import dataclass, field
from itertools import chain, cycle, islice

import numpy as np

from acclimate.adapt.appearance import CONDITIONS_SPREAD
from acclimate.adapt.budget import Account
from acclimate.adapt.drift import Drift
from acclimate.adapt.gates import ServedBatch
from acclimate.adapt.guard import Guard, Ruling, lumping
from acclimate.adapt.messages import Blend, Lesson
from acclimate.adapt.methods import REMEMBERED_SCENES
from acclimate.adapt.rounds import Parts, Rounds
from acclimate.adapt.scenes import Scene, frames_of
from acclimate.graph.structure import Array

_CHANGED = "the picture has changed"
# With no other cause, one frame in this many goes through the source model again.
_FRAMES_FOR_A_PROBE = 64
# An episode's first checks may spend the budget down to the reserve. The rest is for the next one.
_EAGER_CHECKS, _RESERVE = 4, 0.25
# Once adapted, a stream at the edge of the shift test doesn't go in and out.
_SHIFT_ENDS_BELOW = 0.9
_MOST_STEPS = 3
# While a state that suits only a few scenes is serving, another must be noticed soon.
_WATCHFUL_ROUND = 2
_MOST_LUMPING_FOR_STEPS = 0.05
_MOST_TRUST = 0.3


def trust(layer_count: int, scene_count: float, lumped: float) -> Array:
    """The stream's weight in each BatchNorm layer's statistics.

    The deeper a layer, the more its statistics describe what is in the picture, and the more
    scenes and classes it takes to average that out.
    """
    depth = np.linspace(0, 1, layer_count)
    content = 0.5 * 16**depth * (1 / scene_count + depth * lumped)
    return np.asarray(_MOST_TRUST / (1 + content))


def _confidence_drift() -> Drift:
    return Drift(least_spread=0.25, threshold=3.5)


@dataclass
class _Episode:
    """A stretch of the stream in which conditions stay the same."""

    conditions: Drift = field(default_factory=lambda: Drift(CONDITIONS_SPREAD, threshold=4.5))
    confidence: Drift = field(default_factory=_confidence_drift)  # since the last check
    resuming: bool = False  # from a saved state that may well suit it, until the first check
    checks: int = 0
    is_shifted: bool = False
    checked_scenes: list[Scene] | None = None  # by the last check, unless they were varied
    last_answer: int | None = None
    absorbed: int = 0  # frames in the served statistics
    check_at: int = 0  # in frames looked at
    learn_at: int = 0  # in scenes discovered


class AutoRounds(Rounds):
    def __init__(self, parts: Parts, budget: Account) -> None:
        super().__init__(parts, REMEMBERED_SCENES)
        self._budget = budget
        self._episode = _Episode(resuming=self.publisher.version > 0)

    @property
    def length(self) -> int:
        return _WATCHFUL_ROUND if self._serves_few_scenes else super().length

    @property
    def _serves_few_scenes(self) -> bool:
        return bool(self.publisher.version and self._episode.checked_scenes)

    def look(self, batch: ServedBatch, version: int) -> Array:
        return self._memory.add(batch, version)

    def conclude(self) -> None:
        episode, memory = self._episode, self._memory
        if not (seen := memory.within(self.length)):
            return
        if episode.conditions.has_moved([scene.conditions for scene in seen]):
            # This round's frames are from both sides of the change, so the next round's decide.
            memory.clear()
            if self._serves_few_scenes:
                self._decline(_CHANGED)
            self._episode, self._awaits_confirmation = _Episode(), False
            self._learner.reset()
            return
        unproven = not episode.checks or self._view_is_new(seen[-1])
        if episode.confidence.has_moved([np.array(s.confidence) for s in seen]) or unproven:
            episode.check_at = 0
        level = self._budget.level
        learns = (
            episode.is_shifted
            and memory.discovered >= episode.learn_at
            and level >= (_RESERVE if episode.checks < _EAGER_CHECKS else 1)
        )
        if learns or (memory.looked_at >= episode.check_at and level > 0):
            self._learner.wait_until_ready()
            with self._budget.spending():
                self._check(learns=learns)
        elif unproven and self.publisher.version and not episode.resuming:
            self._decline(f"{_CHANGED}, and the budget is spent")

    def _view_is_new(self, scene: Scene) -> bool:
        """What suits a few scenes is unproven on another, or on something else in the same one."""
        episode = self._episode
        last_answer, episode.last_answer = episode.last_answer, scene.class_index
        if not (episode.is_shifted and episode.checked_scenes):
            return False
        answer_changed = self._serves_few_scenes and scene.class_index != last_answer
        return answer_changed or scene not in episode.checked_scenes

    def _check(self, *, learns: bool) -> None:
        episode, memory, probes = self._episode, self._memory, self._probes()
        # What serves at an episode's start was learned in other conditions.
        outdated = not (episode.checks or episode.resuming) and self.publisher.version > 0
        guard = self._guard(probes, served_counts=not outdated)
        episode.is_shifted = guard.shift > (
            _SHIFT_ENDS_BELOW if episode.is_shifted or episode.resuming else 1
        )
        if not episode.is_shifted:
            memory.scenes = list(probes)
            self._decline(f"there is no shift (level {guard.shift:.2f})")
        elif outdated:
            self._adapt(guard, probes, Ruling("roll back", _CHANGED), steps=learns)
        else:
            fault = guard.judge_served() if self._recipe.guarded else None
            if episode.resuming and not fault:
                episode.absorbed = REMEMBERED_SCENES
                self.publisher.carry_out(Ruling("hold", "the saved state still suits the picture"))
            else:
                self._adapt(guard, probes, fault, steps=learns)
        episode.checks += 1
        episode.resuming = False
        episode.checked_scenes = None if guard.is_varied else probes
        episode.confidence = _confidence_drift()
        pause = 0 if self._awaits_confirmation else _FRAMES_FOR_A_PROBE * len(probes)
        episode.check_at = memory.looked_at + pause
        most = _MOST_STEPS * self._recipe.buffer_size
        episode.learn_at = memory.discovered + min(len(memory.scenes), most)

    def _adapt(
        self, guard: Guard, probes: list[Scene], fault: Ruling | None, *, steps: bool
    ) -> None:
        """`fault` is why the served state must go."""
        episode, scenes = self._episode, self._memory.scenes
        if fault:
            self._learner.reset()
        lumped = lumping(np.array([scene.class_index for scene in scenes]), self._class_count)
        # A few classes may be all there is, or the shift's doing. No step is safe for both.
        steps = steps and guard.is_varied and lumped < _MOST_LUMPING_FOR_STEPS
        batches = self._batches(probes) if steps else []
        if not batches and not self._batch_norms:
            reason = "a step needs more scenes, of more classes"
            self.publisher.carry_out(fault or Ruling("hold", reason))
            return
        variety = len(scenes) if guard.is_varied else self._memory.variety
        lessons, absorbed = [], episode.absorbed if self.publisher.version and not fault else 0
        for batch in (*batches, probes):
            absorbed = min(absorbed + len(batch), len(scenes))
            blend = Blend(
                len(batch) / absorbed, trust(self._batch_norms, min(absorbed, variety), lumped)
            )
            lessons.append(Lesson(frames_of(batch), blend))
        *lessons, trial = lessons
        if self._submit(self._learner.update(lessons, trial), guard, fault) == "publish":
            episode.absorbed = absorbed

    def _batches(self, probes: list[Scene]) -> list[list[Scene]]:
        """Of the scenes that no step has used. The probes are kept back, to judge the result."""
        size = self._recipe.buffer_size
        unused = [s for s in self._memory.scenes if not s.learned_from and s not in probes]
        count = min(round(len(unused) / size), _MOST_STEPS)
        # A batch that is a few short repeats a few, as each batch size is a CUDA graph of its own.
        newest_first = cycle(reversed(unused))
        batches = [list(islice(newest_first, size)) for _ in range(count)]
        for scene in chain(*batches):
            scene.learned_from = True
        return batches
