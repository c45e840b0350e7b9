"""Proves an engine against the PyTorch outputs that are stored in the bundle."""

from collections.abc import Mapping

import numpy as np

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import (
    CLASS_INDEX,
    CONFIDENCE,
    FEATURES,
    LOGITS,
    ODP_DEGREES,
)
from acclimate.bundle.reference import Reference
from acclimate.errors import EngineError
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine
from acclimate.runtime.engines.table import TableEngine
from acclimate.runtime.scoring import tempered_confidence

Outputs = Mapping[str, Array]

# The largest difference allowed, as a share of the largest expected value.
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
# A score near zero is a difference of large angles, and no more exact than they are.
ODP_FLOOR = 10
_LEAST_RESPONSE = 0.5


def expected_outputs(reference: Reference) -> tuple[Outputs, Outputs]:
    """The source model's, and the perturbed state's."""
    source, perturbed = {LOGITS: reference.logits}, {LOGITS: reference.perturbed_logits}
    if reference.features is not None and reference.perturbed_features is not None:
        source[FEATURES], perturbed[FEATURES] = reference.features, reference.perturbed_features
    return source, perturbed


def check_classifier(
    engine: Engine, bundle: Bundle, tolerance: float = TOLERANCES["fp32"], *, refreshes: bool = True
) -> None:
    """As built, refreshed to another norm state, and refreshed back to the source."""
    reference = bundle.reference
    source, perturbed = expected_outputs(reference)
    names = [*source, CLASS_INDEX, CONFIDENCE]

    def checked(when: str, expected: Outputs) -> Outputs:
        actual = dict(zip(names, engine.run(reference.frames, names), strict=True))
        _check_all(when, actual, expected, tolerance)
        return actual

    as_built = checked("as built", source)
    if refreshes:
        engine.refresh(bundle.engine_weights(reference.perturbed_state))
        refreshed = checked("after a refresh", perturbed)
        _check_response("a refresh", as_built, refreshed, source, perturbed)
        engine.refresh(bundle.source_engine_weights)
        restored = checked("after a refresh back to the source", source)
        _check_response("a refresh back to the source", refreshed, restored, perturbed, source)


def check_table(table: TableEngine, bundle: Bundle, tolerance: float) -> None:
    """On one batch whose frames take turns between two norm states."""
    reference = bundle.reference
    source, perturbed = expected_outputs(reference)
    names = [*source, CLASS_INDEX, CONFIDENCE]
    states = [bundle.source_state, reference.perturbed_state] * len(reference.frames)
    results = table.run(reference.frames.repeat(2, axis=0), names, states)
    first, second = (
        {name: values[start::2] for name, values in zip(names, results, strict=True)}
        for start in (0, 1)
    )
    _check_all("for the source's row", first, source, tolerance)
    _check_all("for another row", second, perturbed, tolerance)
    _check_response("another row", first, second, source, perturbed)


def _check_all(when: str, actual: Outputs, expected: Outputs, tolerance: float) -> None:
    for name, values in expected.items():
        check_outputs(f"its {name} {when}", actual[name], values, tolerance)
    logits = actual[LOGITS]
    chosen = np.take_along_axis(logits, actual[CLASS_INDEX][:, None] % logits.shape[1], axis=1)
    check_outputs(f"the logits of its classes {when}", chosen[:, 0], logits.max(1))
    check_outputs(f"its confidences {when}", actual[CONFIDENCE], tempered_confidence(logits, 1))


def _check_response(
    cause: str, before: Outputs, after: Outputs, expected_before: Outputs, expected_after: Outputs
) -> None:
    """A tolerance wide enough for FP16 or INT8 may also pass weights that never changed.

    So the outputs must move as PyTorch's do. Rounding averages out of that measure.
    """
    name = FEATURES if FEATURES in expected_before else LOGITS
    moved = (after[name] - before[name]).ravel()
    expected = (expected_after[name] - expected_before[name]).ravel()
    if not expected.any():
        return
    response = moved @ expected / (expected @ expected)
    rounding = np.linalg.norm(before[name] - expected_before[name])
    if not moved.any() or (response < _LEAST_RESPONSE and rounding < np.linalg.norm(expected)):
        raise EngineError(f"{cause} moves its {name} only {response:.0%} as far as PyTorch's")


def check_odp(engine: Engine, bundle: Bundle, tolerance: float = TOLERANCES["fp32"]) -> None:
    (degrees,) = engine.run(bundle.reference.frames, [ODP_DEGREES])
    assert bundle.reference.odp_degrees is not None
    check_outputs("its ODP scores", degrees, bundle.reference.odp_degrees, tolerance, ODP_FLOOR)


def check_outputs(
    what: str,
    actual: Array,
    expected: Array,
    tolerance: float = TOLERANCES["fp32"],
    floor: float = 1e-6,
) -> None:
    if actual.shape != expected.shape:
        raise EngineError(f"{what} have shape {actual.shape}, not {expected.shape}")
    if not np.isfinite(actual).all():
        raise EngineError(f"{what} are not finite")
    difference = relative_difference(actual, expected, floor)
    if difference > tolerance:
        raise EngineError(
            f"{what} differ from PyTorch's by {difference:.2g} of their size, "
            f"and {tolerance:.2g} is allowed"
        )


def relative_difference(actual: Array, expected: Array, floor: float = 1e-6) -> float:
    return float(np.abs(actual - expected).max() / max(np.abs(expected).max(), floor))
