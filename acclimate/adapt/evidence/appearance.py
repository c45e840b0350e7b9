"""What a frame looks like, from its pixels alone: which scene it shows, and in what conditions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from acclimate.graph.structure import Array

# The conditions of 600 everyday photographs: their mean, and how one differs from the next.
USUAL_CONDITIONS = np.array([0.91, 1.84, 0.29, 0.25, 0.28])
CONDITIONS_SPREAD = np.array([0.26, 0.46, 0.12, 0.17, 0.18])

# Fewer than one pair of unrelated photographs in a thousand correlates this much.
_SAME_EDGES, _SAME_LAYOUT = 0.2, 0.7
_OCTAVES = 4


@dataclass(frozen=True)
class Appearance:
    edges: Array
    """A unit vector that light, fog and noise hardly turn."""
    layout: Array
    """A unit vector that movement in the picture hardly turns."""
    conditions: Array
    """Brightness, contrast, and how detail grows from each octave to the next."""


def appearance(frame_rgb: Array) -> Appearance | None:
    """None for a frame that shows nothing: one flat colour, or pure noise."""
    grey = Image.fromarray(frame_rgb).convert("L").convert("F")
    side = min(max(min(grey.size) // 8, 16), 32)
    small = np.asarray(grey.resize((side, side), Image.Resampling.BOX))
    edges, spread = _high_pass(small), small.std()
    # In noise, neighbouring patches have nothing in common.
    if spread < 0.25 or not 0 < edges.std() < spread:
        return None
    # Clipped, so that one bright lamp or a burnt-in clock doesn't stand for the scene.
    edges = np.tanh(4 * edges / spread).ravel()
    detail = [_detail(np.asarray(grey.reduce(2**octave))) for octave in range(_OCTAVES)]
    conditions = np.array([small.mean() / 128, detail[-1], *np.diff(detail)])
    layout = (small - small.mean()).ravel()
    return Appearance(edges / np.linalg.norm(edges), layout / np.linalg.norm(layout), conditions)


def find_duplicate(look: Appearance, others: Sequence[Appearance]) -> int | None:
    """The index of the one that shows the same scene, or of the likeliest if several do."""
    if not others:
        return None
    similarity = np.maximum(
        np.array([other.edges for other in others]) @ look.edges / _SAME_EDGES,
        np.array([other.layout for other in others]) @ look.layout / _SAME_LAYOUT,
    )
    return int(similarity.argmax()) if similarity.max() > 1 else None


def _detail(picture: Array) -> float:
    """A mean of logarithms follows the flat parts, where noise shows and content doesn't."""
    if min(picture.shape) < 3:
        return 0.0
    # An odd step falls on every part of a codec's blocks.
    step = min(picture.shape) // 112 * 2 + 1
    return float(np.log(np.abs(_high_pass(picture, step)) + 0.5).mean())


def _high_pass(picture: Array, step: int = 1) -> Array:
    inner, before, after = slice(1, -1, step), slice(0, -2, step), slice(2, None, step)
    around = picture[before, inner] + picture[after, inner]
    around += picture[inner, before] + picture[inner, after]
    return np.asarray(picture[inner, inner] - around / 4)
