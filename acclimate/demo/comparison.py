"""Gives each frame to both models, and keeps their scores."""

import time
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acclimate.classifier import Classifier
from acclimate.demo.weather import FORECAST, WEATHERS
from acclimate.graph.structure import Array
from acclimate.runtime.results import Prediction

WINDOW_FRAMES = 48


class Point(NamedTuple):
    """Each model's agreement with the clear picture's prediction, over the window."""

    frame: int
    weather: str
    frozen: float
    adapting: float
    version: int


@dataclass(frozen=True)
class Frame:
    clear: Array
    weathered: Array
    answers: dict[str, Prediction]  # for "clear", "frozen" and "adapting"


@dataclass
class Score:
    frames: int = 0
    frozen: int = 0
    adapting: int = 0


class Comparison:
    def __init__(self, frozen: Classifier, adapting: Classifier) -> None:
        self._frozen, self.adapting = frozen, adapting
        self._random = np.random.default_rng(0)
        self._agreed: deque[tuple[bool, bool]] = deque(maxlen=WINDOW_FRAMES)
        self._times: deque[float] = deque(maxlen=WINDOW_FRAMES)
        self.frames = 0
        self.chosen: str | None = None  # the viewer's weather, in the place of the forecast's
        self.newest: Frame | None = None
        self.points: deque[Point] = deque(maxlen=len(FORECAST))
        self.scores: dict[str, Score] = defaultdict(Score)  # by weather

    @property
    def weather(self) -> str:
        return self.chosen or FORECAST[self.frames % len(FORECAST)]

    @property
    def rate(self) -> float:
        times = list(self._times)
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0

    def step(self, clear: Array) -> None:
        weather = self.weather
        weathered = WEATHERS[weather](clear, self._random)
        reference, frozen = self._frozen.predict_prepared(np.stack([clear, weathered]))
        (adapting,) = self.adapting.predict_prepared(weathered[None])
        if not (reference and frozen and adapting):
            return  # the model overflowed on this frame, and the classifier has logged it
        agreed = (
            frozen.class_index == reference.class_index,
            adapting.class_index == reference.class_index,
        )
        self._agreed.append(agreed)
        self._times.append(time.monotonic())
        score = self.scores[weather]
        score.frames += 1
        score.frozen += agreed[0]
        score.adapting += agreed[1]
        frozen_share, adapting_share = np.mean(self._agreed, axis=0).tolist()
        self.points.append(
            Point(self.frames, weather, frozen_share, adapting_share, adapting.version)
        )
        answers = {"clear": reference, "frozen": frozen, "adapting": adapting}
        self.newest = Frame(clear, weathered, answers)
        self.frames += 1
