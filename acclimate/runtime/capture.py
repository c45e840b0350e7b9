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
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import av

from acclimate.errors import InputError, first_line
from acclimate.redaction import redacted
from acclimate.runtime.addresses import Address
from acclimate.runtime.video import open_container, video_stream

# Without a picture for this long, the connection is given up.
TIMEOUT_SECONDS = 10

_GSTREAMER = "gst-launch-1.0"
# Y4M has no field for the colour matrix, so it must be the one that FFmpeg assumes.
_PIPELINE_END = "videoconvert ! video/x-raw,format=I420,colorimetry=bt601 ! y4menc ! fdsink"

Container = av.container.InputContainer


def check_available(address: Address) -> None:
    """Refuses what no later attempt could open."""
    if address.kind == "pipeline":
        if not shutil.which(_GSTREAMER):
            raise InputError(f"a pipeline needs {_GSTREAMER}: apt install gstreamer1.0-tools")
        _pipeline_words(address)
    if address.kind == "device" and sys.platform not in ("linux", "darwin"):
        raise InputError("a camera's index works on Linux and macOS: give a pipeline or a URL")


class Capture:
    def __init__(self, address: Address) -> None:
        self._address, self._stopped = address, False
        self._process: subprocess.Popen[str] | None = None

    def connect(self, deliver: Callable[[av.VideoFrame], None]) -> str:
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
        return (_open_url if self._address.kind == "url" else _open_device)(self._address)

    def _read(self, container: Container, deliver: Callable[[av.VideoFrame], None]) -> None:
        stream, last_picture = video_stream(container), time.monotonic()
        for packet in container.demux():
            if self._stopped:
                return
            # Lost packets are everyday events, and the next key frame mends them.
            with suppress(av.InvalidDataError):
                for frame in stream.decode(packet) if packet.stream is stream else ():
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
                with av.open(
                    pictures, "r", format="yuv4mpegpipe", buffer_size=1 << 20
                ) as container:
                    yield container
            finally:
                process.kill()
                process.wait()
                listener.join()
                process.stderr.close()
                if complaints:
                    raise InputError(f"GStreamer: {complaints[0].partition(': ')[2]}")


def _open_device(address: Address) -> Container:
    if sys.platform == "darwin":
        return av.open(address.target, format="avfoundation", options={"framerate": "30"})
    path = f"/dev/video{int(address.target)}" if address.target.isdigit() else address.target
    return av.open(path, format="v4l2", timeout=TIMEOUT_SECONDS)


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
    container = open_container(
        address.target,
        container_options={key: value for key, value in options.items() if value},
        timeout=TIMEOUT_SECONDS,
    )
    if (container.duration or 0) > av.time_base:
        container.close()
        raise InputError("it is a recording and not a live stream: download it first")
    return container


def _pipeline_words(address: Address) -> list[str]:
    """A pipeline written for OpenCV ends in an appsink, whose place ours takes."""
    pipeline = re.sub(r"!\s*appsink\b[^!]*$", "", address.target)
    try:
        return shlex.split(f"{pipeline} ! {_PIPELINE_END}")
    except ValueError as error:
        raise InputError(f"can't read the pipeline {address.name}: {error}") from None
