"""Finds how much of a model can run in INT8, and refuses a precision that costs accuracy."""

import itertools
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import get_args

import numpy as np

from acclimate.bundle.calibration import Int8, Int8Form
from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import FEATURES, LOGITS, ODP_DEGREES, PRUNED_FEATURES
from acclimate.calibration.agreement import Agreement, Fp32Reference, dark_and_glaring
from acclimate.calibration.samples import run_all, shifted
from acclimate.errors import CalibrationError
from acclimate.graph.quantization import Form, Int8Graph, Ranges, quantizable_layers, ranged_values
from acclimate.graph.structure import Array, Graph, Node, Port
from acclimate.runtime.engines.availability import NO_ONNX_RUNTIME, has_onnx_runtime
from acclimate.runtime.engines.choice import open_on_cpu
from acclimate.runtime.engines.graphs import in_half_precision, unfolded_weights
from acclimate.runtime.engines.self_check import ODP_FLOOR, expected_outputs, relative_difference

_FLOAT_SHARES = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2)
# Past this, it is better to keep INT8's speed by day, and leave dark frames to floating point.
_MOST_FLOAT_FOR_LOW_CONTRAST = 1 / 8
_RANGE_FRAMES, _RANKING_FRAMES, _ODP_FRAMES = 64, 4, 16

_log = logging.getLogger(__name__)


def check_fp16(bundle: Bundle, frames: Array) -> Agreement:
    _require_onnx_runtime("FP16")
    graph = in_half_precision(bundle.graph("classifier"))
    agreement = Fp32Reference(bundle, frames).measure("FP16", graph)
    if agreement.fault:
        raise CalibrationError(
            f"FP16 is refused: {agreement.fault}. On a GPU, serve with --precision fp32"
        )
    return agreement


def calibrate_int8(bundle: Bundle, frames: Array) -> tuple[Int8, list[Agreement]]:
    _require_onnx_runtime("INT8")
    fitted, held_out = np.split(frames, [min(_RANGE_FRAMES, len(frames) // 2)])
    odp = None if bundle.manifest.why_no_pruned_model else bundle.graph("odp")
    _log.info("Taking activation ranges from %d samples", len(fitted))
    ranges = _ranges(bundle.graph("classifier"), fitted) | (_ranges(odp, fitted) if odp else {})
    search, forms, agreements = LayerSearch(bundle, ranges, fitted, held_out), {}, []
    for form in get_args(Form):
        layers, agreement = search.most_layers(form)
        tolerance = _classifier_tolerance(bundle, search.quantized(layers, form))
        if odp and not agreement.fault:
            layers |= _pruned_twins(odp, layers)
            quantized = Int8Graph(odp, ranges, layers, form, unfolded_weights(bundle)).graph
            before, after = (
                run_all(graph, held_out[:_ODP_FRAMES], ODP_DEGREES) for graph in (odp, quantized)
            )
            agreement = replace(agreement, odp_change=float(np.median(np.abs(after - before))))
            tolerance = max(tolerance, _odp_tolerance(bundle, quantized))
        if not agreement.fault:
            forms[form] = Int8Form(layers=tuple(sorted(layers)), tolerance=0.02 + 1.5 * tolerance)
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


class LayerSearch:
    """Leaves more and more of the most sensitive layers in float, until the rest agrees."""

    def __init__(self, bundle: Bundle, ranges: Ranges, fitted: Array, held_out: Array) -> None:
        self._graph, self._unfolded = bundle.graph("classifier"), unfolded_weights(bundle)
        self._ranges, self._frames = ranges, fitted[:_RANKING_FRAMES]
        self._reference = Fp32Reference(bundle, held_out)
        self._layers = [node.output for node in _layers_before_the_head(self._graph)]

    def quantized(self, layers: Collection[str], form: Form) -> Int8Graph:
        return Int8Graph(self._graph, self._ranges, layers, form, self._unfolded)

    def most_layers(self, form: Form) -> tuple[set[str], Agreement]:
        name = "INT8 for CPUs" if form == "cpu" else "INT8 for TensorRT"
        total, passed = len(self._layers), None
        for count in sorted({round(share * total) for share in _FLOAT_SHARES}):
            if passed and count > round(_MOST_FLOAT_FOR_LOW_CONTRAST * total):
                return passed
            layers = set(self._most_sensitive_first[count:] if count else self._layers)
            _log.info("Checking %s, with %d of %d layers in float", name, count, total)
            graph = self.quantized(layers, form).graph
            agreement = self._reference.measure(name, graph, count, timed=form == "cpu")
            if not agreement.fault and agreement.suits_low_contrast:
                return layers, agreement
            passed = passed or (None if agreement.fault else (layers, agreement))
        return passed or (layers, agreement)

    @cached_property
    def _most_sensitive_first(self) -> list[str]:
        _log.info("Ranking %d layers by the harm that INT8 does to them", len(self._layers))
        noisy = shifted(self._frames, ["gaussian_noise", "fog"], 2)
        frames = np.concatenate([self._frames, noisy, *dark_and_glaring(self._frames)])

        def logits(layers: list[str]) -> Array:
            return run_all(self.quantized(layers, "cpu").graph, frames, LOGITS)

        exact = logits([])
        return sorted(self._layers, key=lambda layer: -np.square(logits([layer]) - exact).sum())


def _require_onnx_runtime(precision: str) -> None:
    if not has_onnx_runtime():
        raise CalibrationError(f"{precision} can't be checked, as {NO_ONNX_RUNTIME}")


def _layers_before_the_head(graph: Graph) -> list[Node]:
    """The head's rounding would go straight into the confidence."""
    layers = quantizable_layers(graph)
    feeding = graph.upstream(node.inputs[0] for node in layers)
    return [node for node in layers if node in feeding]


def _ranges(graph: Graph, frames: Array) -> dict[str, tuple[float, float]]:
    """The extremes of the median frame, as it is or under noise.

    The extremes over all frames would spend most of the 256 steps on a few outliers.
    """
    names, graph = sorted(ranged_values(graph)), graph.copy()
    one_value = graph.constant("extremes/shape", np.array([1]))
    graph.outputs = []
    for name, op in itertools.product(names, ("ReduceMin", "ReduceMax")):
        extreme = graph.add(op, [name], f"{name}/{op}", keepdims=0)
        graph.outputs.append(
            Port(graph.add("Reshape", [extreme, one_value], f"{extreme}/1"), "float32")
        )
    outputs = [port.name for port in graph.outputs]

    def medians(some: Array) -> dict[str, Array]:
        with open_on_cpu(graph.trimmed()) as engine:
            extremes = [engine.run(frame[None], outputs) for frame in some]
        return dict(zip(names, np.median(extremes, axis=0).reshape(-1, 2), strict=True))

    plain, noisy = medians(frames), medians(shifted(frames[:16], ["gaussian_noise"], 3))
    return {
        name: (float(min(low, noisy[name][0], 0)), float(max(high, noisy[name][1], 0)))
        for name, (low, high) in plain.items()
    }


def _pruned_twins(odp: Graph, layers: Collection[str]) -> set[str]:
    """The pruned network's layers whose originals are among `layers`."""
    pruned = set(odp.upstream([PRUNED_FEATURES])).difference(odp.upstream([FEATURES]))
    return {
        node.output
        for node in quantizable_layers(odp)
        if node in pruned and node.output.removeprefix("pruned/").removesuffix("/compact") in layers
    }


def _classifier_tolerance(bundle: Bundle, int8: Int8Graph) -> float:
    """What the self-check shows here. The machine that serves may show a little more."""
    reference = bundle.reference
    perturbed = int8.engine_weights(bundle.engine_weights(reference.perturbed_state))
    graphs = int8.graph, int8.graph.with_constants(perturbed)
    return max(
        relative_difference(run_all(graph, reference.frames, name), values)
        for graph, expected in zip(graphs, expected_outputs(reference), strict=True)
        for name, values in expected.items()
    )


def _odp_tolerance(bundle: Bundle, odp: Graph) -> float:
    frames, expected = bundle.reference.frames, bundle.reference.odp_degrees
    assert expected is not None
    return relative_difference(run_all(odp, frames, ODP_DEGREES), expected, ODP_FLOOR)
