"""What a calibration makes of logits: an honest confidence, and whether a frame is unknown."""

import math

import numpy as np

from acclimate.bundle.calibration import Calibration, StrayScore
from acclimate.errors import InputError
from acclimate.graph.structure import Array


def tempered_confidence(logits: Array, temperature: float) -> Array:
    below_top = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(1 / np.exp(below_top / temperature).sum(axis=1))


def familiarity(logits: Array, confidence: Array, score: StrayScore) -> Array:
    """`confidence` is the untempered one."""
    return confidence if score == "confidence" else logits.max(axis=1) - np.log(confidence)


def unknown_threshold(calibration: Calibration | None, false_alarm_rate: float) -> float:
    """A new frame like the samples scores under it with at most that chance."""
    if not 0 < false_alarm_rate < 1:
        raise InputError(f"the false-alarm rate must lie between 0 and 1, not {false_alarm_rate}")
    if calibration is None:
        raise InputError("marking frames as unknown needs a calibrated bundle: acclimate calibrate")
    scores = calibration.gates.sample_scores
    if not (rank := math.floor(false_alarm_rate * (len(scores) + 1))):
        least = math.ceil(1e4 / (len(scores) + 1)) / 1e4
        raise InputError(
            f"the bundle's {len(scores)} samples support a false-alarm rate of {least:g} or more"
        )
    return scores[rank - 1]
