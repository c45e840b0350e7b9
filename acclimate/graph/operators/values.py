"""Operators that make constants and change types."""

from typing import Literal

import torch
from onnx import TensorProto, numpy_helper
from torch import Tensor

_DTYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.BOOL: torch.bool,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.DOUBLE: torch.float64,
}
DataType = Literal[1, 2, 6, 7, 9, 10, 11]  # the keys above


def cast(x: Tensor, *, to: DataType, saturate: int = 1) -> Tensor:
    """`saturate` is only for 8-bit floats."""
    return x.to(_DTYPES[to])


def constant(
    *,
    value: TensorProto | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Tensor:
    if value is not None:
        return torch.tensor(numpy_helper.to_array(value))
    if value_float is not None or value_floats is not None:
        return torch.tensor(value_floats if value_float is None else value_float, dtype=torch.float)
    return torch.tensor(value_ints if value_int is None else value_int, dtype=torch.int64)


def constant_of_shape(shape: list[int], *, value: TensorProto | None = None) -> Tensor:
    fill = torch.zeros(()) if value is None else constant(value=value).reshape(())
    return fill.expand(shape)
