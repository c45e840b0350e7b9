"""What a state's answers say of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate.adapt.evidence.scores import class_concentration, nuclear_norm
from tests.adapt.builders import scores


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(0.2, 1)), min_size=1, max_size=16))
def test_the_nuclear_norm_agrees_with_an_svd(answers):
    answers, matrix = scores(*zip(*answers, strict=True)), np.zeros((len(answers), 5))
    matrix[np.arange(len(matrix)), answers.class_index] = answers.confidence
    most = np.sqrt(len(matrix) * min(len(matrix), 5))
    assert nuclear_norm(answers, 5) == pytest.approx(np.linalg.norm(matrix, "nuc") / most)
    assert nuclear_norm(answers, 5) <= 1 + 1e-9


@pytest.mark.parametrize("classes", [2, 10, 1000])
def test_class_concentration_means_the_same_for_any_class_count(classes):
    assert class_concentration(np.zeros(64, int), classes) == 1
    assert (
        class_concentration(np.random.default_rng(0).integers(classes, size=2000), classes) < 0.01
    )
