"""Rounds weights so that they give a flat input nearly the same output as before.

A dark or washed-out frame is a large constant plus a small picture. An edge filter sums to zero
and so ignores the constant, but rounded weight by weight it no longer does, and the error swamps
the picture. The remedy is that of SQuant (Guo et al., 2022).
"""

import numpy as np

from acclimate.graph.structure import Array


def round_keeping_sums(weight: Array) -> Array:
    """Each kernel keeps its sum to within a half or, with no kernels, each output channel does.

    The weights that go the other way are those nearest to a tie. Output channels come first.
    """
    kernel_size = int(np.prod(weight.shape[2:]))
    groups = weight.reshape(-1, kernel_size if kernel_size > 1 else weight[0].size)
    rounded = np.rint(groups)
    errors = groups - rounded
    missing = np.rint(errors.sum(1, keepdims=True))
    direction = np.sign(missing)
    moves = np.empty_like(rounded)
    counted = direction * (np.arange(groups.shape[1]) < np.abs(missing))
    np.put_along_axis(moves, np.argsort(-direction * errors, axis=1), counted, axis=1)
    return np.asarray(rounded + moves).reshape(weight.shape)
