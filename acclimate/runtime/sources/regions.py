"""The named parts of a camera's picture, and the YAML or JSON file that lists them."""

import difflib
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from acclimate.errors import InputError, first_line
from acclimate.files import read_list
from acclimate.runtime.sources.shapes import Box, Shape, from_corners

MAX_REGIONS, MAX_NAME_LENGTH, MAX_COORDINATE = 1000, 200, 100_000
MAX_FILE_CHARACTERS = 1 << 20
# No coordinate beyond this means fractions of the picture. Detectors overshoot 1 a little.
LARGEST_FRACTION = 1.1

_KEYS = ("size", "regions")
_ASPECT_TOLERANCE = 0.02  # 1920 x 1088 is still 16:9
_SHAPES = "[left, top, right, bottom], or four corners as [[x, y], [x, y], [x, y], [x, y]]"

_log = logging.getLogger(__name__)
_warnings: dict[tuple[str, str], str] = {}


@dataclass(frozen=True)
class Regions:
    names: tuple[str, ...]
    shapes: tuple[Shape, ...]
    size: tuple[float, float] | None = None  # drawn on this; None means each frame's own pixels
    file: str = field(default="the regions", repr=False, compare=False)  # for messages

    def split(self) -> "list[Regions]":
        """Each region by itself."""
        pairs = zip(self.names, self.shapes, strict=True)
        return [replace(self, names=(name,), shapes=(shape,)) for name, shape in pairs]

    def scaled_to(self, width: int, height: int) -> list[Shape]:
        """In the pixels of a frame of that size. Raises if a region lies outside it."""
        if self.size is None:
            self._check_inside(width, height, "add size: [WIDTH, HEIGHT], which it was drawn on")
            return list(self.shapes)
        across, down = width / self.size[0], height / self.size[1]
        if not math.isclose(across, down, rel_tol=_ASPECT_TOLERANCE):
            self._warn_once(
                "aspect",
                f"drawn on {self.size[0]:g} x {self.size[1]:g}, and stretched to fit a frame of "
                f"{width} x {height}. If that shows another field of view, draw them again",
            )
        return [shape.scaled(across, down) for shape in self.shapes]

    def _check_inside(self, width: float, height: float, fix: str) -> None:
        for name, shape in zip(self.names, self.shapes, strict=True):
            left, top, right, bottom = shape.bounds
            if min(left, top) >= 0 and right <= width and bottom <= height:
                continue
            picture = f"the picture of {width:g} x {height:g}"
            has_centre = 0 < left + right < 2 * width and 0 < top + bottom < 2 * height
            if not (has_centre and shape.overlaps(width, height)):
                raise InputError(
                    f"{self.file}: region '{name}' lies outside {picture}: move it, or {fix}"
                )
            self._warn_once("edge", f"region '{name}' sticks out of {picture}. If in error, {fix}")

    def _warn_once(self, topic: str, message: str) -> None:
        # Several threads crop frames at once, and `setdefault` is atomic.
        if _warnings.setdefault((self.file, topic), message) is message:
            _log.warning("%s: %s", self.file, message)


def crops_per_frame(regions: Regions | None) -> int:
    return len(regions.names) if regions else 1


def read_regions(path: str | os.PathLike[str]) -> Regions:
    file = os.fspath(path)
    sections = _sections(_compose(file), file)
    size = None
    if "size" in sections:
        with _at(file, sections["size"]):
            size = _size(sections["size"])
    shapes = _named_shapes(sections["regions"], file)
    if all(max(shape.bounds) <= LARGEST_FRACTION for shape in shapes.values()):
        raise InputError(
            f"{file}: the regions are in fractions of the picture, and must be in pixels: "
            "multiply them by its width and height"
        )
    regions = Regions(tuple(shapes), tuple(shapes.values()), size, file)
    if size:
        regions._check_inside(*size, "correct size, which is [width, height]")
    return regions


def _compose(file: str) -> Node | None:
    """Nodes keep names as typed, repeated keys and line numbers, and expand no alias."""
    text = read_list(Path(file), "regions")
    if len(text) > MAX_FILE_CHARACTERS:
        raise InputError(f"{file} is over {MAX_FILE_CHARACTERS >> 20} MB: it is no list of regions")
    try:
        # JSON is YAML, but for its tabs.
        node: Node | None = yaml.compose(text.expandtabs(2), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        place = f"{file}, line {mark.line + 1}" if mark else file
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{place}: not valid YAML or JSON: {problem[:300]}") from error
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise InputError(f"{file} is not valid YAML or JSON: {first_line(error)}") from error
    return node


def _sections(document: Node | None, file: str) -> dict[str, Node]:
    sections: dict[str, Node] = {}
    for key, value in document.value if isinstance(document, MappingNode) else ():
        with _at(file, key):
            if (name := _name(key)) in sections:
                raise InputError(f"'{name}' is given twice: keep one")
            if name not in _KEYS:
                nearest = difflib.get_close_matches(name.lower(), _KEYS, 1)
                raise InputError(
                    f"unknown key '{name}': did you mean '{nearest[0]}'?"
                    if nearest
                    else f"unknown key '{name}': the keys are 'size' and 'regions', "
                    "and each region is indented under 'regions'"
                )
        sections[name] = value
    if "regions" not in sections:
        raise InputError(f"{file} has no 'regions' key. Under it, list each as NAME: {_SHAPES}")
    return sections


def _named_shapes(node: Node, file: str) -> dict[str, Shape]:
    with _at(file, node):
        if not (isinstance(node, MappingNode) and node.value):
            raise InputError(f"under 'regions', list each, with no dash, as NAME: {_SHAPES}")
        if len(node.value) > MAX_REGIONS:
            raise InputError(f"{len(node.value):,} regions are over the limit of {MAX_REGIONS:,}")
    shapes: dict[str, Shape] = {}
    for key, value in node.value:
        with _at(file, key):
            if (name := _name(key)) in shapes:
                raise InputError(f"two regions are called '{name}': rename one")
        with _at(file, key, f"region '{name}': "):
            shapes[name] = _shape(value)
    return shapes


def _name(node: Node) -> str:
    text = node.value if isinstance(node, ScalarNode) else ""
    # JSON escapes some characters as surrogate pairs, which YAML leaves apart.
    name: str = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if not name.strip() or len(name) > MAX_NAME_LENGTH or min(name) < " ":
        raise InputError(f"a name must be one line of 1 to {MAX_NAME_LENGTH} characters")
    return name


def _shape(node: Node) -> Shape:
    expected = f"write {_SHAPES}"
    items = _items(node, 4, expected)
    if isinstance(items[0], SequenceNode):
        corners = (_items(item, 2, expected) for item in items)
        return from_corners([(_number(x), _number(y)) for x, y in corners])
    left, top, right, bottom = box = Box(*map(_number, items))
    if right <= left or bottom <= top:
        raise InputError(
            "a box is [left, top, right, bottom], and this one has no area. If it is "
            f"x, y, width and height, write [{left:g}, {top:g}, {left + right:g}, {top + bottom:g}]"
        )
    return box


def _size(node: Node) -> tuple[float, float]:
    expected = "size must be [width, height] in pixels, such as [1920, 1080]"
    width, height = map(_number, _items(node, 2, expected))
    if min(width, height) <= LARGEST_FRACTION:
        raise InputError(expected)
    return width, height


def _items(node: Node, count: int, expected: str) -> list[Node]:
    if not isinstance(node, SequenceNode) or len(node.value) != count:
        raise InputError(expected)
    return list(node.value)


def _number(node: Node) -> float:
    if not isinstance(node, ScalarNode):
        raise InputError("there is a list or a mapping where a number belongs")
    try:
        if abs(number := float(node.value)) <= MAX_COORDINATE:
            return number
    except ValueError:
        pass
    raise InputError(f"{node.value[:40]!r} is not a number of pixels, up to {MAX_COORDINATE:,}")


@contextmanager
def _at(file: str, node: Node, subject: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}, line {node.start_mark.line + 1}: {subject}{error}") from None
