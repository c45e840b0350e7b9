"""From a decoded video frame to the picture that a player would show."""

import math
import struct
import threading
from functools import lru_cache
from typing import NamedTuple

import av
import numpy as np
from av.filter import Graph
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array
from acclimate.runtime.sources.crops import crop_regions
from acclimate.runtime.sources.pictures import check_area, prepare
from acclimate.runtime.sources.regions import Regions

# Colour tags are the numbers of ITU-T H.273.
BT709, UNTAGGED, BT601, BT2020 = 1, 2, 6, 9
_WIDE_PRIMARIES = (BT2020, 11, 12)  # and the two kinds of P3
_PQ, _HLG = 16, 18
# For each HDR transfer, the signal at which highlights begin to be compressed, and that of
# reference white (203 nits, ITU-R BT.2408), which swscale maps to 255 and clips above.
_SHOULDERS = {_PQ: (0.55, 0.58), _HLG: (0.69, 0.75)}
_LONGEST_SIDE = 8192

_per_thread = threading.local()
_colour_lock = threading.Lock()


class DecodedFrame(NamedTuple):
    frame: av.VideoFrame
    pixel_aspect: float  # a pixel's width over its height


def prepare_frame(
    decoded: DecodedFrame | InputError, preprocessing: Preprocessing, regions: Regions | None = None
) -> Array:
    """The whole frame or, with regions, a stack of their crops. An error in its place is raised."""
    if isinstance(decoded, InputError):
        raise decoded
    check_area(decoded.frame.width, decoded.frame.height)
    if regions:
        return crop_regions(_as_displayed(decoded), regions, preprocessing)
    # As for a JPEG, twice the size needed keeps the result the same.
    shrunk = _as_displayed(decoded, 2 * max(preprocessing.resize_hw), _LONGEST_SIDE)
    return prepare(shrunk, preprocessing)


def _as_displayed(
    decoded: DecodedFrame, short_side: float = math.inf, long_side: float = math.inf
) -> Array:
    """Upright RGB with square pixels, shrunk to at most these sides."""
    frame, aspect = decoded
    width, height = frame.width * max(aspect, 1), frame.height / min(aspect, 1)
    scale = min(1, short_side / min(width, height), long_side / max(width, height))
    size = max(1, round(scale * width)), max(1, round(scale * height))
    check_area(*size)
    try:
        return _upright(_as_rgb(frame, size), frame)
    except av.FFmpegError as error:
        raise InputError(f"unusable video frame: {first_line(error)}") from error


def _as_rgb(frame: av.VideoFrame, size: tuple[int, int]) -> Array:
    if frame.colorspace == UNTAGGED:
        if frame.color_trc in _SHOULDERS:
            frame.colorspace = BT2020
        elif frame.height >= 720 or frame.width >= 1280:
            frame.colorspace = BT709
    if frame.interlaced_frame and frame.height > 1:
        # The two fields show different moments, and would comb whatever moves.
        frame = _apply(_filters(frame, ("field", "top")), frame)
    transfer = frame.color_trc if frame.color_trc in _SHOULDERS else BT709
    primaries = frame.color_primaries
    if transfer != BT709 and primaries == UNTAGGED:
        primaries = BT2020
    is_plain = transfer == BT709 and primaries not in _WIDE_PRIMARIES
    # Setting one up costs more than a conversion.
    reformatter = vars(_per_thread).setdefault("reformatter", VideoReformatter())
    rgb: Array = reformatter.reformat(
        frame, *size, "rgb24" if is_plain else "rgb48le", interpolation="AREA", threads=1
    ).to_ndarray()
    if is_plain:
        return rgb
    # A new frame has no HDR metadata, each change of which would rebuild the colour table.
    bare = av.VideoFrame.from_ndarray(rgb, format="rgb48le")
    with _colour_lock:
        return _apply(_colour_filters(size, primaries, transfer), bare).to_ndarray()


@lru_cache(maxsize=32)
def _colour_filters(size: tuple[int, int], primaries: int, transfer: int) -> Graph:
    """To SDR in BT.709's colours. All threads share it, as its table takes seconds to build."""
    steps = []
    if transfer in _SHOULDERS:
        knee, white = (65535 * signal for signal in _SHOULDERS[transfer])
        room = white - knee
        curve = f"if(lt(val,{knee}),val,{white}-{room * room}/(val-{knee}+{room}))"
        steps.append(("lutrgb", f"r={curve}:g={curve}:b={curve}"))
    # The perceptual intent assumes a peak of 10,000 nits, and leaves ordinary scenes dark.
    mapping = (
        f"in_primaries={primaries}:in_transfer={transfer}:out_primaries=bt709:out_transfer=bt709"
        ":intent=relative_colorimetric"
    )
    return _filters(
        av.VideoFrame(*size, "rgb48le"), *steps, ("scale", mapping), ("format", "rgb24")
    )


def _filters(like: av.VideoFrame, *steps: tuple[str, str]) -> Graph:
    source = (
        f"video_size={like.width}x{like.height}:pix_fmt={like.format.name}:time_base=1/1"
        f":colorspace={like.colorspace}:range={like.color_range}"
    )
    graph = Graph()
    nodes = [graph.add(*step) for step in [("buffer", source), *steps]]
    graph.link_nodes(*nodes, graph.add("buffersink")).configure()
    return graph


def _apply(graph: Graph, frame: av.VideoFrame) -> av.VideoFrame:
    graph.vpush(frame)
    return graph.vpull()


def _upright(rgb: Array, frame: av.VideoFrame) -> Array:
    """Turned and mirrored by the display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
    try:
        # `frame.side_data` makes a reference cycle, which would keep whole frames in memory.
        matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    except ValueError:  # PyAV 17 can't list side data that includes newer kinds, such as EXIF
        return np.rot90(rgb, round(frame.rotation / 90))
    if matrix is None:
        return rgb
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) > abs(a):
        rgb, a, d = np.swapaxes(rgb, 0, 1), c, b
    return rgb[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
