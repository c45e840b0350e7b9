"""Padding, and the operators that slide a window over a picture: convolutions and pools."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor

from acclimate.graph.operators.attributes import Ints

# One number for each spatial axis, of which PyTorch has three at most.
PerAxis = Annotated[list[int], Meta(min_length=1, max_length=3)]
AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

_CONVOLUTIONS: tuple[Callable[..., Tensor], ...] = (F.conv1d, F.conv2d, F.conv3d)
_MAX_POOLS: tuple[Callable[..., Tensor], ...] = (
    torch.max_pool1d,
    torch.max_pool2d,
    torch.max_pool3d,
)
_AVERAGE_POOLS: tuple[Callable[..., Tensor], ...] = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)
_PAD_MODES = {"edge": "replicate", "reflect": "reflect", "wrap": "circular"}


def pad(
    x: Tensor,
    pads: Ints,
    value: float | list[float] | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Tensor:
    axes = [axis % x.ndim for axis in axes or range(x.ndim)]
    ends = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    by_axis = {axis: (begin, end) for axis, begin, end in ends if begin or end}
    if not by_axis:
        return x
    first = min(by_axis)
    sides = [
        side for axis in range(x.ndim - 1, first - 1, -1) for side in by_axis.get(axis, (0, 0))
    ]
    if mode == "constant":
        return F.pad(x, sides, value=value[0] if isinstance(value, list) else value)
    if 1 <= first <= 2 and x.ndim - first <= 3:
        return F.pad(x, sides, _PAD_MODES[mode])
    # In these modes PyTorch pads only the spatial axes.
    for axis, both in by_axis.items():
        rows = x.movedim(axis, -1)
        padded = F.pad(rows.reshape(-1, rows.shape[-1]), both, _PAD_MODES[mode])
        x = padded.reshape(*rows.shape[:-1], -1).movedim(-1, axis)
    return x


def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel_shape: PerAxis | None = None,  # the weight has it too
    strides: PerAxis | None = None,
    dilations: PerAxis | None = None,
    pads: list[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
) -> Tensor:
    window = _Window(x, kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    return window.convolve(x, weight, bias, group)


def conv_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    *,
    kernel_shape: PerAxis | None = None,
    strides: PerAxis | None = None,
    dilations: PerAxis | None = None,
    pads: list[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
) -> Tensor:
    """On a GPU, separate passes for the bias, the sum and the ReLU outlast the convolution."""
    window = _Window(x, kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    # cuDNN's fused kernels are slow for few channels or many groups, and don't broadcast.
    if x.is_cuda and x.ndim == 4 and group == 1 and x.shape[1] >= 8 and window.is_symmetric:
        steps = window.strides, window.begins, window.dilations, 1
        if residual is None:
            return torch.cudnn_convolution_relu(x, weight, bias, *steps)
        if residual.shape == (len(x), len(weight), *window.output_size(x)):
            return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *steps)
    y = window.convolve(x, weight, bias, group)
    return (y if residual is None else y + residual).relu_()


def max_pool(
    x: Tensor,
    *,
    kernel_shape: PerAxis,
    strides: PerAxis | None = None,
    dilations: PerAxis | None = None,
    pads: list[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    storage_order: Literal[0] = 0,
) -> Tensor:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool, steps = _MAX_POOLS[x.ndim - 3], window.strides
    if window.suits_pytorch_pools:
        return pool(x, kernel_shape, steps, window.begins, window.dilations, bool(ceil_mode))
    x = window.padded_for_pool(x, -math.inf, -math.inf, ceil_mode)
    return pool(x, kernel_shape, steps, 0, window.dilations)


def average_pool(
    x: Tensor,
    *,
    kernel_shape: PerAxis,
    strides: PerAxis | None = None,
    dilations: PerAxis | None = None,
    pads: list[int] | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if window.suits_pytorch_pools and max(window.dilations) == 1:
        flags = bool(ceil_mode), bool(count_include_pad)
        return _AVERAGE_POOLS[x.ndim - 3](x, kernel_shape, window.strides, window.begins, *flags)

    def window_sums(values: Tensor, fill: float) -> Tensor:
        values, channels = window.padded_for_pool(values, fill, 0, ceil_mode), values.shape[1]
        ones = values.new_ones(channels, 1, *kernel_shape)
        convolve = _CONVOLUTIONS[x.ndim - 3]
        return convolve(values, ones, None, window.strides, 0, window.dilations, channels)

    return window_sums(x, 0) / window_sums(x.new_ones(1, 1, *x.shape[2:]), count_include_pad)


class _Window:
    """A window's attributes, with ONNX's defaults and `auto_pad` worked out."""

    def __init__(
        self,
        x: Tensor,
        kernel: Ints,
        strides: Ints | None,
        dilations: Ints | None,
        pads: Ints | None,
        auto_pad: AutoPad,
    ) -> None:
        rank = len(kernel)
        self.kernel = kernel
        self.strides, self.dilations = strides or [1] * rank, dilations or [1] * rank
        if auto_pad in ("NOTSET", "VALID"):
            pads = pads or [0] * 2 * rank
            self.begins, self.ends = pads[:rank], pads[rank:]
        else:
            axes = zip(x.shape[2:], self._spans(), self.strides, strict=True)
            totals = [max(0, (n - 1) // step * step + span - n) for n, span, step in axes]
            less, more = [total // 2 for total in totals], [-(-total // 2) for total in totals]
            self.begins, self.ends = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        self.is_symmetric = self.begins == self.ends

    @property
    def suits_pytorch_pools(self) -> bool:
        sides = zip(self.begins, self.kernel, strict=True)
        return self.is_symmetric and all(2 * side <= size for side, size in sides)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, group: int) -> Tensor:
        # PyTorch pads both sides alike, so uneven padding is applied beforehand.
        x, padding = (x, self.begins) if self.is_symmetric else (self._padded(x, 0), 0)
        convolve = _CONVOLUTIONS[x.ndim - 3]
        return convolve(x, weight, bias, self.strides, padding, self.dilations, group)

    def output_size(self, x: Tensor, ceil_mode: int = 0) -> list[int]:
        size = []
        axes = zip(x.shape[2:], self._spans(), self.strides, self.begins, self.ends, strict=True)
        for n, span, step, begin, end in axes:
            moves = (begin + n + end - span + (step - 1 if ceil_mode else 0)) // step
            starts_in_padding = ceil_mode and moves * step >= begin + n
            size.append(moves if starts_in_padding else moves + 1)
        return size

    def padded_for_pool(self, x: Tensor, fill: float, beyond: float, ceil_mode: int) -> Tensor:
        """Padded with `fill`, and then cut or filled with `beyond` to the last window's end."""
        counts, x = self.output_size(x, ceil_mode), self._padded(x, fill)
        axes = zip(counts, self.strides, self._spans(), x.shape[2:], strict=True)
        overhang = [(count - 1) * step + span - n for count, step, span, n in axes]
        return pad(x, [0] * (x.ndim + 2) + overhang, beyond)

    def _padded(self, x: Tensor, fill: float) -> Tensor:
        return pad(x, [0, 0, *self.begins, 0, 0, *self.ends], fill)

    def _spans(self) -> list[int]:
        return [(k - 1) * gap + 1 for k, gap in zip(self.kernel, self.dilations, strict=True)]
