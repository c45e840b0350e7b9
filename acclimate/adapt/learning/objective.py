"""The model as a function of one flat parameter vector, and the direction in which to move it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat

import numpy as np
import torch
from torch import Tensor

from acclimate.adapt.learning.losses import batch_loss, entropy
from acclimate.adapt.learning.memory import plan_recomputation
from acclimate.adapt.learning.statistics import BatchStatistics
from acclimate.adapt.learning.steps import STEP_RULES, Evaluation
from acclimate.adapt.methods import Recipe
from acclimate.bundle.manifest import LOGITS, NormLayer
from acclimate.graph.program import Observer, Program
from acclimate.graph.structure import Array, Graph

# Keeps small gradients out of FP16's subnormal range. A power of two, so it costs no precision.
_LOSS_SCALE = 256.0


class FlatTensors:
    """Named tensors laid end to end in one vector."""

    def __init__(self, names: Sequence[str], program: Program) -> None:
        self._shapes = {name: program.constants[name].shape for name in names}
        parts = [program.constants[name].flatten() for name in names]
        self.source = torch.cat(parts) if parts else torch.empty(0, device=program.device)

    def vector(self, tensors: Mapping[str, Array]) -> Tensor:
        parts = [tensors[name].ravel() for name in self._shapes]
        return self.source.new_tensor(np.concatenate(parts) if parts else [])

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([shape.numel() for shape in self._shapes.values()])
        return {
            n: part.view(shape)
            for (n, shape), part in zip(self._shapes.items(), parts, strict=True)
        }


class Objective:
    def __init__(
        self,
        graph: Graph,
        norms: Sequence[NormLayer],
        recipe: Recipe,
        device: str = "cpu",
        *,
        reduced: torch.dtype | None = None,
        memory_cap: float | None = None,
        memory_goal: float = math.inf,
    ) -> None:
        """Passes that can bear it run in the type `reduced`.

        It must fit `memory_cap`, and comes as near to `memory_goal` as it can. Both are in bytes.
        """
        self.recipe, self._reduced = recipe, reduced
        self._program = Program(graph, [LOGITS], device)
        self.device = self._program.device
        trained = [layer for layer in norms if recipe.train_last_stage or not layer.in_last_stage]
        self.parameters = FlatTensors(
            [n for layer in trained for n in layer.parameters], self._program
        )
        # For each parameter, the mean size of its BatchNorm's scales, up to 1.
        self.parameter_sizes = torch.ones_like(self.parameters.source)
        sizes = self.parameters.views(self.parameter_sizes)
        for layer in (layer for layer in trained if layer.kind == "batch"):
            size = self._program.constants[layer.parameters[0]].abs().mean().clamp(max=1)
            for name in layer.parameters:
                sizes[name].mul_(size)
        self.statistics = FlatTensors(
            [n for layer in norms for n in layer.statistics], self._program
        )
        self._batch_statistics = BatchStatistics(graph, norms, self._program.constants)
        self.no_prediction = self.parameters.source.new_zeros(graph.outputs[0].shape)
        # For passes in each type that is used. None is FP32.
        types = {reduced, *([None] if recipe.step == "flatem" else [])}
        self.recompute_until: dict[torch.dtype | None, list[int]] = {kind: [] for kind in types}
        if memory_cap is not None and recipe.step != "statistics-only":
            probe = torch.zeros(2, *graph.input.shape, dtype=torch.uint8, device=device)
            views = self.parameters.views(self.parameters.source.clone().requires_grad_())
            for kind in types:
                with self._autocast(kind):
                    self.recompute_until[kind] = plan_recomputation(
                        self._program, probe, views, recipe.buffer_size, memory_cap, memory_goal
                    )

    def direction(
        self,
        frames: Tensor,
        present: Tensor,
        theta: Tensor,
        statistics: Tensor,
        mean_prediction: Tensor,
        blend: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        """The step rule's `Evaluation`, then the new statistics.

        `present` masks out padding. Without a `blend`, BatchNorm uses the batch's statistics. It
        changes no argument and never waits for the device, so it can be one CUDA graph.
        """
        learns = self.recipe.step != "statistics-only"
        statistics = statistics.clone()
        running = {name: view.data for name, view in self.statistics.views(statistics).items()}
        # Only the first pass moves them.
        modes: Iterator[tuple[float | None, Observer | None]] = (
            chain([(self.recipe.statistics_momentum, None)], repeat((0.0, None)))
            if blend is None
            else chain(
                [(None, self._batch_statistics.blending(running, blend))], repeat((None, None))
            )
        )

        def evaluate(
            theta: Tensor, among: Tensor | None = None, *, exact: bool = False
        ) -> Evaluation:
            theta = theta.detach().requires_grad_(learns)
            tensors = self.parameters.views(theta) | running
            logits = self._logits(frames, tensors, *next(modes), exact=exact).to(theta.dtype)
            entropies, probabilities = entropy(logits.detach()), logits.detach().softmax(dim=1)
            selected = present if among is None else among
            if self.recipe.entropy_margin is not None:
                selected = selected & (entropies < self.recipe.entropy_margin)
            if self.recipe.max_similarity is not None:
                similarity = torch.cosine_similarity(probabilities, mean_prediction[None])
                selected = selected & (similarity < self.recipe.max_similarity)
            # Weights, not indexing, which would have to learn how many frames are selected.
            weights = selected.to(logits.dtype) / selected.sum().clamp(min=1)
            gradient = torch.zeros_like(theta)
            if learns:
                loss = _LOSS_SCALE * batch_loss(logits, weights, self.recipe)
                gradient = torch.autograd.grad(loss, theta)[0] / _LOSS_SCALE
            return Evaluation(gradient, selected, entropies.dot(weights), weights @ probabilities)

        rule = STEP_RULES[self.recipe.step]
        return *rule(evaluate, theta, self.parameters.source, self.recipe), statistics

    @torch.no_grad()
    def candidate_logits(
        self,
        frames: Tensor,
        theta: Tensor,
        statistics: Tensor,
        blend: Tensor | None,
        rows: Array | None,
    ) -> tuple[Tensor, Tensor]:
        """The logits that an engine would give, and the statistics, which a `blend` moves first."""
        statistics = statistics.clone()
        running = self.statistics.views(statistics)
        observe = None if blend is None else self._batch_statistics.blending(running, blend, rows)
        return self._logits(
            frames, self.parameters.views(theta) | running, None, observe
        ), statistics

    @torch.no_grad()
    def source_logits(self, frames: Tensor) -> tuple[Tensor, float | None]:
        """The source model's logits, and how far the frames' statistics lie from its own."""
        distances: list[Tensor] = []
        logits = self._logits(frames, {}, None, self._batch_statistics.comparing(distances))
        return logits, float(torch.stack(distances).mean()) if distances else None

    def _logits(
        self,
        frames: Tensor,
        tensors: dict[str, Tensor],
        momentum: float | None,
        observe: Observer | None,
        *,
        exact: bool = False,
    ) -> Tensor:
        kind = None if exact else self._reduced
        with self._autocast(kind):
            return self._program(
                frames,
                tensors,
                batch_momentum=momentum,
                recompute_until=self.recompute_until[kind],
                observe=observe,
            )[0]

    def _autocast(self, kind: torch.dtype | None) -> AbstractContextManager[object]:
        # Its cache of cast weights can't be part of a CUDA graph.
        return (
            torch.autocast(self.device.type, kind, cache_enabled=False) if kind else nullcontext()
        )
