"""Lock-step `sar` and `sparse-cl` against the same steps in plain eager PyTorch.

python -m benchmarks.eager VIT_MODEL PHOTOS
"""

import sys

import numpy as np
import torch

from acclimate import Bundle, Classifier, MethodOptions
from acclimate.adapt.learning.losses import entropy, frame_losses
from acclimate.adapt.methods import Recipe, recipe_for
from acclimate.bench.corruptions import corrupt
from acclimate.export.exporter import source_module
from acclimate.models import open_model
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.pictures import read_still
from benchmarks.serving import seconds

FRAME_COUNT = 256
UNGUARDED = MethodOptions(guard=False)


class Eager:
    """As SAR's authors do it: the first pass gives the predictions, and both see every frame."""

    def __init__(self, bundle: Bundle, recipe: Recipe, device: str) -> None:
        self._recipe, self._device, self._preprocessing = (
            recipe,
            device,
            bundle.manifest.preprocessing,
        )
        self._module = source_module(bundle).to(device).requires_grad_(False)
        names = [
            n for norm in bundle.manifest.norms if not norm.in_last_stage for n in norm.parameters
        ]
        self._parameters = [self._module.get_parameter(name).requires_grad_() for name in names]
        self._optimizer = torch.optim.SGD(self._parameters, recipe.learning_rate, momentum=0.9)

    def classes(self, frames: np.ndarray) -> list[int]:
        recipe, parameters = self._recipe, self._parameters
        pixels = (frames / 255 - self._preprocessing.mean) / self._preprocessing.std
        pixels = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()
        logits = self._module(pixels := pixels.to(self._device))
        reliable = entropy(logits) < recipe.entropy_margin
        gradients = torch.autograd.grad(frame_losses(logits[reliable], recipe).mean(), parameters)
        length = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        self._move(gradients, recipe.radius / length)
        again = self._module(pixels)
        self._optimizer.zero_grad()
        frame_losses(
            again[reliable & (entropy(again) < recipe.entropy_margin)], recipe
        ).mean().backward()
        self._move(gradients, -recipe.radius / length)
        self._optimizer.step()
        return logits.argmax(1).tolist()

    def _move(self, gradients: tuple[torch.Tensor, ...], factor: torch.Tensor) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.data += factor * gradient


def compare(bundle: Bundle, method: str, frames: np.ndarray) -> None:
    ours, theirs, times = [], [], []
    with Classifier(bundle, method=method, options=UNGUARDED, lockstep=True) as classifier:
        eager = Eager(
            bundle, recipe_for(method, bundle.manifest, UNGUARDED), classifier.engine.device
        )
        for batch in np.split(frames, len(frames) // 64):
            times.append(
                (
                    seconds(lambda b=batch: ours.extend(classifier.predict_prepared(b))),
                    seconds(lambda b=batch: theirs.extend(eager.classes(b))),
                )
            )
    rates = 64 / np.mean(times[1:], axis=0)
    same = np.mean([prediction.class_index for prediction in ours] == np.array(theirs))
    print(
        f"{method}: {rates[0]:.1f} against {rates[1]:.1f} frames/s, "
        f"ratio {rates[0] / rates[1]:.2f}; the same class on {same:.0%}"
    )


def main(model: str, photos: str) -> None:
    bundle, random = open_model(model), np.random.default_rng(0)
    files = random.choice(Source(photos).files, FRAME_COUNT, replace=False)
    clean = (read_still(file, bundle.manifest.preprocessing) for file in files)
    frames = np.stack([corrupt(frame, "shot_noise", 3, random) for frame in clean])
    for method in ("sar", "sparse-cl"):
        compare(bundle, method, frames)


if __name__ == "__main__":
    main(*sys.argv[1:])
