"""ONNX for the PyTorch operators whose usual translation is missing, slow or not for TensorRT."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnxscript import opset20

from acclimate.errors import ModelError

op: Any = opset20


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's own translation scales and copies both operands, which every engine pays for."""
    if is_causal or enable_gqa:
        raise ModelError("causal and grouped-query attention are not supported")
    *leading, rows, columns = range(len(key.shape))
    scaled = op.Mul(query, op.Constant(value_float=scale or query.shape[-1] ** -0.5))
    scores = op.MatMul(scaled, op.Transpose(key, perm=[*leading, columns, rows]))
    if attn_mask is not None:
        if attn_mask.dtype == onnx.TensorProto.BOOL:
            hidden = op.Constant(value_float=-math.inf)
            attn_mask = op.Where(attn_mask, op.Constant(value_float=0.0), hidden)
        scores = op.Add(scores, attn_mask)
    return op.MatMul(op.Softmax(scores, axis=-1), value)


# torch 2.8 matches the parameters by name, and ATen calls the first one `self`.
def _split_with_sizes(self: Any, split_sizes: Sequence[int], dim: int = 0) -> Any:
    """The usual translations of the three splits go through sequences of tensors."""
    edges = itertools.pairwise(itertools.accumulate(split_sizes, initial=0))
    return [op.Slice(self, [start], [end], [dim]) for start, end in edges]


def _split(self: Any, split_size: int, dim: int = 0) -> Any:
    return _split_with_sizes(self, [split_size] * math.ceil(self.shape[dim] / split_size), dim)


def _unbind(self: Any, dim: int = 0) -> Any:
    return [op.Squeeze(part, [dim]) for part in _split(self, 1, dim)]


def _distances(x1: Any, x2: Any, p: float, compute_mode: int | None = None) -> Any:
    """For `torch.cdist`, the usual prototype head."""
    if p not in (1, 2):
        raise ModelError(f"cdist is supported with p=1 or p=2, and not p={p:g}")
    differences = op.Sub(op.Unsqueeze(x1, [-2]), op.Unsqueeze(x2, [-3]))
    return (op.ReduceL1 if p == 1 else op.ReduceL2)(differences, [-1], keepdims=0)


TRANSLATIONS: dict[Callable[..., Any], Any] = {
    torch.ops.aten._cdist_forward.default: _distances,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.split.Tensor: _split,
    torch.ops.aten.split_with_sizes.default: _split_with_sizes,
    torch.ops.aten.unbind.int: _unbind,
}
