"""Operators that reshape a tensor, or pick and place its elements."""

import math
from typing import Literal

import torch
from torch import Tensor

from acclimate.graph.operators.attributes import Ints


def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[i] if not (n or allowzero) else n for i, n in enumerate(shape)])


def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def strided_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes, steps = axes or list(range(len(starts))), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        # Going backwards from before the first element, ONNX takes that one and Python none.
        picked = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        ascending = (picked if step > 0 else picked[::-1]) or range(0)
        x = x[
            (slice(None),) * (axis % x.ndim) + (slice(ascending.start, ascending.stop, abs(step)),)
        ]
        x = x if step > 0 else x.flip(axis)
    return x


def split(
    x: Tensor, sizes: Ints | None = None, *, axis: int = 0, num_outputs: int = 1
) -> tuple[Tensor, ...]:
    return tuple(x.split(sizes or math.ceil(x.shape[axis] / num_outputs), axis))


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.flatten() % x.shape[axis])
    return picked.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, indices.long() % x.shape[axis])


def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [
        torch.arange(size, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batch, *indices.unbind(-1))]


def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Literal["none", "add"] = "none"
) -> Tensor:
    return x.index_put(indices.unbind(-1), updates, accumulate=reduction == "add")
