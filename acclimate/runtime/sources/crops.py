"""Cuts regions and boxes out of a full-resolution picture, each prepared for the model."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array
from acclimate.runtime.sources.perspective import straighten
from acclimate.runtime.sources.pictures import (
    Picture,
    open_still,
    read_still,
    resize_and_crop,
    to_rgb_image,
)
from acclimate.runtime.sources.regions import LARGEST_FRACTION, Regions
from acclimate.runtime.sources.shapes import Box, Shape, from_corners

MAX_CROP_BYTES = 1 << 30  # for the regions of one frame
_FARTHEST_CORNER = 1e9  # beyond it, a homography loses its precision

_BOXES = "boxes must be shaped (count, 4), as left, top, right, bottom, or (count, 4, 2) corners"


def load_still(path: Path, preprocessing: Preprocessing, regions: Regions | None) -> Array:
    """The whole picture or, with regions, a stack of their crops."""
    if regions is None:
        return read_still(path, preprocessing)
    with open_still(path) as image:
        return crop_regions(image, regions, preprocessing)


def crop_regions(picture: Picture, regions: Regions, preprocessing: Preprocessing) -> Array:
    """Shaped (regions, height, width, 3)."""
    dimensions = (len(regions.names), *preprocessing.size_hw, 3)
    if math.prod(dimensions) > MAX_CROP_BYTES:
        raise InputError(
            f"{regions.file}: at this model's input size, {len(regions.names)} regions take over "
            f"{MAX_CROP_BYTES >> 30} GB a frame: use fewer"
        )
    image, crops = to_rgb_image(picture), np.empty(dimensions, np.uint8)
    for index, shape in enumerate(regions.scaled_to(*image.size)):
        crops[index] = _crop(image, shape, preprocessing)
    return crops


def crop_boxes(
    picture: Picture, boxes: Any, preprocessing: Preprocessing
) -> list[Array | InputError]:
    """For a detector's boxes. One that can't be cut gives an error in its place."""
    image, coordinates = to_rgb_image(picture), _as_array(boxes)
    largest = np.abs(coordinates[np.isfinite(coordinates)]).max(initial=0)
    if 0 < largest <= LARGEST_FRACTION < min(image.size):
        raise InputError(
            "the boxes are normalized to 0..1, and must be in pixels: "
            "multiply them by the frame's width and height"
        )
    crops: list[Array | InputError] = []
    for index, box in enumerate(coordinates):
        try:
            crops.append(_crop(image, _detected_shape(box, *image.size), preprocessing))
        except InputError as error:
            crops.append(InputError(f"box {index}, {box.tolist()}: {error}"))
    return crops


def _crop(image: Image.Image, shape: Shape, preprocessing: Preprocessing) -> Array:
    if isinstance(shape, Box):
        # Cut first, or the resampling filter would reach the pixels around the box.
        return resize_and_crop(image.crop(shape.pixels(*image.size)), preprocessing)
    return straighten(image, shape, preprocessing)


def _as_array(boxes: Any) -> Array:
    boxes = getattr(boxes, "xyxy", boxes)  # supervision's Detections
    try:
        # NumPy can't read a tensor that is on a GPU, in bfloat16 or has a gradient.
        array = np.array(boxes.tolist() if hasattr(boxes, "tolist") else boxes, np.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{_BOXES}: {first_line(error)}") from error
    if array.shape != (0,) and array.shape[1:] not in ((4,), (4, 2)):
        raise InputError(f"{_BOXES}; got {array.shape}")
    return array


def _detected_shape(box: Array, width: int, height: int) -> Shape:
    if not np.isfinite(box).all():
        raise InputError("it is not finite")
    if box.ndim == 2 and np.abs(box).max() > _FARTHEST_CORNER:
        raise InputError("a corner lies far outside the frame")
    numbers = box.tolist()
    shape = Box(*numbers) if box.ndim == 1 else from_corners([(x, y) for x, y in numbers])
    if not shape.overlaps(width, height):
        raise InputError(f"it has no area in the frame of {width} x {height}")
    return shape
