"""The geometry of boxes and quadrilaterals, in pixels from the picture's top left corner."""

import math
from typing import NamedTuple

from acclimate.errors import InputError

Point = tuple[float, float]


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def bounds(self) -> "Box":
        return self

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)

    def overlaps(self, width: float, height: float) -> bool:
        """Whether it has any area in a picture of that size."""
        left, top, right, bottom = self
        return max(left, 0) < min(right, width) and max(top, 0) < min(bottom, height)

    def pixels(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Clipped to a picture that it overlaps, and rounded to one whole pixel or more."""
        left = min(max(round(self.left), 0), width - 1)
        top = min(max(round(self.top), 0), height - 1)
        right = max(min(round(self.right), width), left + 1)
        return left, top, right, max(min(round(self.bottom), height), top + 1)


class Quad(NamedTuple):
    """Convex. The corners are named for where they go in the straightened picture."""

    top_left: Point
    top_right: Point
    bottom_right: Point
    bottom_left: Point

    @property
    def bounds(self) -> Box:
        xs, ys = zip(*self, strict=True)
        return Box(min(xs), min(ys), max(xs), max(ys))

    def scaled(self, across: float, down: float) -> "Quad":
        return Quad(*((x * across, y * down) for x, y in self))

    def overlaps(self, width: float, height: float) -> bool:
        """Two convex shapes overlap unless a side of one separates them."""
        picture = (0, 0), (width, 0), (width, height), (0, height)
        return self.bounds.overlaps(width, height) and all(
            any(_turn(self[i - 1], self[i], corner) > 0 for corner in picture) for i in range(4)
        )

    def sides(self) -> list[float]:
        """The lengths of the top, right, bottom and left."""
        return [math.dist(self[i], self[(i + 1) % 4]) for i in range(4)]

    def weights(self) -> list[float]:
        """Each corner's homogeneous weight in the homography that takes a square to it.

        Seen in perspective, that is the corner's distance from the camera, up to a scale.
        """
        return [_turn(self[i - 3], self[i - 2], self[i - 1]) for i in range(4)]


Shape = Box | Quad


def from_corners(corners: list[Point]) -> Shape:
    """An upright rectangle becomes a box, which is cut without resampling."""
    turns = [_turn(corners[i - 2], corners[i - 1], corners[i]) for i in range(4)]
    if all(turn < 0 for turn in turns):
        raise InputError(
            "its corners run anticlockwise, which would mirror it: "
            "list them clockwise from the top left"
        )
    if not all(0 < turn < math.inf for turn in turns):
        raise InputError(
            "its sides cross, bend inward or lie in one line: "
            "list the four corners clockwise from the top left"
        )
    quad = Quad(*corners)
    left, top, right, bottom = box = quad.bounds
    return box if corners == [(left, top), (right, top), (right, bottom), (left, bottom)] else quad


def _turn(a: Point, b: Point, c: Point) -> float:
    """Twice the triangle's area: positive if it runs clockwise, as y points down."""
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
