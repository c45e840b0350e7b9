"""How the guard compares a candidate, the served state and the source model."""

import numpy as np
import pytest

from acclimate.adapt.policy.guard import Guard
from tests.adapt.builders import scores


def guard(source, served=None):
    current = np.full(len(source.confidence), served is not None)
    return Guard(1000, 2.0, source, served or source, current)


@pytest.mark.parametrize(
    ("source", "candidate", "verdict"),
    [
        (scores([1], 0.4), scores([2], 0.6), "publish"),
        (scores([1], 0.4), scores([2], 0.42), "hold"),
        (scores([1], 0.1), scores([2], 0.2), "hold"),
        (scores([1, 2], [0.4, 0.5]), scores([1, 2], [0.99, 0.45]), "hold"),
        (scores(range(16), 0.3), scores(range(16), 0.25), "publish"),
        (scores(range(16), 0.5), scores(range(16), 0.3), "hold"),
        (scores([7] * 16, 0.9), scores(range(16), 0.3), "publish"),  # the source is sure, and wrong
        (scores(range(16), 0.1), scores([7] * 12 + [1, 2, 3, 4], 1.0), "reset"),
    ],
)
def test_a_candidate_is_judged_against_the_source(source, candidate, verdict):
    assert guard(source).judge_candidate(candidate).verdict == verdict


def test_with_few_classes_spreading_the_answers_earns_nothing():
    source = scores([0] * 14 + [1] * 2, 0.8)
    few = Guard(2, 2.0, source, source, np.zeros(16, bool))
    assert few.judge_candidate(scores([0, 1] * 8, 0.78)).verdict == "hold"
    assert few.judge_candidate(scores([0] * 14 + [1] * 2, 0.82)).verdict == "publish"


def test_the_served_state_is_judged_too_and_is_a_rival():
    source = scores([1], 0.5)
    assert guard(source).judge_served() is None
    assert guard(source, scores([1], 0.6)).judge_served() is None
    assert guard(source, scores([2], 0.4)).judge_served().verdict == "roll back"
    assert guard(scores(range(16), 0.1), scores([3] * 16, 1.0)).judge_served().verdict == "reset"
    action = guard(source, scores([1], 0.9)).judge_candidate(scores([1], 0.7))
    assert action == (
        "hold",
        "the candidate scores 0.70 on one scene, against 0.90 for the served state",
    )
