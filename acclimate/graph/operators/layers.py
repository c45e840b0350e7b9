"""Linear, normalization and attention layers."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def batch_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    batch_momentum: float | None = None,  # from the program's caller, not from the graph
    *,
    epsilon: float = 1e-5,
    training_mode: Literal[0] = 0,
    momentum: float = 0.9,  # only for training_mode 1
) -> Tensor:
    use_batch = batch_momentum is not None
    return F.batch_norm(x, mean, variance, scale, shift, use_batch, batch_momentum or 0.0, epsilon)


def instance_norm(x: Tensor, scale: Tensor, shift: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x.shape[1], scale, shift, epsilon)


def layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,  # FP32 statistics, as PyTorch's are
) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], scale, shift, epsilon)


def attention(query: Tensor, key_t: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.scaled_dot_product_attention(query, key_t.mT, value, bias, scale=1.0)
