"""A temperature that makes confidence mean accuracy, and how well it holds under adaptation."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from acclimate.bench.metrics import calibration_error
from acclimate.bundle.folder import Bundle
from acclimate.calibration.samples import shifted
from acclimate.classifier import Classifier
from acclimate.graph.structure import Array
from acclimate.runtime.scoring import tempered_confidence

_LARGEST_FACTOR = 20


@dataclass(frozen=True)
class Reliability:
    name: str
    confidence: Array
    correct: Array

    @property
    def calibration_error(self) -> float:
        """In percent."""
        return 100 * (calibration_error(self.confidence, self.correct) or 0)


def fit_temperature(logits: Array, labels: Array) -> float:
    rows = np.arange(len(labels))
    rivals = np.where(labels[:, None] == np.arange(logits.shape[1]), -np.inf, logits).argmax(1)
    # One imagined mistake, or samples that are all right would call for certainty.
    doubt = 1 / (len(labels) + 2)

    def surprise(log_temperature: float) -> float:
        log_p = log_softmax(logits / np.exp(log_temperature), axis=1)
        return -float(((1 - doubt) * log_p[rows, labels] + doubt * log_p[rows, rivals]).mean())

    limit = np.log(_LARGEST_FACTOR)
    return float(np.exp(minimize_scalar(surprise, bounds=(-limit, limit), method="bounded").x))


def on_samples(logits: Array, labels: Array, temperature: float) -> list[Reliability]:
    correct = logits.argmax(1) == labels
    return [
        Reliability("Samples, raw", tempered_confidence(logits, 1), correct),
        Reliability("Samples", tempered_confidence(logits, temperature), correct),
    ]


def under_shift(bundle: Bundle, frames: Array, labels: Array) -> list[Reliability]:
    """One noisy stream, served as `run` would serve it on a CPU."""
    stream, results = shifted(frames, ["shot_noise"], 3), []
    for name, method in (("Noisy samples, frozen", "none"), ("Noisy samples, auto", "auto")):
        with Classifier(bundle, method=method, engine="onnxruntime", lockstep=True) as classifier:
            predictions = classifier.predict_prepared(stream)
        answers = [(p.confidence, p.class_index) if p else (0, -1) for p in predictions]
        confidence, classes = np.array(answers).T
        results.append(Reliability(name, confidence, classes == labels))
    return results
