"""What the policy is told of a camera."""

from dataclasses import dataclass

from acclimate.adapt.evidence.scenes import PROBE_SCENES, RECENT_FRAMES, VARIED_SCENES, Scene


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """As of the end of a round. It holds no pixels."""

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
    in_background: bool = False  # frames are served while a check is made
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
