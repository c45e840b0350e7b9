"""Decodes video, and reports damage at the place where it occurs."""

import io
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array
from acclimate.runtime.pictures import prepare

MAX_FRAME_PIXELS = 8192 * 8192

# Python 3.10 gets PyAV 17. Before 19, a title that isn't UTF-8 is an error by default.
_ANY_METADATA = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}

_per_thread = threading.local()


def open_container(source: str | io.RawIOBase, **settings: Any) -> av.container.InputContainer:
    settings |= _ANY_METADATA
    return av.open(source, "r", **settings)


def count_frames(path: Path) -> int | None:
    """What the header says, which some formats leave out."""
    try:
        with _open(path) as container:
            return video_stream(container).frames or None
    except (av.FFmpegError, InputError):
        return None


def read_video(path: Path) -> Iterator[tuple[float | None, av.VideoFrame | InputError]]:
    """Each frame's time in seconds, and the frame or why there is none."""
    try:
        with _open(path) as container:
            stream = video_stream(container)
            for packet in container.demux(stream):
                try:
                    frames = stream.decode(packet)
                except av.FFmpegError as error:
                    yield None, InputError(f"damaged video frame: {first_line(error)}")
                    continue
                yield from ((frame.time, frame) for frame in frames)
    except (av.FFmpegError, InputError) as error:
        yield None, InputError(f"unreadable video: {first_line(error)}")


def video_stream(container: av.container.InputContainer) -> av.VideoStream:
    if not container.streams.video:
        raise InputError("it has no video stream")
    stream = container.streams.video[0]
    if not stream.codec_context:
        raise InputError("FFmpeg has no decoder for its video")
    stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    return stream


def prepare_frame(frame: av.VideoFrame | InputError, preprocessing: Preprocessing) -> Array:
    """Upright, resized and cropped. An error in a frame's place is raised."""
    if isinstance(frame, InputError):
        raise frame
    # Setting one up costs more than a conversion.
    reformatter = vars(_per_thread).setdefault("reformatter", VideoReformatter())
    # As for a JPEG, twice the size needed keeps the result the same.
    scale = min(1, 2 * max(preprocessing.resize_hw) / min(frame.width, frame.height))
    size = round(scale * frame.width), round(scale * frame.height)
    try:
        rgb = reformatter.reformat(
            frame, *size, "rgb24", interpolation="AREA", threads=1
        ).to_ndarray()
    except av.FFmpegError as error:
        raise InputError(f"unusable video frame: {first_line(error)}") from error
    return prepare(np.rot90(rgb, round(frame.rotation / 90)), preprocessing)


def _open(path: Path) -> av.container.InputContainer:
    # The prefix keeps a colon in a name from being read as a protocol.
    return open_container(f"file:{path}")
