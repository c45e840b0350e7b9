"""A real RTSP server on loopback, and cameras that publish to it."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.running import background, eventually

PASSWORD = "s3cret@Pw"


def program(name):
    """`.ci/run` installs them all, and there a missing one is a failure."""
    path = shutil.which(name) or shutil.which(name, path=Path(__file__).parents[1] / ".tools/bin")
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}: docs/development.md")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def url(port, path, password=PASSWORD):
    return f"rtsp://admin:{password}@127.0.0.1:{port}/{path}"


def pattern(size):
    """FFmpeg's arguments for a moving test picture."""
    encoding = "-c:v libx264 -preset ultrafast -tune zerolatency -g 10 -pix_fmt yuv420p"
    return ["-f", "lavfi", "-i", f"testsrc=size={size}:rate=30", *encoding.split()]


@contextmanager
def rtsp_server(folder, port, cameras, **settings):
    """`cameras` has FFmpeg's input arguments for each path. Yields the server's process."""
    actions = [{"action": "read"}, {"action": "publish"}]
    settings |= {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": actions}],
        "paths": {"all_others": {}},
        **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
    }
    (folder / f"{port}.yml").write_text(json.dumps(settings))
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "cwd": folder}

    def is_listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with ExitStack() as stack:
        server = stack.enter_context(background([program("mediamtx"), f"{port}.yml"], **quiet))
        eventually(is_listening)
        for path, source in cameras.items():
            output = ["-f", "rtsp", "-rtsp_transport", "tcp", url(port, path)]
            command = [program("ffmpeg"), "-v", "quiet", "-re", *source, *output]
            stack.enter_context(background(command, **quiet))
        yield server
