"""How far 16-bit passes turn an update: python -m benchmarks.mixed_precision MODEL PHOTO_FOLDER

Prints the cosine between each direction and the FP32 one, on 32 noisy photos.
"""

import sys
from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch

from acclimate import Bundle, MethodOptions
from acclimate.adapt.learning import steps
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.methods import recipe_for
from acclimate.models import open_model
from benchmarks.fp16_agreement import HalfProductsInSingle, sample_photos


def direction_cosines(bundle: Bundle, frames: np.ndarray, device: str) -> dict[str, float | None]:
    """None where a method selects no frame, as SAR does with random weights."""
    batch = torch.tensor(frames, device=device)
    present = torch.ones(len(batch), dtype=torch.bool, device=device)

    def vectors(
        method: str, reduced: torch.dtype | None, keep_exact: bool = True
    ) -> dict[str, torch.Tensor]:
        recipe = recipe_for(method, bundle.manifest, MethodOptions())
        objective = Objective(
            bundle.graph("trainable"), bundle.manifest.norms, recipe, device, reduced=reduced
        )
        rule, gradients = steps.STEP_RULES[recipe.step], []

        def recording_rule(evaluate, *arguments):
            def recorded(theta, among=None, *, exact=False):
                result = evaluate(theta, among, exact=exact and keep_exact)
                gradients.append(result.gradient)
                return result

            return rule(recorded, *arguments)

        with mock.patch.dict(steps.STEP_RULES, {recipe.step: recording_rule}):
            start = (
                objective.parameters.source,
                objective.statistics.source,
                objective.no_prediction,
            )
            step = objective.direction(batch, present, *start)[0]
        return {"g0": gradients[0], "g1-g0": gradients[1] - gradients[0], "step": step}

    cosines = {}
    arithmetic = HalfProductsInSingle() if device == "cpu" else nullcontext()
    with arithmetic, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = {method: vectors(method, None) for method in ("motta", "sar")}
        for reduced in (torch.float16, torch.bfloat16):
            for title, method, keep_exact, names in (
                ("motta, every pass", "motta", False, ("g0", "g1-g0", "step")),
                ("motta, g2 and g3 only", "motta", True, ("step",)),
                ("sar", "sar", True, ("step",)),
            ):
                rough = vectors(method, reduced, keep_exact)
                for name in names:
                    cosine = torch.cosine_similarity(rough[name], exact[method][name], dim=0, eps=0)
                    cosines[f"{reduced}, {title}: {name}"] = (
                        None if cosine.isnan() else round(float(cosine), 4)
                    )
    return cosines


def main(model: str, folder: str) -> None:
    bundle, random = open_model(model), np.random.default_rng(0)
    clean = sample_photos(bundle, folder, 32)
    noisy = (clean + random.normal(0, 0.18 * 255, clean.shape)).clip(0, 255).astype(np.uint8)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for title, cosine in direction_cosines(bundle, noisy, device).items():
        print(f"{cosine!s:7}  {title}")


if __name__ == "__main__":
    main(*sys.argv[1:])
