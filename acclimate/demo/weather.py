"""The demo's weather, and the order in which it comes."""

from collections.abc import Callable
from itertools import chain, repeat

import numpy as np
from numpy.random import Generator

from acclimate.bench.corruptions import corrupt
from acclimate.graph.structure import Array

CLEAR = "clear"
_CLEAR_FRAMES, _SPELL_FRAMES = 48, 176


def _fog(frame: Array, random: Generator) -> Array:
    banks = corrupt(frame, "fog", 1, random)
    return np.asarray(0.15 * frame + 0.075 * banks + 165, np.uint8)


def _night(frame: Array, random: Generator) -> Array:
    """Little light, a blue cast, and the sensor's noise."""
    dim = frame * np.array([0.04, 0.05, 0.08]) + 6
    return np.asarray(random.normal(dim, 0.5).clip(0, 255), np.uint8)


WEATHERS: dict[str, Callable[[Array, Generator], Array]] = {
    CLEAR: lambda frame, _: frame,
    "noise": lambda frame, random: corrupt(frame, "gaussian_noise", 3, random),
    "fog": _fog,
    "blur": lambda frame, random: corrupt(frame, "motion_blur", 3, random),
    "night": _night,
}

# Each frame's weather, counted in frames so that a slow machine sees as much of it.
FORECAST = list(
    chain(*(repeat(name, _CLEAR_FRAMES if name == CLEAR else _SPELL_FRAMES) for name in WEATHERS))
)
