"""Whether the picture differs from what the model was trained on, without that data."""

import math
from collections.abc import Sequence

import numpy as np

from acclimate.adapt.evidence.appearance import CONDITIONS_SPREAD, USUAL_CONDITIONS
from acclimate.adapt.evidence.scenes import VARIED_SCENES
from acclimate.adapt.evidence.scores import SourceScores
from acclimate.graph.structure import Array

# Each limit has a part for how clean data sets differ, and one for how one scene differs.
_STATISTICS_LIMIT = 0.15, 0.33
_CONDITIONS_LIMIT = 0.8, 2.4
# Uncertainty is 0 for certainty, and 1 for a guess among all classes.
_MOST_CLEAN_UNCERTAINTY, _SUPPORTING_UNCERTAINTY = 0.4, 0.45


def shift_level(source: SourceScores, conditions: Sequence[Array], class_count: int) -> float:
    """Over 1 for a shift. `conditions` are those of the scenes that were scored."""

    def limit(between_sets: float, between_scenes: float) -> float:
        return math.hypot(between_sets, between_scenes / math.sqrt(len(conditions)))

    uncertainty = float(1 - source.scores.confidence.mean()) / (1 - 1 / class_count)
    if source.statistics_distance is not None:
        # Unshifted strays dilute the statistics. On a few scenes, uncertainty says too little.
        is_varied = len(conditions) >= VARIED_SCENES
        weight = max(1, uncertainty / _SUPPORTING_UNCERTAINTY) if is_varied else 1
        return weight * source.statistics_distance / limit(*_STATISTICS_LIMIT)
    # Without BatchNorm a model keeps no record of its data, so photographs stand in for it.
    unusual = np.abs((np.mean(conditions, axis=0) - USUAL_CONDITIONS) / CONDITIONS_SPREAD).max()
    return max(float(unusual) / limit(*_CONDITIONS_LIMIT), uncertainty / _MOST_CLEAN_UNCERTAINTY)
