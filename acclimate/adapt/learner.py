"""Frames and a stream's progress in, its next norm state out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from acclimate.adapt.messages import Candidate, Lesson, Progress, Scores, Survey
from acclimate.adapt.objective import Objective
from acclimate.graph.capture import Captured
from acclimate.graph.structure import Array

_PADDING_STEP = 16
# For a recipe that settles.
_SETTLING_STEPS, _SETTLED_PACE, _PULL_TO_SOURCE = 4, 0.25, 0.02


def _scores(logits: Tensor) -> Scores:
    confidence, class_index = logits.float().softmax(dim=1).max(dim=1)
    return Scores(class_index.cpu().numpy(), confidence.cpu().numpy())


class _Averages(NamedTuple):
    """Over the frames that past updates selected."""

    entropy: float
    prediction: Tensor


class Learner:
    _averages: _Averages | None
    _steps: int
    _moments: list[Tensor]

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        on_gpu = objective.device.type == "cuda"
        self._direction: Callable[..., Sequence[Tensor]] = (
            Captured(objective.direction) if on_gpu else objective.direction
        )
        # Each batch size is a recording of its own. Padding would skew BatchNorm's statistics.
        self._pads = on_gpu and not objective.statistics.source.numel()
        self.resume(None)

    def resume(self, progress: Progress | None) -> None:
        """Turn to a stream, which has come this far from the source model."""
        objective = self._objective
        self.statistics = objective.statistics.source
        self._reset_parameters()
        if progress is None:
            return
        self.theta.copy_(objective.parameters.vector(progress.tensors))
        self.statistics = objective.statistics.vector(progress.tensors)
        self._moments = [
            self.theta.new_tensor(value) for value in progress.moments
        ] or self._moments
        self._steps = progress.steps
        if progress.averages:
            entropy, prediction = progress.averages
            self._averages = _Averages(entropy, self.theta.new_tensor(prediction))

    def survey(self, frames: Array) -> Survey:
        logits, distance = self._objective.survey(self._upload(frames))
        return Survey(_scores(logits), distance)

    def update(self, lessons: Sequence[Lesson], trial: Lesson | None = None) -> Candidate | None:
        """One step for each lesson, and then the answers for the trial's frames.

        None if any of it isn't finite, and then it must resume before it is used again.
        """
        results, scores = [self._step(lesson) for lesson in lessons], None
        if trial:
            logits, self.statistics = self._objective.trial(
                self._upload(trial.frames), self.theta, self.statistics, self._blend(trial)
            )
            results.append(logits.flatten())
            scores = _scores(logits)
        if not all(tensor.isfinite().all() for tensor in (*results, self.theta, self.statistics)):
            return None
        return Candidate(self._progress(), scores)

    def _progress(self) -> Progress:
        changed = self._objective.parameters.views(self.theta.cpu())
        changed |= self._objective.statistics.views(self.statistics.cpu())
        averages = self._averages
        return Progress(
            {name: tensor.numpy().copy() for name, tensor in changed.items()},
            [moment.cpu().numpy().copy() for moment in self._moments],
            self._steps,
            (averages.entropy, averages.prediction.cpu().numpy()) if averages else None,
        )

    def _step(self, lesson: Lesson) -> Tensor:
        """Returns the gradient."""
        batch, blend = self._upload(lesson.frames), self._blend(lesson)
        if self._pads:
            batch = F.pad(batch, [0, 0] * 3 + [0, -len(batch) % _PADDING_STEP])
        present = torch.arange(len(batch), device=batch.device) < len(lesson.frames)
        usual = self._averages.prediction if self._averages else self._objective.no_prediction
        gradient, selected, mean_entropy, prediction, statistics = self._direction(
            batch, present, self.theta, self.statistics, usual, *([] if blend is None else [blend])
        )
        self.statistics, gradient = statistics.clone(), gradient.clone()
        # Momentum would move the parameters even on an empty selection.
        if selected.any():
            self._descend(gradient)
            self._track(_Averages(float(mean_entropy), prediction))
        return gradient

    def _descend(self, gradient: Tensor) -> None:
        recipe, self.theta.grad = self._objective.recipe, gradient
        if not recipe.settles:
            self._optimize(gradient, recipe.learning_rate)
            return
        pace = max((1 + self._steps / _SETTLING_STEPS) ** -0.5, _SETTLED_PACE)
        start = self.theta.lerp_(self._objective.parameters.source, pace * _PULL_TO_SOURCE).clone()
        self._optimize(gradient, pace * recipe.learning_rate)
        # Adam moves every parameter about as far, and a ResNet's are a tenth of a MobileNet's.
        self.theta.copy_(start.lerp(self.theta, self._objective.parameter_sizes))

    def _optimize(self, gradient: Tensor, rate: float) -> None:
        """By the functions, as PyTorch's optimizer classes take over a second to import more."""
        mean, square = self._moments
        both: dict[str, Any] = {"lr": rate, "weight_decay": 0, "maximize": False}
        if self._objective.recipe.optimizer == "adam":
            usual: dict[str, Any] = {"amsgrad": False, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
            steps = torch.tensor(float(self._steps))
            adam([self.theta], [gradient], [mean], [square], [], [steps], **both, **usual)
        else:
            sgd([self.theta], [gradient], [mean], momentum=0.9, dampening=0, nesterov=False, **both)
        self._steps += 1

    def _upload(self, frames: Array) -> Tensor:
        return torch.from_numpy(frames).to(self._objective.device)

    def _blend(self, lesson: Lesson) -> Tensor | None:
        if lesson.blend is None:
            return None
        return self.theta.new_tensor([lesson.blend.momentum, *lesson.blend.trust])

    def _track(self, new: _Averages) -> None:
        old = self._averages or new
        self._averages = _Averages(
            0.9 * old.entropy + 0.1 * new.entropy, 0.9 * old.prediction + 0.1 * new.prediction
        )
        collapsed = self._objective.recipe.reset_below_entropy
        if collapsed is not None and self._averages.entropy < collapsed:
            self._reset_parameters()

    def _reset_parameters(self) -> None:
        self.theta = self._objective.parameters.source.clone()
        self._averages, self._steps = None, 0
        self._moments = [torch.zeros_like(self.theta) for _ in range(2)]
