"""The distinct scenes that a camera has shown, each held as its newest frame."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acclimate.adapt.evidence.appearance import Appearance, appearance, find_duplicate
from acclimate.adapt.evidence.batch import WHOLE_FRAME, ServedBatch
from acclimate.graph.structure import Array

# A scene that has been gone for this many frames says nothing of the picture now.
RECENT_FRAMES = 128
# A stream is varied from this many scenes on. The guard judges a state on the probe scenes.
VARIED_SCENES, PROBE_SCENES, REMEMBERED_SCENES = 8, 16, 64
# A shift lowers every frame's score, so the calibrated gate rejects only the lowest scores.
_MOST_STRAYS = 0.25


@dataclass(frozen=True, kw_only=True, eq=False)
class Scene:
    """Times are counted in frames looked at. All but `number` describes its newest frame."""

    number: int  # when it was first seen
    seen_at: int
    region: int = WHOLE_FRAME
    conditions: Array
    class_index: int
    confidence: float
    version: int  # of the state that gave those two
    is_stray: bool = False


class _Entry(NamedTuple):
    scene: Scene
    frame: Array
    familiarity: float
    first_appearance: Appearance  # not the newest, so that a slow pan becomes a new scene


class SceneMemory:
    """A frame replaces its near-duplicate of the same region, or else the scene longest unseen."""

    def __init__(self, capacity: int, min_familiarity: float | None = None) -> None:
        self._capacity, self._min_familiarity = capacity, min_familiarity
        self._entries: dict[int, _Entry] = {}  # by `Scene.number`; the last was seen last
        self._shown: deque[int] = deque(maxlen=RECENT_FRAMES)
        self.looked_at = 0  # frames
        self.discovered = 0  # scenes

    @property
    def scenes(self) -> tuple[Scene, ...]:
        return tuple(entry.scene for entry in self._entries.values())

    @property
    def variety(self) -> float:
        """The effective number of scenes in the recent frames. A view that recurs lowers it."""
        frames = Counter(self._shown).values()
        return sum(frames) ** 2 / max(1, sum(count**2 for count in frames))

    def frames(self, numbers: Iterable[int]) -> list[Array]:
        return [self._entries[number].frame for number in numbers]

    def keep_only(self, numbers: Iterable[int]) -> None:
        kept = set(numbers)
        self._entries = {n: entry for n, entry in self._entries.items() if n in kept}

    def clear(self) -> None:
        self._entries.clear()
        self._shown.clear()

    def add(self, batch: ServedBatch, version: int) -> Array:
        """Which rows show a new scene that is not a stray."""
        return np.array([self._add(batch, index, version) for index in range(len(batch))], bool)

    def _add(self, batch: ServedBatch, index: int, version: int) -> bool:
        self.looked_at += 1
        frame, region = batch.frames[index], int(batch.region[index])
        if (look := appearance(frame)) is None:
            return False
        peers = [entry for entry in self._entries.values() if entry.scene.region == region]
        match = find_duplicate(look, [entry.first_appearance for entry in peers])
        earlier = None if match is None else self._entries.pop(peers[match].scene.number)
        familiarity = float(batch.familiarity[index])
        scene = Scene(
            number=earlier.scene.number if earlier else self.looked_at,
            seen_at=self.looked_at,
            region=region,
            conditions=look.conditions,
            class_index=int(batch.class_index[index]),
            confidence=float(batch.confidence[index]),
            version=version,
            is_stray=self._is_stray(familiarity),
        )
        # A view would keep its whole batch in memory.
        self._entries[scene.number] = _Entry(
            scene, frame.copy(), familiarity, earlier.first_appearance if earlier else look
        )
        if len(self._entries) > self._capacity:
            del self._entries[next(iter(self._entries))]
        self._shown.append(scene.number)
        self.discovered += not earlier
        return not (earlier or scene.is_stray)

    def _is_stray(self, familiarity: float) -> bool:
        """Among a few scenes, a stray can't be told from a shift."""
        if self._min_familiarity is None or len(self._entries) < VARIED_SCENES:
            return False
        others = sorted(entry.familiarity for entry in self._entries.values())
        return familiarity < min(self._min_familiarity, others[int(_MOST_STRAYS * len(others))])
