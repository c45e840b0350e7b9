"""Tells a finished recording from a live stream, so that a recording is never replayed."""

import time
from collections.abc import Iterator

import av

from acclimate.errors import InputError
from acclimate.runtime.sources.damage import Packet
from acclimate.runtime.sources.video import VideoTrack

_REFUSAL = "it is a recording and not a live stream: download it first"
# Some cameras announce an endless stream with a huge Content-Length.
_ENDLESS_BYTES = 999_999_999
# Multipart MJPEG, playlists and snapshots may be live though they have a length.
_LIVE_WITH_LENGTH = ("mpjpeg", "hls", "dash", "sdp", "image2", "_pipe")


class RecordingGuard:
    """Watches one URL over all its connections."""

    def __init__(self) -> None:
        self._recording: int | None = None  # the hash of its first packet

    def packets(
        self, container: av.container.InputContainer, track: VideoTrack
    ) -> Iterator[Packet]:
        """The track's packets. A recording that hides its length is refused the second time."""
        size, name = container.size or 0, container.format.name
        has_length = 0 < size < _ENDLESS_BYTES
        if (container.duration or 0) > av.time_base or (
            has_length and not name.endswith(_LIVE_WITH_LENGTH)
        ):
            raise InputError(_REFUSAL)
        first, seconds, waited, asked = None, 0.0, 0.0, time.monotonic()
        try:
            for packet in track.packets:
                waited += time.monotonic() - asked
                if track.owns(packet):
                    first = first or hash((packet.pts, bytes(packet)))
                    if first == self._recording:
                        raise InputError(_REFUSAL)
                    seconds += float((packet.duration or 0) * packet.time_base)
                yield packet
                asked = time.monotonic()
        finally:  # without a length, FFmpeg takes even a proper end for an error
            # A camera makes its reader wait for each frame. MJPEG has no clock to compare with.
            if has_length or (name != "mpjpeg" and (size > 0 or waited < seconds / 4)):
                self._recording = first
