"""Live sources, against real servers on loopback and a real GStreamer."""

import functools
import http.server
import io
import signal
import ssl
import subprocess
import threading
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from acclimate import Classifier
from acclimate.errors import InputError
from acclimate.runtime.sources import capture
from acclimate.runtime.sources.addresses import parse_address, read_camera_list
from acclimate.runtime.sources.pictures import prepare
from acclimate.runtime.sources.streams import streams
from acclimate.runtime.sources.video_frames import prepare_frame
from tests import rtsp
from tests.running import announced_url, eventually, started, written
from tests.runtime.sources.test_sources import write_video
from tests.runtime.sources.test_video import (
    SMALL,
    as_frame,
    assert_shows_a_square,
    record,
    square_on_black,
    write,
)

ORANGE = (220, 120, 30)


@pytest.fixture(scope="module")
def frozen(bundle):
    with Classifier(bundle, method="none") as classifier:
        yield classifier


def first(classifier, *sources):
    with closing(classifier.run(*sources)) as results:
        return next(results)


class CameraHandler(http.server.SimpleHTTPRequestHandler):
    """/mjpeg grows with every frame, as no real camera does. Other paths are files.

    After a file's path, ?unsized leaves out its length, and ?live also paces it.
    """

    def do_GET(self):
        path, _, manner = self.path.partition("?")
        if manner:
            return self.send_unsized(Path(self.translate_path(path)).read_bytes(), manner == "live")
        if self.path != "/mjpeg":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(OSError):
            for index in range(3000):
                Image.new("RGB", (64 + index // 5, 48), ORANGE).save(file := io.BytesIO(), "JPEG")
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}"
                self.wfile.write(f"{head}\r\n\r\n".encode() + file.getvalue() + b"\r\n")
                time.sleep(0.01)

    def send_unsized(self, content, paced):
        self.send_response(200)
        self.end_headers()
        step = len(content) // 20 + 1
        with suppress(OSError):
            for start in range(0, len(content), step):
                self.wfile.write(content[start : start + step])
                time.sleep(0.06 * paced)

    def log_message(self, *_):
        pass


@contextmanager
def http_camera(folder, tls=None):
    handler = functools.partial(CameraHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http{'s' * bool(tls)}://localhost:{server.server_port}"
        server.shutdown()


def test_rtsp_comes_back_at_another_size_and_no_password_shows(bundle, tmp_path):
    port, other_port, output = rtsp.free_port(), rtsp.free_port(), tmp_path / "out.jsonl"
    gate, steady = "gate", "steady"
    sources = [
        f"gate={rtsp.url(port, 'gate')}",
        f"steady={rtsp.url(other_port, 'yard')}",
        rtsp.url(other_port, "yard?pwd=s3cret", password="s3cret-wrong"),
    ]
    (tmp_path / "cameras.txt").write_text("\ufeff# site\r\n\r\n" + " \r\n".join(sources))
    output.write_text('{"source": "an earlier run", "label": null}')
    options = ["--cameras", tmp_path / "cameras.txt", "--state", tmp_path / "state", "--view", 0]

    def served(source):
        return sum(r["source"] == source and r["label"] is not None for r in written(tmp_path))

    with (
        rtsp.rtsp_server(tmp_path, other_port, {"yard": rtsp.pattern("96x64")}),
        started("run", bundle.path, *options, "--output", output) as process,
    ):
        view = announced_url(process)
        with rtsp.rtsp_server(tmp_path, port, {"gate": rtsp.pattern("128x96")}):
            eventually(lambda: served(gate) > 10)
        time.sleep(0.5)
        before, others = served(gate), served(steady)
        eventually(lambda: served(steady) > others + 20)
        assert served(gate) == before
        pages = [
            urllib.request.urlopen(view + p).read() for p in ("api/state", "metrics", "health")
        ]
        with rtsp.rtsp_server(tmp_path, port, {"gate": rtsp.pattern("64x112")}):
            eventually(lambda: served(gate) > before + 10)
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=60)[1]
    assert process.returncode == 0
    assert f"{gate} is up, at 64 x 112" in log
    assert "401" in log
    assert "frames/s" in log
    assert b'"degraded"' in pages[2]
    earlier, *lines = written(tmp_path)
    assert earlier["source"] == "an earlier run"
    lines = [line for line in lines if line["source"] == gate]
    assert any("the camera is down" in line.get("error", "") for line in lines)
    assert all(b["frame"] == a["frame"] + 1 + b["dropped"] for a, b in pairwise(lines))
    files = [str(p).encode() + p.read_bytes() for p in [output, *(tmp_path / "state").iterdir()]]
    assert not any(b"s3cret" in text for text in [log.encode(), *pages, *files])


def test_a_stalled_server_times_out_and_is_tried_again(frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "TIMEOUT_SECONDS", 2)
    port = rtsp.free_port()
    with (
        rtsp.rtsp_server(tmp_path, port, {"a": rtsp.pattern("64x48")}) as server,
        closing(frozen.run(rtsp.url(port, "a"))) as results,
    ):
        next(result for result in results if result.prediction)
        server.send_signal(signal.SIGSTOP)
        assert "no picture came for 2 s" in next(r.error for r in results if r.error)
        server.send_signal(signal.SIGCONT)
        assert next(result for result in results if result.prediction).dropped is not None


def test_a_slow_reader_gets_the_newest_frame_while_a_file_loses_none(frozen, stills, tmp_path):
    seen = []
    with http_camera(tmp_path) as url, closing(frozen.run(f"a={url}/mjpeg", stills)) as results:
        while not 12 <= sum(bool(result.file) for result in seen) < len(seen) - 8:
            seen.append(next(results))
            time.sleep(0.05)
        counters = frozen.camera("a").summary()
        picture = frozen.status().cameras[0].picture
    live = [result for result in seen if not result.file]
    assert [result.frame for result in seen if result.file] == list(range(12))
    assert all(result.prediction for result in seen)
    assert counters.dropped == live[-1].frame + 1 - len(live) > len(live)
    np.testing.assert_allclose(picture[16, 16], ORANGE, atol=6)


def connections(address, count):
    """The frames that each connection in a row gives, and why it ends."""
    camera = capture.Capture(parse_address(address))
    for _ in range(count):
        frames = []
        yield frames, camera.connect(frames.append)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.ts", "clip.mkv", "clip.264"])
def test_a_recording_is_not_taken_for_a_camera(frozen, frames, tmp_path, name):
    write_video(tmp_path / name, frames, "libx264")
    with http_camera(tmp_path) as url:
        assert "is a recording" in first(frozen, f"{url}/{name}").error


def test_a_recording_that_hides_its_length_is_served_once(tmp_path):
    record(tmp_path / "clip.ts", range(100))
    with http_camera(tmp_path) as url:
        (served, _), *later = connections(f"{url}/clip.ts?unsized", 3)
    assert len(served) > 90
    assert all(not frames and "is a recording" in cause for frames, cause in later)


def test_a_live_stream_that_drops_is_read_again_and_in_its_true_shape(tmp_path):
    narrow = as_frame(square_on_black(128, 64)[:, ::2])
    options = {"tune": "zerolatency", "g": "1"}
    write(tmp_path / "a.ts", [narrow] * 30, sample_aspect_ratio=Fraction(2), options=options)
    with http_camera(tmp_path) as url:
        for frames, cause in connections(f"{url}/a.ts?live", 2):
            assert (len(frames), "recording" in cause) == (30, False)
            assert_shows_a_square(prepare_frame(frames[-1], SMALL))


@pytest.mark.parametrize("size", [(100, 75), (101, 64), (854, 481), (1366, 768)])
def test_a_pipeline_of_any_size_keeps_its_picture(tmp_path, size):
    rtsp.program("gst-launch-1.0")
    picture = Image.new("RGB", size, ORANGE)
    picture.paste((30, 60, 220), (size[0] // 2 + size[1] // 4, 0, *size))
    picture.save(tmp_path / "a.png")
    ((frames, _),) = connections(
        f"filesrc location={tmp_path}/a.png ! pngdec ! imagefreeze num-buffers=2", 1
    )
    assert len(frames) == 2
    for frame in frames:
        error = np.abs(prepare_frame(frame, SMALL) - prepare(picture, SMALL).astype(int))
        assert error.mean() < 7


def test_tls_is_refused_until_the_certificate_is_trusted(frozen, tmp_path, monkeypatch):
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem"
    command = [rtsp.program("openssl"), *request.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    port = rtsp.free_port()
    secure = {
        "rtspEncryption": "optional",
        "rtspsAddress": f"127.0.0.1:{port}",
        "rtspServerKey": "key.pem",
        "rtspServerCert": "cert.pem",
    }
    with (
        http_camera(tmp_path, tls) as url,
        rtsp.rtsp_server(tmp_path, rtsp.free_port(), {}, **secure),
    ):
        rtsps = f"rtsps://localhost:{port}/a"
        assert first(frozen, f"{url}/mjpeg").error
        assert "401" not in first(frozen, rtsps).error
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert first(frozen, f"{url}/mjpeg").prediction
        assert "401" in first(frozen, rtsps).error  # it got as far as the login


@pytest.mark.parametrize("end", ["", " ! videoconvert ! video/x-raw, format=BGR ! appsink drop=1"])
def test_a_pipeline_keeps_its_colours_and_leaves_no_process(frozen, end):
    rtsp.program("gst-launch-1.0")
    source = "videotestsrc is-live=true pattern=solid-color foreground-color=0xffdc781e"
    caps = "'video/x-raw,width=(int)1280,height=720,framerate=10/1'"
    others = set(psutil.Process().children())
    with closing(frozen.run(f"{source} ! {caps}{end}")) as results:
        assert all(result.prediction for result in islice(results, 2))
        np.testing.assert_allclose(frozen.status().cameras[0].picture[16, 16], ORANGE, atol=6)
        (pipeline,) = set(psutil.Process().children()) - others
    eventually(lambda: not pipeline.is_running())


def test_a_broken_pipeline_and_a_missing_device_say_why(frozen):
    rtsp.program("gst-launch-1.0")
    assert 'no element "nosuchsrc"' in first(frozen, "nosuchsrc ! queue").error
    assert "No such file" in first(frozen, 97).error


def test_a_bug_is_raised_and_not_taken_for_an_outage(frozen, tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "open_container", lambda: None)
    with http_camera(tmp_path) as url, pytest.raises(TypeError):
        first(frozen, f"{url}/mjpeg")


def test_cameras_need_distinct_names_and_a_readable_list(tmp_path):
    with pytest.raises(InputError, match="NAME=SOURCE"):
        streams(["rtsp://a:1@cam/x", "rtsp://b:2@cam/x"])
    (tmp_path / "list.txt").write_text("0\n1\n", "utf-16")
    with pytest.raises(InputError, match="not UTF-8"):
        read_camera_list(tmp_path / "list.txt")
