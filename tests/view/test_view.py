"""The live view and the demo, over real HTTP and in headless Chromium."""

import base64
import json
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families

from acclimate import Classifier, LiveView
from acclimate.errors import InputError
from tests.rtsp import program
from tests.running import EAGER, announced_url, eventually, started

MARKUP = '<img src=x onerror="document.title=1">\n"'
TOKEN = "0123456789abcdef"
PAUSE = {"camera": "gate", "action": "pause"}

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def classifier(bundle, frames):
    """Two cameras that go on serving and learning."""
    stop = threading.Event()
    with Classifier(bundle, method="motta", options=EAGER) as classifier:
        cameras = [classifier.camera(name) for name in ("gate", MARKUP)]

        def serve():
            while not stop.wait(0.1):
                for camera in cameras:
                    camera.predict_prepared(frames[:4])

        (thread := threading.Thread(target=serve)).start()
        eventually(lambda: all(camera.summary().updates for camera in cameras))
        yield classifier
        stop.set()
        thread.join()


@pytest.fixture(scope="module")
def browser():
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@contextmanager
def opened(browser, url, **options):
    """The page must load nothing from elsewhere, and raise nothing."""
    with browser.new_context(**options) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on(
            "console", lambda message: message.type == "error" and problems.append(message.text)
        )
        page.on("request", lambda r: r.url.startswith((url, "data:")) or problems.append(r.url))
        page.goto(url)
        yield page
        assert not problems


def fetch(url, body=None, **headers):
    headers = {"Content-Type": "application/json"} | {
        k.replace("_", "-"): v for k, v in headers.items()
    }
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def has_line(canvas):
    """Whether anything on it has a strong colour."""
    return canvas.evaluate(
        """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height)
            .data.some((value, index, data) => index % 4 == 0 && data[index + 1] - value > 60)"""
    )


def test_the_page_shows_each_camera_and_its_controls_work(browser, classifier):
    with (
        LiveView(classifier, 0, token=TOKEN) as view,
        opened(browser, view.url, http_credentials={"username": "me", "password": TOKEN}) as page,
    ):
        gate, other = page.locator(".camera").nth(0), page.locator(".camera").nth(1)
        expect(page.locator("#status")).to_have_text("2 of 2 up")
        assert other.locator("h2").text_content() == MARKUP
        assert page.title() == "Acclimate"
        expect(gate.locator(".sure")).to_contain_text("% confident")
        expect(gate.locator(".gate")).to_have_text("Admitted")
        expect(gate.locator(".decisions")).to_contain_text("publish")
        expect(gate.locator("img")).to_have_js_property("naturalWidth", 32)
        for chart in ("confidence", "rate", "guard"):
            eventually(lambda chart=chart: has_line(gate.locator(f".{chart} canvas")))

        gate.get_by_text("Pause learning").click()
        expect(gate.locator(".state")).to_have_text("Learning paused")
        page.once("dialog", lambda dialog: dialog.accept())
        gate.get_by_text("Reset").click()
        expect(gate.locator(".guard b")).to_have_text("source model")
        expect(other.locator(".state")).to_have_text("Adapted")
        gate.get_by_text("Resume learning").click()
        expect(gate.locator(".state")).to_have_text("Adapted")


def test_other_sites_can_neither_read_nor_control(classifier):
    with LiveView(classifier, 0) as view:
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}
        control = f"{view.url}api/control"
        assert fetch(f"{view.url}api/state", Host="rebound.example")[0] == 403
        assert fetch(control, PAUSE, Origin="http://elsewhere.example")[0] == 403
        assert fetch(control, PAUSE, Origin="null")[0] == 403
        assert fetch(control, PAUSE, Content_Type="text/plain")[0] == 403
        assert fetch(control)[0] == 405
        assert fetch(control, PAUSE | {"action": "explode"})[0] == 400
        assert fetch(control, PAUSE | {"camera": "none"})[0] == 404
        assert not any(camera.paused for camera in classifier.status().cameras)
        with pytest.raises(InputError, match="can't serve the view"):
            LiveView(classifier, view.url[7:-1])


def test_any_other_address_needs_a_token_for_everything(classifier):
    for address, token in [("0.0.0.0:0", None), ("[::]:0", None), (0, "short"), ("x", TOKEN)]:
        with pytest.raises(InputError):
            LiveView(classifier, address, token=token)
    basic = base64.b64encode(f"me:{TOKEN}".encode()).decode()
    with LiveView(classifier, 0, token=TOKEN) as view:
        for path in ("", "live.js", "api/state", "metrics", "health"):
            logins = ["", f"Bearer {TOKEN}é", "Basic !", f"Bearer {TOKEN}", f"Basic {basic}"]
            codes = [fetch(view.url + path, Authorization=login)[0] for login in logins]
            assert codes == [401, 401, 401, 200, 200]


def test_metrics_parse_and_health_follows_the_cameras(classifier, bundle):
    with LiveView(classifier, 0) as view:
        before = classifier.camera(MARKUP).summary().frames
        families = text_string_to_metric_families(fetch(f"{view.url}metrics")[1])
        values = {
            s.name: s.value for f in families for s in f.samples if s.labels == {"camera": MARKUP}
        }
        assert (
            before <= values["acclimate_frames_total"] <= classifier.camera(MARKUP).summary().frames
        )
        assert values["acclimate_latency_seconds_count"] >= before
        assert values["acclimate_state_version"] > 0
        assert json.loads(fetch(f"{view.url}health")[1])["status"] == "ok"
    with Classifier(bundle, method="none") as idle, LiveView(idle, 0) as view:
        for index in range(13):
            idle.camera(f"silent {index}")
        assert fetch(f"{view.url}health")[0] == 503
        assert len(json.loads(fetch(f"{view.url}api/state?page=7")[1])["cameras"]) == 1


def test_the_demos_weather_changes_from_the_page(browser, bundle, stills, tmp_path):
    with started(
        "demo", stills, "--model", bundle.path, cwd=tmp_path, stdout=subprocess.PIPE
    ) as demo:
        with opened(browser, announced_url(demo)) as page:
            expect(page.locator("#frozen .score")).to_contain_text("%")
            page.get_by_role("button", name="Night").click()
            expect(page.get_by_role("button", name="Let it roll")).to_have_attribute(
                "aria-pressed", "false"
            )
            eventually(lambda: has_line(page.locator("#agreement")))
            page.wait_for_timeout(500)
        demo.send_signal(signal.SIGINT)
        summary = demo.communicate(timeout=60)[0]
    assert (demo.returncode, "night" in summary, "fog" in summary) == (0, True, False)


def test_the_demo_ends_by_itself_with_a_summary_and_a_plot(bundle, tmp_path):
    unpaced = "from acclimate.cli import demo, main; demo._FASTEST_RATE = 1e6; main.main()"
    command = [sys.executable, "-c", unpaced, "demo", "--model", bundle.path]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    rows = [line.split() for line in result.stdout.splitlines()[2:7]]
    assert [row[0] for row in rows] == ["clear", "noise", "fog", "blur", "night"]
    assert rows[0][2] == "100%"
    assert [path.name for path in tmp_path.iterdir()] == ["acclimate-demo.png"]
    assert Image.open(tmp_path / "acclimate-demo.png").width > 800
