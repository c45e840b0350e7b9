"""Operators that sum up, or choose from, the elements along some axes."""

from collections.abc import Callable

from torch import Tensor

from acclimate.graph.operators.attributes import Ints


def reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if noop_with_empty_axes and not axes:
            # Each element is reduced alone, so a norm still drops its sign.
            return reduce(x[None], dim=(0,), keepdim=False)
        return reduce(x, dim=tuple(axes or range(x.ndim)), keepdim=bool(keepdims))

    return operator


def product(x: Tensor, dim: Ints, keepdim: bool) -> Tensor:
    """PyTorch's takes one axis at a time."""
    for axis in sorted((axis % x.ndim for axis in dim), reverse=True):
        x = x.prod(axis, keepdim)
    return x


def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


def cumulative_sum(
    x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    x = x.flip(axis) if reverse else x
    if exclusive:
        x = x.roll(1, axis)
        x.select(axis, 0).zero_()
    sums = x.cumsum(axis, dtype=x.dtype)
    return sums.flip(axis) if reverse else sums
