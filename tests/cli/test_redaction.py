"""No part of an address but its scheme, host and port is shown or saved."""

import hashlib
import http.server
import io
import re
import shutil
import signal
import sys
import threading
import time
import urllib.request
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from acclimate import Classifier
from acclimate.bundle.saved_state import encode_state
from acclimate.cli import bench
from acclimate.cli.main import app
from acclimate.errors import InputError, ModelError
from acclimate.models import open_model
from acclimate.redaction import redacted
from acclimate.runtime.sources.addresses import parse_address
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.streams import streams
from tests.running import announced_url, eventually, started, written

PATHS = [
    "/video.cgi?usr=admin&psw=plum7391",
    "/live.flv?jwt=plum7391",
    "/stream?code=plum7391",
    "/video.cgi?user=admin&pwd=plum&7391",
    "/api/stream.mjpeg?src=rtsp%3A%2F%2Fadmin%3Aplum7391%40127.0.0.1%2Fmain",
    "/plum7391/live",
]
# A port or a measurement can hold those digits by chance.
SECRET = re.compile(r"plum|(?<![\d.a-f])7391(?![\d.a-f])")


class Mjpeg(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        Image.new("RGB", (64, 48), "orange").save(file := io.BytesIO(), "JPEG")
        head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
        if "gone" in self.path:
            return self.send_error(404, self.path)
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        with suppress(OSError):
            for _ in range(3000):
                self.wfile.write(head.encode() + file.getvalue() + b"\r\n")
                time.sleep(0.02)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def origin():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mjpeg) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def save_as_release_0_1(folder, name, bundle, version):
    digest = hashlib.sha256(name.encode()).hexdigest()[:12]
    file = folder / f"{'-'.join(re.findall('[a-zA-Z0-9]+', name))[-64:]}+{digest}.safetensors"
    state = type(bundle.source_state)(version, bundle.source_state.tensors)
    folder.mkdir(exist_ok=True)
    file.write_bytes(encode_state(state, bundle, name))


def test_cameras_keep_their_states_and_their_secrets(bundle, origin, tmp_path):
    former = [path.replace("pwd=plum", "pwd=***") for path in PATHS]
    for version, path in enumerate(former, 1):
        save_as_release_0_1(tmp_path / "states", origin + path, bundle, version)
    login = origin.replace("//", "//admin:plum7391@")
    sources = [login + path for path in (*PATHS, "/gone/plum7391")]
    options = "--method none --state states --view 0 --output out.jsonl"

    def versions():
        return {line["source"]: line["version"] for line in written(tmp_path)}

    with started("run", bundle.path, *sources, *options.split(), cwd=tmp_path) as process:
        view = announced_url(process)
        eventually(lambda: len(versions()) == len(sources))
        pages = [urllib.request.urlopen(view + p).read() for p in ("api/state", "metrics")]
        process.send_signal(signal.SIGTERM)
        log = process.communicate(timeout=60)[1]
    names = [parse_address(origin + path).name for path in PATHS]
    assert [versions()[name] for name in names] == [1, 2, 3, 4, 5, 6]
    assert all(f'camera="{name}"'.encode() in pages[1] for name in names)
    assert "404" in log
    files = [p.name.encode() + p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()]
    shown = re.sub(rb"base64,[^\"]+", b"", b"\n".join([log.encode(), *pages, *files]))
    assert not SECRET.search(shown.decode("latin-1"))
    with (
        Classifier(bundle, method="none", state=tmp_path / "states") as again,
        closing(again.run(origin + PATHS[1])) as results,
    ):
        assert next(results).prediction.version == 2


@pytest.mark.parametrize("saved", ["stills/", "./stills", "./stills/"])
def test_a_folder_has_one_state_however_it_is_spelled(bundle, stills, monkeypatch, saved):
    monkeypatch.chdir(stills.parent)
    save_as_release_0_1(folder := stills.parent / "states", saved, bundle, 5)
    with Classifier(bundle, method="none", state=folder) as classifier:
        for spelling in ("./stills", "stills", "stills//"):
            last = list(classifier.run(spelling))[-1]
            assert (last.source, last.prediction.version) == (spelling, 5)
    assert [path.name for path in folder.glob("*.safetensors")] == ["stills.safetensors"]


def test_a_name_follows_the_hidden_parts_and_not_the_password():
    def names(*texts):
        return {parse_address(text).name for text in texts}

    same = names("rtsp://a:1@cam:554/v?ch=1&pwd=a", "rtsp://b:p@ss@cam:554/v?ch=1&pwd=b")
    assert same == {"rtsp://cam:554#7de8110e"}  # saved states depend on it
    assert names("rtspsrc location=rtsp://a:1@cam/v user-pw=a ! decodebin") == names(
        "rtspsrc location=rtsp://b:2@cam/v user-pw=b ! decodebin"
    )
    ends = ["a?ch=1", "a?ch=2", "b?ch=1", "a?token=1", "a?token=2"]
    ends += [f"user=a_password=b_channel={number}" for number in (1, 2)]
    assert len(names(*(f"rtsp://cam/{end}" for end in ends))) == len(ends)
    assert names("rtsp://a:1@cam", "gate-2=rtsp://a:1@cam/x") == {"rtsp://cam", "gate-2"}
    with pytest.raises(InputError, match="NAME=SOURCE"):
        streams(["rtsp://a:1@cam/x", "rtsp://b:2@cam/x"])


@given(
    st.text("a1 @:/?#&=!'\"%[].\n\\é", max_size=5),
    st.sampled_from(["rtsp://", "rtps://", "rtsp:/", "rtsp//", "rtsp:", "//", "a=http://", ""]),
    st.sampled_from(
        [
            "admin:{}@127.0.0.1/stream",
            "127.0.0.1/{}/live",
            "127.0.0.1:554/live?code={}",
            "localhost/live#{}",
            "127.0.0.1/live?src=rtsp://admin:{}@127.0.0.1",
        ]
    ),
    st.sampled_from(["{}", "rtspsrc location={} ! decodebin", "rtspsrc location={}"]),
)
def test_no_secret_reaches_a_name_or_an_error(middle, start, rest, around):
    """Nothing here connects."""
    text = around.format(start + rest.format(f"QQ{middle}ZZ"))
    shown = redacted(text) + redacted(f"can't open '{text}': it failed")
    try:
        (stream,) = streams([text])
        shown += repr(stream)
        Source(stream.addresses[0])
    except InputError as error:
        shown += str(error)
    assert "QQ" not in shown
    assert "ZZ" not in shown


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        ("videotestsrc pattern=plum7391", 'could not set property "pattern"'),
        ("videotestsrc name=a plum", "no element"),
        ("nosuchsrc user-pw=plum7391", 'no element "nosuchsrc"'),
        ("filesrc location=/plum7391", "GstFileSrc:filesrc0: "),
    ],
)
@pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")
def test_gstreamers_errors_keep_their_cause_and_lose_the_secret(bundle, pipeline, cause):
    with (
        Classifier(bundle, method="none") as classifier,
        closing(classifier.run(f"{pipeline} ! queue")) as results,
    ):
        result = next(results)
    assert cause in result.error
    assert not SECRET.search(repr(result))


@pytest.mark.parametrize(
    "line",
    [
        "URL",
        "--URL",
        "run URL 0",
        "run m --seed URL",
        "run m --cameras URL",
        "run m stills --state=URL",
        "run m stills -o URL",
        "run m stills --method URL",
        "doctor URL",
        "export URL -o out",
        "calibrate m URL",
        "bench m --data URL -o out",
        "demo --model URL",
    ],
)
def test_an_address_in_the_wrong_place_keeps_its_secret(origin, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    url = origin.replace("//", "//admin:plum@") + "/plum7391"
    result = CliRunner().invoke(app, line.replace("URL", url).split())
    shown = f"{result.output}{result.exception}"
    assert (result.exit_code != 0, list(tmp_path.iterdir())) == (True, [])
    assert "***" in shown or "valid int" in shown
    assert not SECRET.search(shown)


@pytest.mark.parametrize(
    "text", ["my photos/*.jpg", "/data/v1.2/a (1).png", "Input/output error", "Did you mean 'run'?"]
)
def test_paths_and_plain_words_are_shown(text):
    assert redacted(text) == text


def test_a_model_and_a_reports_command_keep_their_secrets(monkeypatch):
    with pytest.raises(ModelError, match=re.escape("rtsp://127.0.0.1/*** is not a model")):
        open_model("rtsp://admin:plum@127.0.0.1/7391")
    monkeypatch.setattr(sys, "argv", ["a", "bench", "--ray", "ray://127.0.0.1:1?token=plum"])
    assert bench._command_line() == "acclimate bench --ray 'ray://127.0.0.1:1/***'"
