"""The baseline: MoTTA as its authors run it, in plain eager FP32 PyTorch.

It is slow on purpose. Every frame takes three forward passes, the pruned model is only masked,
tensors are channels first, and each update holds up the stream.
"""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters

from acclimate.adapt.events import Decision, GateEvent
from acclimate.adapt.evidence.buffer import BalancedBuffer
from acclimate.adapt.learning.losses import entropy
from acclimate.adapt.learning.steps import Evaluation, flatem
from acclimate.adapt.methods import Recipe
from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import Manifest
from acclimate.errors import InputError, ModelError
from acclimate.export.exporter import source_module
from acclimate.graph.structure import Array
from acclimate.runtime.results import Prediction


def published_module(bundle: Bundle) -> nn.Module:
    try:
        return source_module(bundle)
    except ModelError as error:
        raise InputError(
            "the baseline needs a published timm or torchvision model with all its classes: "
            f"{error}"
        ) from error


class EagerMotta:
    def __init__(
        self,
        module: nn.Module,
        manifest: Manifest,
        recipe: Recipe,
        device: str = "cpu",
        seed: int = 0,
    ) -> None:
        self._manifest, self._recipe, self._device = manifest, recipe, device
        self._model, self._source, self._pruned = (
            copy.deepcopy(module).to(device).eval().requires_grad_(False) for _ in range(3)
        )
        for name, layer in self._pruned.named_modules():
            is_conv = isinstance(layer, nn.Conv2d) and "patch_embed" not in name
            if is_conv or name.endswith("mlp.fc1"):
                prune.ln_structured(layer, "weight", manifest.prune_ratio, n=1, dim=0)
        names = [n for layer in manifest.norms if not layer.in_last_stage for n in layer.parameters]
        self._parameters = [self._model.get_parameter(name).requires_grad_() for name in names]
        self._theta = parameters_to_vector(self._parameters).detach()
        self._theta0 = self._theta.clone()
        self._optimizer = torch.optim.Adam([self._theta], recipe.learning_rate)
        self._frames = np.empty((recipe.buffer_size, *manifest.preprocessing.size_hw, 3), np.uint8)
        self._buffer = BalancedBuffer(self._frames, seed)
        self._seen = self._version = 0
        self.gated: list[GateEvent] = []
        self.decisions: list[Decision] = []

    def predict_prepared(self, frames: Array, /) -> list[Prediction]:
        """Updates come after the batch in which they fall due."""
        recipe, names = self._recipe, self._manifest.class_names
        assert recipe.min_confidence is not None and recipe.max_odp_degrees is not None
        pixels = self._normalized(frames)
        with torch.no_grad():
            logits = self._model.eval()(pixels).cpu()
            change = _angles(self._source, pixels) - _angles(self._pruned, pixels)
            degrees = change.abs().amax(dim=1).rad2deg().cpu().numpy()
        confidence, classes = (column.numpy() for column in logits.softmax(dim=1).max(dim=1))
        admitted = (confidence >= recipe.min_confidence) & (degrees <= recipe.max_odp_degrees)
        admitted[: self._buffer.ungated_room] = True
        for frame, index in zip(frames[admitted], classes[admitted], strict=True):
            self._buffer.add(frame, int(index))
        numbers = self._seen + np.arange(len(frames))
        self.gated.append(GateEvent(numbers, confidence, entropy(logits).numpy(), admitted))
        predictions = [
            Prediction(int(index), names[index], float(value), self._version)
            for index, value in zip(classes, confidence, strict=True)
        ]
        self._seen += len(frames)
        if self._seen // recipe.update_every > self._version:
            self._update()
            self._version += 1
            self.decisions.append(
                Decision("publish", "it has no guard", self._version, self._seen - 1)
            )
        return predictions

    def _update(self) -> None:
        pixels = self._normalized(self._frames[: len(self._buffer)])
        momenta = iter([self._recipe.statistics_momentum])

        def evaluate(
            theta: Tensor, among: Tensor | None = None, *, exact: bool = False
        ) -> Evaluation:
            vector_to_parameters(theta, self._parameters)
            momentum = next(momenta, 0.0)
            for layer in self._model.modules():
                if isinstance(layer, _BatchNorm):
                    layer.train().momentum = momentum
            loss = entropy(self._model(pixels)).mean()
            gradient = parameters_to_vector(torch.autograd.grad(loss, self._parameters))
            return Evaluation(gradient, *[loss.detach()] * 3)  # FlatEM reads only the gradient

        self._theta.grad = flatem(evaluate, self._theta, self._theta0, self._recipe).gradient
        self._optimizer.step()
        vector_to_parameters(self._theta, self._parameters)

    def _normalized(self, frames: Array) -> Tensor:
        def by_channel(values: Sequence[float]) -> Tensor:
            return torch.tensor(values, device=self._device).view(3, 1, 1)

        preprocessing = self._manifest.preprocessing
        pixels = torch.tensor(frames, device=self._device).permute(0, 3, 1, 2).contiguous() / 255
        return (pixels - by_channel(preprocessing.mean)) / by_channel(preprocessing.std)


def _angles(model: nn.Module, pixels: Tensor) -> Tensor:
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    features: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)):
        model(pixels)
    return torch.cosine_similarity(features[0][:, None], head.weight[None], dim=2).acos()
