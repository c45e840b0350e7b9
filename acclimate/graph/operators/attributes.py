"""An operator's signature says which ONNX attributes it implements, and with which values.

Attributes are keyword-only parameters, and a `Literal` lists the values that one may have. Any
other attribute or value is refused, so `**kwargs` can't hide one.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

Ints = list[int] | tuple[int, ...]


def unsupported_attributes(
    operator: Callable[..., Any], attributes: Mapping[str, Any]
) -> list[str]:
    types = _attribute_types(operator)
    return [
        name
        for name, value in attributes.items()
        if name not in types or not _has_type(value, types[name])
    ]


@functools.cache
def _attribute_types(operator: Callable[..., Any]) -> dict[str, Any]:
    if not inspect.isfunction(operator):  # PyTorch's own, whose keywords aren't ONNX's
        return {}
    return {
        name: operator.__annotations__.get(name, Any)
        for name, parameter in inspect.signature(operator).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }


def _has_type(value: Any, annotation: Any) -> bool:
    try:
        msgspec.convert(value, annotation)
    except msgspec.ValidationError:
        return False
    return True
