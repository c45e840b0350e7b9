"""Outputs of the original PyTorch model, which every engine must reproduce."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from acclimate.bundle.norm_state import NormState
from acclimate.graph.structure import Array

_STATE_PREFIX = "perturbed_state/"


@dataclass(frozen=True)
class Reference:
    frames: Array
    logits: Array
    perturbed_state: NormState
    perturbed_logits: Array
    odp_degrees: Array | None = None  # None without a pruned model
    # None if the head isn't linear, and in bundles from 0.1.
    features: Array | None = None
    perturbed_features: Array | None = None

    def to_arrays(self) -> dict[str, Array]:
        state = {
            _STATE_PREFIX + name: value for name, value in self.perturbed_state.tensors.items()
        }
        return {n: v for n, v in vars(self).items() if isinstance(v, np.ndarray)} | state

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> "Reference":
        state = {
            name.removeprefix(_STATE_PREFIX): value
            for name, value in arrays.items()
            if name.startswith(_STATE_PREFIX)
        }
        return cls(
            frames=arrays["frames"],
            logits=arrays["logits"],
            odp_degrees=arrays.get("odp_degrees"),
            perturbed_state=NormState(1, state),
            perturbed_logits=arrays["perturbed_logits"],
            features=arrays.get("features"),
            perturbed_features=arrays.get("perturbed_features"),
        )


def probe_frames(size_hw: tuple[int, int], count: int = 3) -> Array:
    """Noise with the 1/f spectrum of photographs, so that activations have their usual size."""
    height, width = size_hw
    random = np.random.default_rng(0)
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    spectrum = np.fft.rfft2(random.normal(size=(count, 4, height, width)))
    planes = np.fft.irfft2(spectrum / np.maximum(frequency, 1 / max(size_hw)), size_hw)
    rgb = planes[:, :1] + 0.4 * planes[:, 1:]
    frames = (120 + 55 * rgb / rgb.std()).clip(0, 255).astype(np.uint8)
    return np.ascontiguousarray(frames.transpose(0, 2, 3, 1))
