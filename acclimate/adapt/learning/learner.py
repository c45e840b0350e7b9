"""Frames and a camera's checkpoint in, its next checkpoint out."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from acclimate.adapt.evidence.scores import Scores, SourceScores
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.sidecar.messages import Candidate, Checkpoint, TrainingBatch
from acclimate.graph.capture import Captured
from acclimate.graph.structure import Array

_PADDING_STEP = 16
# For a recipe whose learning rate decays.
_DECAY_STEPS, _FINAL_RATE_SHARE, _PULL_TO_SOURCE = 4, 0.25, 0.02

# The functions, as PyTorch's optimizer classes take over a second to import more of it.
_adam = partial(adam, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False)
_sgd = partial(sgd, momentum=0.9, dampening=0, weight_decay=0, nesterov=False)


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
        # PyTorch doesn't promise that its deterministic kernels can be captured.
        captures = (
            objective.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
        )
        self._direction: Callable[..., Sequence[Tensor]] = (
            Captured(objective.direction) if captures else objective.direction
        )
        # Each batch size is a recording of its own. Padding would skew BatchNorm's statistics.
        self._pads = captures and not objective.statistics.source.numel()
        self.resume(None)

    def resume(self, checkpoint: Checkpoint | None) -> None:
        """Load a camera's checkpoint, or with None the source model."""
        objective = self._objective
        self.statistics = objective.statistics.source
        self._reset_parameters()
        if checkpoint is None:
            return
        self.theta.copy_(objective.parameters.vector(checkpoint.tensors))
        self.statistics = objective.statistics.vector(checkpoint.tensors)
        self._moments = [
            self.theta.new_tensor(value) for value in checkpoint.moments
        ] or self._moments
        self._steps = checkpoint.steps
        if checkpoint.averages:
            entropy, prediction = checkpoint.averages
            self._averages = _Averages(entropy, self.theta.new_tensor(prediction))

    def score_source(self, frames: Array) -> SourceScores:
        logits, distance = self._objective.source_logits(self._upload(frames))
        return SourceScores(_scores(logits), distance)

    def update(
        self, batches: Sequence[TrainingBatch], probes: TrainingBatch | None = None
    ) -> Candidate | None:
        """One step on each batch, and then the answers for the probes.

        None if any of it isn't finite, and then it must resume before it is used again.
        """
        results = [self._step(batch) for batch in batches]
        scores = Scores(np.empty(0, int), np.empty(0))
        if probes:
            logits, self.statistics = self._objective.candidate_logits(
                self._upload(probes.frames),
                self.theta,
                self.statistics,
                self._blend(probes),
                probes.blend.rows if probes.blend else None,
            )
            results.append(logits.flatten())
            scores = _scores(logits)
        if not all(tensor.isfinite().all() for tensor in (*results, self.theta, self.statistics)):
            return None
        return Candidate(self._checkpoint(), scores)

    def _checkpoint(self) -> Checkpoint:
        changed = self._objective.parameters.views(self.theta.cpu())
        changed |= self._objective.statistics.views(self.statistics.cpu())
        averages = self._averages
        return Checkpoint(
            {name: tensor.numpy().copy() for name, tensor in changed.items()},
            [moment.cpu().numpy().copy() for moment in self._moments],
            self._steps,
            (averages.entropy, averages.prediction.cpu().numpy()) if averages else None,
        )

    def _step(self, batch: TrainingBatch) -> Tensor:
        """Returns the gradient."""
        frames, blend = self._upload(batch.frames), self._blend(batch)
        if self._pads:
            frames = F.pad(frames, [0, 0] * 3 + [0, -len(frames) % _PADDING_STEP])
        present = torch.arange(len(frames), device=frames.device) < len(batch.frames)
        mean = self._averages.prediction if self._averages else self._objective.no_prediction
        gradient, selected, mean_entropy, prediction, statistics = self._direction(
            frames, present, self.theta, self.statistics, mean, *([] if blend is None else [blend])
        )
        self.statistics, gradient = statistics.clone(), gradient.clone()
        # Momentum would move the parameters even on an empty selection.
        if selected.any():
            self._descend(gradient)
            self._track(_Averages(float(mean_entropy), prediction))
        return gradient

    def _descend(self, gradient: Tensor) -> None:
        recipe, self.theta.grad = self._objective.recipe, gradient
        if not recipe.decays:
            self._optimize(gradient, recipe.learning_rate)
            return
        share = max((1 + self._steps / _DECAY_STEPS) ** -0.5, _FINAL_RATE_SHARE)
        start = self.theta.lerp_(self._objective.parameters.source, share * _PULL_TO_SOURCE).clone()
        self._optimize(gradient, share * recipe.learning_rate)
        # Adam moves every parameter about as far, and a ResNet's are a tenth of a MobileNet's.
        self.theta.copy_(start.lerp(self.theta, self._objective.parameter_sizes))

    def _optimize(self, gradient: Tensor, rate: float) -> None:
        mean, square = self._moments
        if self._objective.recipe.optimizer == "adam":
            steps = torch.tensor(float(self._steps))
            _adam([self.theta], [gradient], [mean], [square], [], [steps], lr=rate, maximize=False)
        else:
            _sgd([self.theta], [gradient], [mean], lr=rate, maximize=False)
        self._steps += 1

    def _upload(self, frames: Array) -> Tensor:
        return torch.from_numpy(frames).to(self._objective.device)

    def _blend(self, batch: TrainingBatch) -> Tensor | None:
        if batch.blend is None:
            return None
        return self.theta.new_tensor([batch.blend.momentum, *batch.blend.stream_weights])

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
