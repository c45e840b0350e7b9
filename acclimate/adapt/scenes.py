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
    number: int  # its first frame's, among those looked at
    first_look: Appearance  # so that a slow pan becomes a new scene in the end
    learned_from: bool = False
    # Of its newest frame:
    frame: Array = field(init=False)
    conditions: Array = field(init=False)
    class_index: int = 0
    confidence: float = 0.0
    version: int = 0  # of the state that gave those two
    seen_at: int = 0  # by `SceneMemory.looked_at`


class SceneMemory:
    """A near-duplicate takes its twin's place, and a new scene that of the one longest unseen."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.scenes: list[Scene] = []  # the last was seen last
        self.looked_at = 0  # frames
        self.discovered = 0  # scenes
        self._shown: deque[int] = deque(maxlen=RECENT_FRAMES)  # by `Scene.number`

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
            scene = Scene(self.looked_at, look) if twin is None else self.scenes.pop(twin)
            self.scenes.append(scene)
            del self.scenes[: -self._capacity]
            self._shown.append(scene.number)
            # A view would keep its whole batch in memory.
            scene.frame, scene.conditions = frame.copy(), look.conditions
            scene.seen_at, scene.version = self.looked_at, version
            scene.class_index = int(batch.class_index[index])
            scene.confidence = float(batch.confidence[index])
        self.discovered += int(is_new.sum())
        return is_new

    def within(self, frames: int) -> list[Scene]:
        """The scenes among the last `frames` that were looked at."""
        return [scene for scene in self.scenes if scene.seen_at > self.looked_at - frames]


def frames_of(scenes: list[Scene]) -> Array:
    return np.stack([scene.frame for scene in scenes])
