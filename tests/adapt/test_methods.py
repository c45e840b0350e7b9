"""Methods by name, and their options."""

import math

import pytest

from acclimate.bundle.calibration import Calibration, Gates
from acclimate.errors import InputError
from tests.adapt.builders import manifest, recipe, recipe_for_model


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("mota", {}, "choose from auto, none, motta"),
        ("sar", {"odp": False}, "no odp option"),
        ("motta", {"knl": False}, "no knl option"),
        ("none", {"learning_rate": 0.1}, "no learning rate option"),
        ("motta", {"learning_rate": math.nan}, "positive"),
        ("motta", {"budget": 0.5}, "no budget option"),
        ("auto", {"budget": 1.5}, "at most 1"),
        ("auto", {"buffer_size": 8}, "no buffer size option"),
        ("motta", {"update_every": 0}, "positive"),
        ("motta", {"buffer_size": 1}, "2 frames or more"),
    ],
)
def test_options_are_never_dropped_in_silence(bundle, method, options, message):
    with pytest.raises(InputError, match=message):
        recipe(bundle, method, **options)


def test_auto_takes_the_calibrated_gate_unless_told_not_to():
    gates = Gates(score="confidence", sample_scores=(), min_score=0.4, max_odp_degrees=9)
    model = manifest(calibration=Calibration(gates=gates))
    auto = recipe_for_model("auto", model)
    assert (auto.min_familiarity, auto.max_odp_degrees) == (0.4, None)
    assert recipe_for_model("auto", model, confidence_gate=False).min_familiarity is None
