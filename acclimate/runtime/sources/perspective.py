"""Straightens a quadrilateral of a picture, and prepares it for the model."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from acclimate.bundle.manifest import Preprocessing
from acclimate.graph.structure import Array
from acclimate.runtime.sources.pictures import check_area, crop_box, resize
from acclimate.runtime.sources.shapes import Quad

# How far each of Pillow's resampling filters reaches, in the pixels of the smaller picture.
_FILTER_RADIUS = {"bicubic": 2, "lanczos": 3}
_MOST_OVERSAMPLING = 4  # a region that is nearly a triangle would ask for any amount


class _Warp(NamedTuple):
    size: tuple[int, int]
    coefficients: list[float]  # Pillow's, from the warped picture to the original
    box: tuple[float, float, float, float]  # the model's crop, in the warped picture


def straighten(image: Image.Image, quad: Quad, preprocessing: Preprocessing) -> Array:
    """As if it were warped to a rectangle with its longer sides, and that were then prepared."""
    size, coefficients, box = _plan_warp(quad, max(image.size), preprocessing)
    warped = image.transform(
        size, Image.Transform.PERSPECTIVE, coefficients, Image.Resampling.BILINEAR
    )
    return resize(warped, box, preprocessing)


@lru_cache(maxsize=4096)  # a camera's regions are the same in every frame
def _plan_warp(quad: Quad, picture_side: int, preprocessing: Preprocessing) -> _Warp:
    top, right, bottom, left = quad.sides()
    width, height = max(1, round(max(top, bottom))), max(1, round(max(left, right)))
    columns, rows = _samples(quad, limit=_MOST_OVERSAMPLING * picture_side)
    x0, y0, x1, y1 = crop_box(width, height, preprocessing)
    x0, x1 = x0 * columns / width, min(x1 * columns / width, columns)
    y0, y1 = y0 * rows / height, min(y1 * rows / height, rows)
    # Warping is the costly step, so it leaves out what the model's centre crop would drop.
    radius = _FILTER_RADIUS.get(preprocessing.interpolation, 1)
    first_column, last_column = _reach(x0, x1, preprocessing.size_hw[1], radius, columns)
    first_row, last_row = _reach(y0, y1, preprocessing.size_hw[0], radius, rows)
    size = last_column - first_column, last_row - first_row
    check_area(*size)
    to_square = [
        [1 / columns, 0, first_column / columns],
        [0, 1 / rows, first_row / rows],
        [0, 0, 1],
    ]
    matrix = _homography(quad) @ to_square
    box = x0 - first_column, y0 - first_row, x1 - first_column, y1 - first_row
    return _Warp(size, (matrix / matrix[2, 2]).ravel()[:8].tolist(), box)


def _samples(quad: Quad, limit: int) -> tuple[int, int]:
    """The columns and rows at which a warp skips no pixel, even at the near end of a side.

    A warp has no low-pass filter and would alias, so any shrinking is left to the resize.
    """
    weights = quad.weights()
    ratios = (weights[i] / weights[(i + 1) % 4] for i in range(4))
    top, right, bottom, left = (
        min(side * min(max(ratio, 1 / ratio), _MOST_OVERSAMPLING), limit)
        for side, ratio in zip(quad.sides(), ratios, strict=True)
    )
    return max(1, round(max(top, bottom))), max(1, round(max(left, right)))


def _reach(start: float, end: float, resized: int, radius: int, whole: int) -> tuple[int, int]:
    """The pixels that a filter reads to resize those from `start` to `end`."""
    margin = radius * max(1, (end - start) / resized)
    return max(0, math.floor(start - margin)), min(whole, math.ceil(end + margin))


def _homography(quad: Quad) -> Array:
    """From the unit square to the quadrilateral."""
    origin, across, _, down = (
        np.array([x * weight, y * weight, weight])
        for (x, y), weight in zip(quad, quad.weights(), strict=True)
    )
    return np.array([across - origin, down - origin, origin]).T
