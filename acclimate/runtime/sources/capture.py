"""One connection to a live camera: a device, a network stream or a GStreamer pipeline."""

import re
import shlex
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import av

from acclimate.errors import InputError, first_line
from acclimate.redaction import redacted
from acclimate.runtime.sources.addresses import Address
from acclimate.runtime.sources.devices import device_settings, open_device
from acclimate.runtime.sources.recordings import RecordingGuard
from acclimate.runtime.sources.video import VideoTrack, open_container
from acclimate.runtime.sources.video_frames import BT601, DecodedFrame

# Without a picture for this long, the connection is given up.
TIMEOUT_SECONDS = 10

_GSTREAMER = "gst-launch-1.0"
# Y4M has no field for the colour matrix, so it is fixed. GStreamer pads the rows of other sizes,
# and y4menc passes the padding on; the pixel aspect makes up for the scaling.
_PIPELINE_END = (
    "videoconvert ! videoscale method=catrom add-borders=false ! "
    "video/x-raw,format=I420,colorimetry=bt601,width=[8,32768,8],height=[2,32768,2] ! "
    "y4menc ! fdsink"
)

# A URL gets the options of every protocol, as one may redirect to another.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module="acclimate")

Container = av.container.InputContainer


def check_available(address: Address) -> None:
    """Refuses what no later attempt could open."""
    if address.kind == "pipeline":
        if not shutil.which(_GSTREAMER):
            raise InputError(f"a pipeline needs {_GSTREAMER}: apt install gstreamer1.0-tools")
        _pipeline_words(address)
    if address.kind == "device":
        if sys.platform not in ("linux", "darwin"):
            raise InputError("a camera's index works on Linux and macOS: give a pipeline or a URL")
        device_settings(address)


class Capture:
    def __init__(self, address: Address) -> None:
        self._address, self._stopped = address, False
        self._process: subprocess.Popen[str] | None = None
        self._recordings = RecordingGuard()

    def connect(self, deliver: Callable[[DecodedFrame], None]) -> str:
        """Delivers every frame until it is stopped or the connection ends, and then says why."""
        try:
            with self._open() as container:
                self._read(container, deliver)
        except (av.ExitError, TimeoutError):
            return f"no picture came for {TIMEOUT_SECONDS} s"
        except (av.FFmpegError, OSError, InputError) as error:
            return redacted(first_line(error))
        return "the stream ended"

    def stop(self) -> None:
        self._stopped = True
        if self._process:
            self._process.kill()

    def _open(self) -> AbstractContextManager[Container]:
        if self._address.kind == "pipeline":
            return self._open_pipeline()
        if self._address.kind == "device":
            return open_device(self._address, TIMEOUT_SECONDS)
        return _open_url(self._address)

    def _read(self, container: Container, deliver: Callable[[DecodedFrame], None]) -> None:
        track, last_picture = VideoTrack(container), time.monotonic()
        is_url, decoder = self._address.kind == "url", track.stream.codec_context
        if not is_url and decoder.name == "rawvideo":
            decoder.colorspace = BT601  # at any size, from a USB camera as from our pipeline
        for packet in self._recordings.packets(container, track) if is_url else track.packets:
            if self._stopped:
                return
            # Lost packets are everyday events, and the next key frame mends them.
            with suppress(av.InvalidDataError):
                for frame in track.decode(packet) if track.owns(packet) else ():
                    last_picture = time.monotonic()
                    deliver(frame)
            if time.monotonic() - last_picture > TIMEOUT_SECONDS:
                raise TimeoutError

    @contextmanager
    def _open_pipeline(self) -> Iterator[Container]:
        """In a process of its own, which can be killed when a camera's driver hangs."""
        ours, theirs = socket.socketpair()
        ours.settimeout(TIMEOUT_SECONDS)
        with ours, ours.makefile("rb", buffering=0) as pictures:
            with theirs:
                # Not its standard output, to which Jetson's camera source prints.
                sink = [f"fd={theirs.fileno()}", "sync=true"]
                self._process = process = subprocess.Popen(
                    [_GSTREAMER, "--quiet", *_pipeline_words(self._address), *sink],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    text=True,
                    errors="replace",
                )
            assert process.stderr
            complaints: deque[str] = deque(maxlen=1)
            lines = (
                line for line in process.stderr if line.startswith(("ERROR: from", "WARNING: err"))
            )
            listener = threading.Thread(target=complaints.extend, args=[lines], daemon=True)
            listener.start()
            try:
                with open_container(
                    pictures, format="yuv4mpegpipe", buffer_size=1 << 20
                ) as container:
                    yield container
            finally:
                process.kill()
                process.wait()
                listener.join()
                process.stderr.close()
                if complaints:
                    raise InputError(f"GStreamer: {complaints[0].partition(': ')[2]}")


def _open_url(address: Address) -> Container:
    options = {
        # Over UDP a busy moment loses packets, and smears the picture until the next key frame.
        "rtsp_transport": "tcp",
        "allowed_media_types": "video",
        "analyzeduration": "500000",  # microseconds, which the first frames would lag by
        # FFmpeg would otherwise send the password to whoever answers.
        "tls_verify": "1",
        "ca_file": ssl.get_default_verify_paths().cafile or "",
    }
    return open_container(
        address.target,
        container_options={key: value for key, value in options.items() if value},
        timeout=TIMEOUT_SECONDS,
    )


def _pipeline_words(address: Address) -> list[str]:
    """A pipeline written for OpenCV ends in an appsink, whose place ours takes."""
    pipeline = re.sub(r"!\s*appsink\b[^!]*$", "", address.target)
    try:
        return shlex.split(f"{pipeline} ! {_PIPELINE_END}")
    except ValueError as error:
        raise InputError(f"can't read the pipeline {address.name}: {error}") from None
