"""How closely a graph in a lower precision agrees with FP32, without labels."""

import time
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import LOGITS
from acclimate.calibration.samples import run_all, shifted
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.engines.int8_check import MOST_LOSS as MOST_SERVED_LOSS
from acclimate.runtime.engines.int8_check import expected_loss

# In points of accuracy.
MOST_LOSS, MOST_SHIFTED_LOSS = 1.0, 2.0
# Adapting to a dark picture amplifies INT8's errors, so this leaves a margin.
_MOST_LOW_CONTRAST_LOSS = MOST_SERVED_LOSS / 2
_MOST_DISTORTION = 0.3
_MOST_ODP_CHANGE = 2.0  # degrees, for the median frame
_SHIFTED_FRAMES, _LOW_CONTRAST_FRAMES = 96, 32


@dataclass(frozen=True)
class Agreement:
    """With FP32, on held-out samples."""

    name: str
    same_class: float  # percent
    loss: float  # the accuracy that FP32 expects to lose by taking this one's answers, in points
    shifted_loss: float
    low_contrast_loss: float  # in darkness or in glare, whichever is worse
    distortion: float  # the error in the logits, against how much they differ between samples
    speed: float | None  # against FP32 on this CPU; None for a GPU's graph
    float_layers: int = 0
    odp_change: float = 0.0

    @property
    def suits_low_contrast(self) -> bool:
        return self.low_contrast_loss <= _MOST_LOW_CONTRAST_LOSS

    @property
    def fault(self) -> str | None:
        if not (self.loss <= MOST_LOSS and self.shifted_loss <= MOST_SHIFTED_LOSS):
            return (
                f"it would lose about {self.loss:.1f} points, and {self.shifted_loss:.1f} under "
                f"shift, where {MOST_LOSS:g} and {MOST_SHIFTED_LOSS:g} are allowed"
            )
        # If the samples are all of one class, even a model that ignored them would lose nothing.
        if not self.distortion <= _MOST_DISTORTION:
            return f"its error is {self.distortion:.0%} of the difference between samples"
        if not self.odp_change <= _MOST_ODP_CHANGE:
            return f"it moves the ODP score by {self.odp_change:.1f}°"
        return None


def dark_and_glaring(frames: Array) -> tuple[Array, Array]:
    """The same pictures with little contrast, near black and near white."""
    noise = np.random.default_rng(0).normal(0, 1.5, frames.shape)
    dark, glaring = 0.12 * frames + noise, 0.2 * frames + 200 + noise
    return dark.round().clip(0, 255).astype(np.uint8), glaring.round().clip(0, 255).astype(np.uint8)


class Fp32Reference:
    """FP32's answers for samples that nothing was fitted to, as they are and shifted."""

    def __init__(self, bundle: Bundle, frames: Array) -> None:
        # None of these is the shift that widens the ranges.
        changed = shifted(frames[:_SHIFTED_FRAMES], ["shot_noise", "defocus_blur", "contrast"], 2)
        parts = [frames, changed, *dark_and_glaring(frames[:_LOW_CONTRAST_FRAMES])]
        self._frames, self._ends = np.concatenate(parts), np.cumsum([len(p) for p in parts[:-1]])
        self._expected, self._seconds = self._logits(bundle.graph("classifier"))

    def measure(
        self, name: str, graph: Graph, float_layers: int = 0, *, timed: bool = False
    ) -> Agreement:
        (actual, seconds), expected = self._logits(graph), self._expected
        probabilities, chosen = softmax(expected, axis=1), actual.argmax(1)
        # A near-tie that falls the other way costs next to nothing, so this needs few samples.
        losses = 100 * (probabilities.max(1) - probabilities[np.arange(len(chosen)), chosen])
        losses[~np.isfinite(actual).all(1)] = 100
        plain, changed, *_ = np.split(losses, self._ends)
        *_, dark, glaring = np.split(expected_loss(expected, actual), self._ends)
        usual = slice(self._ends[1])
        error, spread = (actual - expected)[usual], expected[usual] - expected[usual].mean(0)
        return Agreement(
            name,
            100 * float((chosen == expected.argmax(1))[: self._ends[0]].mean()),
            float(plain.mean()),
            float(changed.mean()),
            float(max(dark.mean(), glaring.mean())),
            float(np.linalg.norm(error) / np.linalg.norm(spread)),
            self._seconds / seconds if timed else None,
            float_layers,
        )

    def _logits(self, graph: Graph) -> tuple[Array, float]:
        began = time.perf_counter()
        logits = run_all(graph, self._frames, LOGITS)
        return logits - logits.mean(1, keepdims=True), time.perf_counter() - began
