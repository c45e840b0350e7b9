"""Proves an engine against the PyTorch outputs that are stored in the bundle."""

import numpy as np

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import LOGITS, ODP_DEGREES
from acclimate.errors import EngineError
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine

# The largest difference allowed, as a share of the largest expected value.
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
# A score near zero is a difference of large angles, and no more exact than they are.
ODP_FLOOR = 10


def check_classifier(
    engine: Engine, bundle: Bundle, tolerance: float = TOLERANCES["fp32"], *, refreshes: bool = True
) -> None:
    """As built, refreshed to another norm state, and refreshed back to the source."""
    reference = bundle.reference

    def check(when: str, expected: Array) -> None:
        (logits,) = engine.run(reference.frames, [LOGITS])
        check_outputs(f"its logits {when}", logits, expected, tolerance)

    check("as built", reference.logits)
    if refreshes:
        engine.refresh(bundle.engine_weights(reference.perturbed_state))
        check("after a refresh", reference.perturbed_logits)
        engine.refresh(bundle.source_engine_weights)
        check("after a refresh back to the source", reference.logits)


def check_odp(engine: Engine, bundle: Bundle, tolerance: float = TOLERANCES["fp32"]) -> None:
    (degrees,) = engine.run(bundle.reference.frames, [ODP_DEGREES])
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
