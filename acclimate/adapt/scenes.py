"""The distinct scenes that a stream has shown, each held as its newest frame."""

from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from acclimate.adapt.appearance import Appearance, appearance, find_twin
from acclimate.adapt.gates import ServedBatch
from acclimate.graph.structure import Array

# A scene that has been gone for this many frames says nothing of the picture now.
RECENT_FRAMES = 128


@dataclass(eq=False)
class Scene:
    slot: int  # in the sidecar's frames
    first_look: Appearance  # so that a slow pan becomes a new scene in the end
    learned_from: bool = False
    # Of its newest frame:
    conditions: Array = field(init=False)
    class_index: int = 0
    confidence: float = 0.0
    version: int = 0  # of the state that gave those two
    seen_at: int = 0  # by `SceneMemory.looked_at`


class SceneMemory:
    """A near-duplicate takes its twin's place, and a new scene that of the one longest unseen."""

    def __init__(self, storage: Array, slots: range) -> None:
        self._storage, self._slots = storage, slots
        self.scenes: list[Scene] = []  # the last was seen last
        self.looked_at = 0  # frames
        self.discovered = 0  # scenes
        self._shown: deque[Scene] = deque(maxlen=RECENT_FRAMES)

    @property
    def variety(self) -> float:
        """How many scenes the recent frames are worth. A view that keeps returning lowers it."""
        frames = Counter(self._shown).values()
        return sum(frames) ** 2 / max(1, sum(count**2 for count in frames))

    def clear(self) -> None:
        self.scenes.clear()
        self._shown.clear()

    def add(self, batch: ServedBatch, version: int) -> Array:
        """Which of the frames show a new scene."""
        is_new = np.zeros(len(batch), bool)
        for index, frame in enumerate(batch.frames):
            self.looked_at += 1
            if (look := appearance(frame)) is None:
                continue
            twin = find_twin(look, [scene.first_look for scene in self.scenes])
            is_new[index] = twin is None
            scene = Scene(self._free_slot(), look) if twin is None else self.scenes.pop(twin)
            self.scenes.append(scene)
            self._shown.append(scene)
            self._storage[scene.slot] = frame
            scene.conditions, scene.seen_at, scene.version = (
                look.conditions,
                self.looked_at,
                version,
            )
            scene.class_index = int(batch.class_index[index])
            scene.confidence = float(batch.confidence[index])
        self.discovered += int(is_new.sum())
        return is_new

    def within(self, frames: int) -> list[Scene]:
        """The scenes among the last `frames` that were looked at."""
        return [scene for scene in self.scenes if scene.seen_at > self.looked_at - frames]

    def _free_slot(self) -> int:
        if len(self.scenes) == len(self._slots):
            del self.scenes[0]
        return min(set(self._slots) - {scene.slot for scene in self.scenes})
