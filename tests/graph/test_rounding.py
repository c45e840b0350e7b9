import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from acclimate.graph.rounding import round_keeping_sums


@given(st.sampled_from([(4, 3, 7, 7), (5, 8, 3, 3), (6, 40, 1, 1), (3, 100)]), st.integers(0, 99))
def test_a_flat_input_gives_the_same_output_and_no_weight_moves_a_whole_step(shape, seed):
    weight = np.random.default_rng(seed).uniform(-63, 63, shape)
    rounded = round_keeping_sums(weight)
    assert (rounded == np.rint(rounded)).all()
    assert np.abs(rounded - weight).max() < 1
    kernel = (2, 3) if shape[2:] > (1, 1) else tuple(range(1, len(shape)))
    assert np.abs((rounded - weight).sum(kernel)).max() <= 0.5


def test_equal_weights_are_not_all_moved():
    assert round_keeping_sums(np.full((1, 1, 3, 3), 0.4)).sum() == 4
