"""Finds a container's video and decodes it. A file's damage is reported where it occurs."""

import io
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
from av.stream import Disposition

from acclimate.errors import InputError, first_line
from acclimate.runtime.sources.damage import DamageLog, Packet
from acclimate.runtime.sources.pictures import check_is_file
from acclimate.runtime.sources.video_frames import DecodedFrame

MAX_FRAME_PIXELS = 8192 * 8192

# Python 3.10 gets PyAV 17. Before 19, a title that isn't UTF-8 is an error by default.
_ANY_METADATA: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
# A camera gets the TLS options even over plain HTTP, as it may redirect.
warnings.filterwarnings("ignore", "The demuxer did not use", module=__name__)
_COVER = Disposition.attached_pic | Disposition.timed_thumbnails
# A track that has no second picture among this many packets is a still.
_PACKETS_TO_CHOOSE = 300


def open_container(source: str | io.RawIOBase, **settings: Any) -> av.container.InputContainer:
    container: av.container.InputContainer = av.open(source, "r", **_ANY_METADATA, **settings)
    return container


class VideoTrack:
    """The first track that moves, or the default one among several."""

    def __init__(self, container: av.container.InputContainer) -> None:
        tracks = [track for track in container.streams.video if not track.disposition & _COVER]
        if not tracks:
            raise InputError("it has no video stream")
        tracks.sort(key=lambda track: not track.disposition & Disposition.default)
        # PyAV ends with empty packets, and before 19 fails there if a track has appeared midway.
        packets = _until_flush(container.demux())
        seen: list[Packet] = []
        counts: Counter[int] = Counter()
        for packet in islice(packets, _PACKETS_TO_CHOOSE if len(tracks) > 1 else 0):
            seen.append(packet)
            counts[packet.stream_index] += 1
            if counts[tracks[0].index] > 1:
                break
        self.stream = next((track for track in tracks if counts[track.index] > 1), tracks[0])
        self.packets = chain(seen, packets)  # of all tracks
        self._decoder = self.stream.codec_context
        if not self._decoder:
            raise InputError("FFmpeg has no decoder for its video")
        self._decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        # The container's pixel aspect overrides the codec's, which may change along the way.
        stated = self.stream.sample_aspect_ratio
        self._pixel_aspect = stated if stated != self._decoder.sample_aspect_ratio else None

    def owns(self, packet: Packet) -> bool:
        return packet.stream_index == self.stream.index and packet.size > 0

    def decode(self, packet: Packet | None) -> list[DecodedFrame]:
        """None gives the frames that the decoder still holds."""
        frames = self._decoder.decode(packet)
        pixel_aspect = float(self._pixel_aspect or self._decoder.sample_aspect_ratio or 1)
        return [DecodedFrame(frame, pixel_aspect) for frame in frames]


def count_frames(path: Path) -> int | None:
    """What the header says, which some formats leave out."""
    try:
        with _open_file(path) as container:
            return VideoTrack(container).stream.frames or None
    except (av.FFmpegError, InputError):
        return None


def read_video(path: Path) -> Iterator[tuple[float | None, DecodedFrame | InputError]]:
    """Each frame's time in seconds and the frame, and an error wherever frames are lost."""
    try:
        with _open_file(path) as container:
            track = VideoTrack(container)
            damage = DamageLog(path, container, track.stream)
            for decoded in _decode_all(track, damage):
                if isinstance(decoded, InputError):
                    yield None, decoded
                    continue
                yield from ((None, error) for error in damage.before(decoded.frame))
                pts = decoded.frame.pts
                yield None if pts is None else float(pts * track.stream.time_base), decoded
            yield from ((None, error) for error in damage.at_end())
    except (av.FFmpegError, InputError, OSError) as error:
        yield None, InputError(f"unreadable video: {first_line(error)}")


def _decode_all(track: VideoTrack, damage: DamageLog) -> Iterator[DecodedFrame | InputError]:
    def decode(packet: Packet | None) -> Iterator[DecodedFrame | InputError]:
        try:
            yield from track.decode(packet)
        except av.FFmpegError as error:
            yield InputError(f"damaged video frame: {first_line(error)}")

    try:
        for packet in track.packets:
            damage.add(packet)
            if track.owns(packet):
                yield from decode(packet)
    except av.FFmpegError:
        yield from decode(None)
        raise
    yield from decode(None)


def _until_flush(packets: Iterator[Packet]) -> Iterator[Packet]:
    for packet in packets:
        if not packet.size and packet.pts is None and packet.dts is None:
            return
        yield packet


def _open_file(path: Path) -> av.container.InputContainer:
    check_is_file(path)
    # The prefix keeps a colon in a name from being read as a protocol.
    return open_container(f"file:{path}")
