"""The published methods' gate: which frames are worth learning from."""

import numpy as np

from acclimate.adapt.evidence.batch import ServedBatch
from acclimate.adapt.methods import Recipe
from acclimate.bundle.manifest import ODP_DEGREES
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine


def passes_gate(
    batch: ServedBatch, asked: Array, recipe: Recipe, odp_engine: Engine | None
) -> Array:
    """Which of the `asked` frames pass. The ODP engine sees only those that pass the free tests."""
    passes = asked & np.isfinite(batch.entropy)
    if recipe.min_confidence is not None:
        passes &= batch.confidence >= recipe.min_confidence
    if recipe.min_familiarity is not None:
        passes &= batch.familiarity >= recipe.min_familiarity
    if recipe.max_entropy is not None:
        passes &= batch.entropy < recipe.max_entropy
    if odp_engine and recipe.max_odp_degrees is not None and passes.any():
        (degrees,) = odp_engine.run(batch.frames[passes], [ODP_DEGREES])
        passes[passes] = degrees <= recipe.max_odp_degrees
    return passes
