"""Finds how much of a model can run in INT8, and refuses a precision that costs accuracy."""

import logging
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import torch
from scipy.special import softmax

from acclimate.bundle.calibration import Int8, Int8Form
from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import FEATURES, LOGITS, ODP_DEGREES, PRUNED_FEATURES
from acclimate.calibration.samples import run_all, shifted
from acclimate.errors import CalibrationError
from acclimate.export.head import last_linear_nodes
from acclimate.graph.program import Program
from acclimate.graph.quantization import Form, Int8Graph, Ranges, quantizable_layers, ranged_values
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.engines.graphs import in_half_precision
from acclimate.runtime.engines.self_check import ODP_FLOOR, relative_difference

# In points of accuracy.
MOST_LOSS, MOST_SHIFTED_LOSS = 1.0, 2.0
_MOST_DISTORTION = 0.3
_MOST_ODP_CHANGE = 2.0  # degrees, for the median frame
_FLOAT_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
_RANGE_FRAMES, _SHIFTED_FRAMES, _RANKING_FRAMES = 64, 96, 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agreement:
    """With FP32, on held-out samples."""

    name: str
    same_class: float  # percent
    loss: float  # the accuracy that FP32 expects to lose by taking this one's answers, in points
    shifted_loss: float
    distortion: float  # the error in the logits, against how much they differ between samples
    speed: float | None  # against FP32 on this CPU; None for a GPU's graph
    float_layers: int = 0
    odp_change: float = 0.0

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


class Yardstick:
    """FP32's answers for samples that nothing was fitted to, as they are and shifted."""

    def __init__(self, bundle: Bundle, frames: Array) -> None:
        # None of these is the shift that widens the ranges.
        changed = shifted(frames[:_SHIFTED_FRAMES], ["shot_noise", "defocus_blur", "contrast"], 2)
        self._frames, self._unshifted = np.concatenate([frames, changed]), len(frames)
        self._expected, self._seconds = self._logits(bundle.graph("classifier"))

    def measure(
        self, name: str, graph: Graph, float_layers: int = 0, *, timed: bool = False
    ) -> Agreement:
        actual, seconds = self._logits(graph)
        expected, chosen = softmax(self._expected, axis=1), actual.argmax(1)
        # A near-tie that falls the other way costs next to nothing, so this needs few samples.
        losses = 100 * (expected.max(1) - expected[np.arange(len(chosen)), chosen])
        losses[~np.isfinite(actual).all(1)] = 100
        error, spread = actual - self._expected, self._expected - self._expected.mean(0)
        same = chosen == expected.argmax(1)
        return Agreement(
            name,
            100 * float(same[: self._unshifted].mean()),
            float(losses[: self._unshifted].mean()),
            float(losses[self._unshifted :].mean()),
            float(np.linalg.norm(error) / np.linalg.norm(spread)),
            self._seconds / seconds if timed else None,
            float_layers,
        )

    def _logits(self, graph: Graph) -> tuple[Array, float]:
        began = time.perf_counter()
        logits = run_all(graph, self._frames, LOGITS)
        return logits - logits.mean(1, keepdims=True), time.perf_counter() - began


def check_fp16(bundle: Bundle, frames: Array) -> Agreement:
    graph = in_half_precision(bundle.graph("classifier"))
    agreement = Yardstick(bundle, frames).measure("FP16", graph)
    if agreement.fault:
        raise CalibrationError(
            f"FP16 is refused: {agreement.fault}. On a GPU, serve with --precision fp32"
        )
    return agreement


def calibrate_int8(bundle: Bundle, frames: Array) -> tuple[Int8, list[Agreement]]:
    fitted, held_out = np.split(frames, [min(_RANGE_FRAMES, len(frames) // 2)])
    classifier, odp = bundle.graph("classifier"), bundle.graph("odp")
    _log.info("Taking activation ranges from %d samples", len(fitted))
    ranges = _ranges(classifier, [LOGITS], fitted) | _ranges(odp, [PRUNED_FEATURES], fitted)
    yardstick, forms, agreements = Yardstick(bundle, held_out), {}, []
    degrees = run_all(odp, held_out[:16], ODP_DEGREES)
    for form in get_args(Form):
        layers, agreement = _most_layers(classifier, ranges, form, yardstick, fitted)
        if not agreement.fault:
            layers |= _pruned_twins(odp, layers)
            odp_graph = Int8Graph(odp, ranges, layers, form).graph
            change = np.median(np.abs(run_all(odp_graph, held_out[:16], ODP_DEGREES) - degrees))
            agreement = replace(agreement, odp_change=float(change))
        if not agreement.fault:
            tolerance = _tolerance(bundle, Int8Graph(classifier, ranges, layers, form), odp_graph)
            forms[form] = Int8Form(layers=tuple(sorted(layers)), tolerance=tolerance)
        agreements.append(agreement)
    if not forms:
        faults = "; ".join(
            f"as {a.name} with {a.float_layers} layers in float, {a.fault}" for a in agreements
        )
        raise CalibrationError(
            f"INT8 is refused: {faults}. Serve this model in FP32, or in FP16 on a GPU: "
            "calibrate it without --precision int8"
        )
    return Int8(ranges=ranges, forms=forms), agreements


def _ranges(graph: Graph, outputs: list[str], frames: Array) -> dict[str, tuple[float, float]]:
    """The extremes of the median frame, as it is or under noise.

    The extremes over all frames would spend most of the 256 steps on a few outliers.
    """
    program, wanted = Program(graph, outputs, fusion=None), ranged_values(graph)

    def medians(some: Array) -> dict[str, Array]:
        extremes = defaultdict(list)

        def observe(name: str, value: torch.Tensor) -> None:
            if name in wanted:
                extremes[name].append((float(value.min()), float(value.max())))

        for frame in some:
            program(torch.from_numpy(frame[None]), observe=observe)
        return {name: np.median(pairs, axis=0) for name, pairs in extremes.items()}

    plain, noisy = medians(frames), medians(shifted(frames[:16], ["gaussian_noise"], 3))
    return {
        name: (float(min(low, noisy[name][0], 0)), float(max(high, noisy[name][1], 0)))
        for name, (low, high) in plain.items()
    }


def _most_layers(
    graph: Graph, ranges: Ranges, form: Form, yardstick: Yardstick, frames: Array
) -> tuple[set[str], Agreement]:
    """Leaves more and more of the most sensitive layers in float, until the rest agrees."""
    head = last_linear_nodes(graph)  # its rounding would go straight into the confidence
    layers = [node.output for node in quantizable_layers(graph) if node not in head]
    name = "INT8 for CPUs" if form == "cpu" else "INT8 for TensorRT"
    for attempt, count in enumerate(
        sorted({round(share * len(layers)) for share in _FLOAT_SHARES})
    ):
        if attempt == 1:
            _log.info("Ranking %d layers by the harm that INT8 does to them", len(layers))
            layers = _most_sensitive_first(graph, ranges, layers, form, frames[:_RANKING_FRAMES])
        _log.info("Checking %s, with %d of %d layers in float", name, count, len(layers))
        quantized = Int8Graph(graph, ranges, layers[count:], form).graph
        agreement = yardstick.measure(name, quantized, count, timed=form == "cpu")
        if not agreement.fault:
            break
    return set(layers[count:]), agreement


def _most_sensitive_first(
    graph: Graph, ranges: Ranges, layers: list[str], form: Form, frames: Array
) -> list[str]:
    frames = np.concatenate([frames, shifted(frames, ["gaussian_noise", "fog"], 2)])

    def logits(quantized: list[str]) -> Array:
        return run_all(Int8Graph(graph, ranges, quantized, form).graph, frames, LOGITS)

    exact = logits([])
    return sorted(layers, key=lambda layer: -np.square(logits([layer]) - exact).sum())


def _pruned_twins(odp: Graph, layers: Collection[str]) -> set[str]:
    """The pruned network's layers whose originals are among `layers`."""
    pruned = set(odp.upstream([PRUNED_FEATURES])).difference(odp.upstream([FEATURES]))
    return {
        node.output
        for node in quantizable_layers(odp)
        if node in pruned and node.output.removeprefix("pruned/").removesuffix("/compact") in layers
    }


def _tolerance(bundle: Bundle, classifier: Int8Graph, odp: Graph) -> float:
    """For the self-check on the machine that serves: a little more than what it shows here."""
    reference = bundle.reference
    perturbed = classifier.engine_weights(bundle.engine_weights(reference.perturbed_state))
    checks = (
        (classifier.graph, LOGITS, reference.logits, 1e-6),
        (classifier.graph.with_constants(perturbed), LOGITS, reference.perturbed_logits, 1e-6),
        (odp, ODP_DEGREES, reference.odp_degrees, ODP_FLOOR),
    )
    return 0.02 + 1.5 * max(
        relative_difference(run_all(graph, reference.frames, output), expected, floor)
        for graph, output, expected, floor in checks
    )
