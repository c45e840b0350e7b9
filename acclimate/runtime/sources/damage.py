"""Notices the frames that a damaged video file has lost.

FFmpeg's demuxers skip damage without an error. A jump in time proves nothing, as a healthy
recording may have a variable frame rate, so each format's own bookkeeping is checked.
"""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import av

from acclimate.errors import InputError

if TYPE_CHECKING:
    Packet = av.Packet[av.stream.Stream]
else:
    Packet = av.Packet

_AVI_EMPTY_CHUNK = re.compile(rb"\d\dd[bc]\0\0\0\0")
_AVI_UNKNOWN_COUNT = 1 << 30  # what FFmpeg states when it writes to a pipe
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
# The most bytes that a block's header, or a cluster's, or an index entry, is taken to need.
_MATROSKA_OVERHEAD = 64
_TS_LAYOUTS = ((188, 0), (192, 4), (204, 0))  # a packet's size, and where its sync byte is
_MOST_BYTES_READ = 1 << 24


class DamageLog:
    """Takes a file's packets, and places an error among the decoded frames for each loss."""

    def __init__(
        self, path: Path, container: av.container.InputContainer, stream: av.VideoStream
    ) -> None:
        self._check = _CHECKS.get(container.format.name, _Check)(path, container, stream)
        self._stream_index = stream.index
        self._latest_pts = 0
        self._gaps: deque[int] = deque()  # the last timestamp before each
        self._is_reported = False  # since the last sound key frame

    def add(self, packet: Packet) -> None:
        if packet.stream_index == self._stream_index:
            if self._check.follows_gap(packet):
                self._gaps.append(self._latest_pts)
            self._latest_pts = max(self._latest_pts, packet.pts or 0)
        self._check.add(packet)

    def before(self, frame: av.VideoFrame) -> Iterator[InputError]:
        # The decoder reorders frames, so those from before a gap may still be coming.
        while self._gaps and (frame.pts is None or frame.pts > self._gaps[0]):
            self._gaps.popleft()
            self._is_reported = True
            yield InputError("damaged video: frames are missing here")
        if frame.is_corrupt and not (self._is_reported or self._gaps):
            self._is_reported = True
            yield InputError("damaged video: the frames from here to a key frame are incomplete")
        elif frame.key_frame and not frame.is_corrupt:
            self._is_reported = False

    def at_end(self) -> Iterator[InputError]:
        if self._gaps or self._check.ends_early():
            yield InputError("damaged video: frames are missing, at its end or before")


class _Check:
    """For any format: the demuxer marks a packet as corrupt, and then time jumps."""

    def __init__(
        self, path: Path, container: av.container.InputContainer, stream: av.VideoStream
    ) -> None:
        self._path, self._container, self._stream = path, container, stream
        self._file_size = path.stat().st_size
        # The mark can be two packets early. Alone, it may be only a join between recordings.
        self._marks: deque[bool] = deque(maxlen=3)
        self._next_dts: float | None = None
        self._seconds = 0.0

    def add(self, packet: Packet) -> None:
        """A packet of any track."""
        end = ((packet.pts or 0) + (packet.duration or 0)) * packet.time_base
        self._seconds = max(self._seconds, float(end))

    def follows_gap(self, packet: Packet) -> bool:
        """Asked of each video packet, before it is added."""
        self._marks.append(packet.is_corrupt)
        if packet.dts is None:
            return False
        jumps = self._next_dts is not None and packet.dts > self._next_dts
        self._next_dts = packet.dts + 1.5 * (packet.duration or 0)
        return jumps and self._explains_jump(packet)

    def ends_early(self) -> bool:
        index = self._stream.index_entries
        if len(index) and (last := index[len(index) - 1]).pos + last.size > self._file_size:
            return True
        return bool(self._marks) and self._marks[-1]

    def _explains_jump(self, packet: Packet) -> bool:
        return any(self._marks)

    def _missing_seconds(self) -> float:
        return (self._container.duration or 0) / av.time_base - self._seconds

    def _read(self, position: int, size: int = _MOST_BYTES_READ) -> bytes:
        with self._path.open("rb") as file:
            file.seek(position)
            return file.read(min(size, _MOST_BYTES_READ))


class _DurationCheck(_Check):
    """For a format whose header states its duration."""

    def ends_early(self) -> bool:
        # The last frame's own duration may be unknown.
        return super().ends_early() or self._missing_seconds() > 1


class _TransportCheck(_Check):
    """MPEG-TS states no length, but its packets have one size and begin with a sync byte."""

    _position: int | None = None

    def follows_gap(self, packet: Packet) -> bool:
        follows = super().follows_gap(packet)
        self._position = packet.pos or self._position
        return follows

    def ends_early(self) -> bool:
        is_cut = all(self._file_size % size for size, _ in _TS_LAYOUTS)
        return super().ends_early() or is_cut or self._loses_sync(self._file_size)

    def _explains_jump(self, packet: Packet) -> bool:
        # The mark comes from a 4-bit counter, which misses one loss in 16.
        return super()._explains_jump(packet) or self._loses_sync(packet.pos)

    def _loses_sync(self, end: int | None) -> bool:
        """Between the last video packet and `end`."""
        if self._position is None or end is None or end <= self._position:
            return False
        data = self._read(self._position, end - self._position)
        return all(data[sync::size].strip(b"\x47") for size, sync in _TS_LAYOUTS)


class _AviCheck(_Check):
    """AVI's timestamps only count the frames that were read. Its index lists them all."""

    def __init__(
        self, path: Path, container: av.container.InputContainer, stream: av.VideoStream
    ) -> None:
        super().__init__(path, container, stream)
        self._positions = sorted(entry.pos for entry in stream.index_entries if entry.size)
        self._listed = self._counted = self._lost = self._end = 0

    def follows_gap(self, packet: Packet) -> bool:
        if packet.pos is None:
            return False
        listed = bisect_left(self._positions, packet.pos + 1)
        lost = max(0, listed - self._listed - 1)
        self._listed, self._lost = listed, self._lost + lost
        self._counted, self._end = (packet.dts or 0) + 1, packet.pos + packet.size
        return lost > 0

    def ends_early(self) -> bool:
        if self._listed < len(self._positions):
            return True
        missing = self._stream.frames % _AVI_UNKNOWN_COUNT - self._counted - self._lost
        # The header's count includes empty chunks, which repeat a frame and give no packet.
        tail = self._read(self._end).partition(b"idx1")[0] if missing > 0 else b""
        return missing > len(_AVI_EMPTY_CHUNK.findall(tail))


class _MatroskaCheck(_Check):
    """Matroska's blocks lie close together, so bytes that no packet explains were skipped."""

    _position: int | None = None  # of the last video packet
    _explained = 0  # bytes since then
    _skips_since = False
    _key_frames = 0

    def add(self, packet: Packet) -> None:
        super().add(packet)
        self._skips_since = self._skipped(packet.pos or 0) > 0
        transparency = packet.get_sidedata("matroska_block_additional")
        self._explained += packet.size + transparency.data_size + _MATROSKA_OVERHEAD

    def follows_gap(self, packet: Packet) -> bool:
        skipped = self._skipped(packet.pos or 0)
        self._position, self._explained = packet.pos, _MATROSKA_OVERHEAD
        self._key_frames += packet.is_keyframe
        return skipped > 0

    def ends_early(self) -> bool:
        if self._skips_since or self._stated_size() > self._file_size:
            return True
        # An index and tags may follow the last block, so the time must fall short as well.
        is_short = self._container.duration is None or self._missing_seconds() > 0.1
        return is_short and self._skipped(self._file_size) > self._key_frames * _MATROSKA_OVERHEAD

    def _skipped(self, position: int) -> int:
        return 0 if self._position is None else position - self._position - self._explained

    def _stated_size(self) -> int:
        """0 if the file was written as a stream."""
        header, _, rest = self._read(0, 256).partition(_MATROSKA_SEGMENT)
        if not rest:
            return 0
        # The first set bit gives the number's length. All ones after it mean "unknown".
        length = 9 - rest[0].bit_length()
        unknown = (1 << 7 * length) - 1
        size = int.from_bytes(rest[:length], "big") & unknown
        return 0 if size == unknown else len(header) + len(_MATROSKA_SEGMENT) + length + size


_CHECKS: dict[str, type[_Check]] = {
    "avi": _AviCheck,
    "matroska,webm": _MatroskaCheck,
    "mpegts": _TransportCheck,
    **dict.fromkeys(["asf", "flv", "mxf"], _DurationCheck),
}
