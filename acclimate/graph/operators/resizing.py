"""Resize, in the forms that PyTorch's `interpolate` has."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from acclimate.errors import ModelError
from acclimate.graph.operators.attributes import Ints

_CENTRES = ("half_pixel", "pytorch_half_pixel")
# By mode and antialias: the values that the attributes which matter there must have.
_FORMS: dict[tuple[str, int], dict[str, tuple[Any, ...]]] = {
    ("nearest", 0): {"coordinate_transformation_mode": ("asymmetric",), "nearest_mode": ("floor",)},
    ("linear", 0): {"coordinate_transformation_mode": (*_CENTRES, "align_corners")},
    ("linear", 1): {"coordinate_transformation_mode": ("half_pixel",), "exclude_outside": (1,)},
    ("cubic", 0): {
        "coordinate_transformation_mode": (*_CENTRES, "align_corners"),
        "cubic_coeff_a": (-0.75,),
        "exclude_outside": (0,),
    },
    ("cubic", 1): {
        "coordinate_transformation_mode": ("half_pixel",),
        "cubic_coeff_a": (-0.5,),
        "exclude_outside": (1,),
    },
}


def resize(
    x: Tensor,
    roi: Any = None,  # only for tf_crop_and_resize, as is extrapolation_value
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    antialias: int = 0,
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch"] = "stretch",
) -> Tensor:
    size = sizes or [int(n * scale) for n, scale in zip(x.shape, scales or (), strict=True)]
    if tuple(size[:2]) != x.shape[:2]:
        raise ModelError("the model uses Resize with sizes or scales for the batch or the channels")
    if coordinate_transformation_mode == "pytorch_half_pixel":
        # Despite its name it takes the first pixel for a size of one, and PyTorch the middle.
        x = x[(..., *(slice(1 if n == 1 else None) for n in size[2:]))]
        scales = scales and [1 if n == 1 else scale for n, scale in zip(size, scales, strict=True)]
    resized: Tensor = F.interpolate(
        x,
        tuple(sizes[2:]) if sizes else None,
        tuple(scales[2:]) if scales else None,
        mode if mode == "nearest" else ("", "bi", "tri")[x.ndim - 3] + mode,
        None if mode == "nearest" else coordinate_transformation_mode == "align_corners",
        antialias=bool(antialias),
    )
    return resized


def unsupported_form(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes, given or default, that PyTorch doesn't have together with the others."""
    values = {**(resize.__kwdefaults__ or {}), **attributes}
    form = _FORMS.get((values["mode"], values["antialias"]), {"antialias": ()})
    return {name: values[name] for name, allowed in form.items() if values[name] not in allowed}
