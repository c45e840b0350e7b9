"""No run loses results or files, and a stopped one goes on."""

import json
import os
import pty
import shutil
import signal
import stat
import subprocess

import pytest
from typer.testing import CliRunner

from acclimate import Classifier
from acclimate.bundle.manifest import FORMAT_VERSION
from acclimate.cli.main import app
from acclimate.errors import AcclimateError, InputError
from acclimate.files import cache_folder, replace_file, replacing_folder
from acclimate.models import open_model
from acclimate.runtime.results import FrameResult
from acclimate.runtime.sinks.json_lines import JsonLinesSink
from tests.cli.test_redaction import origin  # noqa: F401 (a fixture)
from tests.running import COMMAND, background, eventually, records, started, written
from tests.runtime.sources.test_sources import write_video

JOB, OTHER_JOB, LIVE = "a" * 16, "b" * 16, None
STILL = FrameResult("photos", 0, "0.png", None, None, "unreadable")
CAMERA = FrameResult("gate", 0, None, None, None, "down", timestamp=1.0, dropped=0)


@pytest.fixture
def command(bundle, stills, monkeypatch):
    """Runs in this process, which is quicker, and in the folder that holds `stills`."""
    monkeypatch.chdir(stills.parent)
    shutil.copytree(bundle.path, "model")
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code


def stop_after(monkeypatch, command, line, count):
    write, calls = JsonLinesSink.write, iter(range(count))

    def write_or_stop(sink, result):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        write(sink, result)

    with monkeypatch.context() as patch:
        patch.setattr(JsonLinesSink, "write", write_or_stop)
        assert command(line) != 0


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("first", "second"), [(LIVE, JOB), (JOB, LIVE), (JOB, JOB), (JOB, OTHER_JOB)]
)
def test_a_second_run_is_refused_and_the_first_loses_nothing(tmp_path, first, second):
    (tmp_path / "link").symlink_to(output := tmp_path / "out.jsonl")
    with JsonLinesSink(output, first) as sink:
        for name in (output, tmp_path / "link"):
            with pytest.raises(InputError, match="another run is writing"):
                JsonLinesSink(name, second)
            sink.write(STILL)
    assert len(records(output.read_text())) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "out.jsonl"]


def test_cameras_share_a_log_that_no_job_replaces(tmp_path):
    output = tmp_path / "out.jsonl"
    with JsonLinesSink(output, LIVE) as first, JsonLinesSink(output, LIVE) as second:
        for sink in (first, second, first):
            sink.write(CAMERA)
    with pytest.raises(InputError, match="a live camera's log"):
        JsonLinesSink(output, JOB)
    assert len(written(tmp_path)) == 3


def test_a_job_replaces_results_and_sets_anything_else_aside(tmp_path):
    (output := tmp_path / "out.jsonl").write_text("my notes")
    for _ in range(2):
        with JsonLinesSink(output, JOB) as sink:
            sink.write(STILL)
    assert len(records(output.read_text())) == 1
    assert [path.read_text() for path in tmp_path.glob("out.jsonl.*")] == ["my notes"]


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}"])
@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="needs /proc")  # noqa: PTH110
def test_an_open_file_is_written_where_it_stands(command, tmp_path, name):
    with (tmp_path / "log").open("w", buffering=1) as log:
        os.set_inheritable(log.fileno(), True)  # as a shell's redirection is
        log.write("before\n")
        assert command(f"run model stills --method none -o {name.format(log.fileno())}") == 0
        log.write("after\n")
    before, *lines, after = (tmp_path / "log").read_text().splitlines()
    assert (before, len(lines), after) == ("before", 12, "after")


@pytest.mark.parametrize("name", ["-", "/dev/stdout", "/dev/stderr"])
def test_the_standard_streams_are_added_to(command, tmp_path, capfd, name):
    for descriptor in (1, 2):
        os.write(descriptor, b"before\n")
    assert command(f"run model stills --method none -o {name}") == 0
    text = capfd.readouterr()[name == "/dev/stderr"]
    assert (text.startswith("before\n"), text.count('{"source"')) == (True, 12)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "stills"]


@pytest.mark.parametrize(
    "line",
    [
        "run model stills -o model/manifest.json",
        "run model stills -o copy/manifest.json",
        "run model stills -o copy/classifier.onnx",
        "run model stills -o soft",
        "run model stills -o hard",
        "run model stills --state states -o states/stills.safetensors",
        "run model stills --state states -o states/.lock",
        "run model stills --state states -o hard-state",
        "run model --cameras list -o list",
        "demo stills --model model --plot model/calibration.png",
        "demo stills --model model --plot stills/frame0.png",
    ],
)
def test_an_output_never_lands_on_a_bundle_a_state_or_an_input(command, tmp_path, line):
    shutil.copytree("model", "copy")
    (tmp_path / "states").mkdir()
    for name in ("list", "states/gate.safetensors", "model/calibration.png"):
        (tmp_path / name).write_text("stills")
    (tmp_path / "soft").symlink_to("model/weights.safetensors")
    os.link("model/manifest.json", "hard")
    os.link("states/gate.safetensors", "hard-state")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="write to another file"):
        command(line)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_what_is_replaced_keeps_its_permissions(tmp_path):
    (folder := tmp_path / "folder").mkdir(0o750)
    (file := folder / "out.jsonl").touch(0o600)
    owner = (12345, 12346) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(file, *owner)
    os.utime(file, (0, 0))
    with JsonLinesSink(file, JOB) as sink:
        sink.write(STILL)
        assert [mode(path) for path in folder.iterdir()] == [0o600, 0o600]
    replace_file(file, b"new")
    with replacing_folder(folder) as staging:
        (staging / file.name).write_text("newer")
        assert mode(staging) == 0o700
    status = file.stat()
    assert (mode(folder), mode(file), (status.st_uid, status.st_gid)) == (0o750, 0o600, owner)
    assert status.st_mtime > 0


@pytest.mark.parametrize("count", [5, 13, 20, 33])
def test_a_stopped_job_ends_as_an_unbroken_one(command, frames, tmp_path, monkeypatch, count):
    write_video(tmp_path / "clip.mov", frames[:10])
    line = "run model stills stills/frame1.png stills/frame1.png clip.mov stills --method none -o"
    command(f"{line} whole")
    stop_after(monkeypatch, command, f"{line} out", count)
    (partial,) = tmp_path.glob("*.partial")
    # A mark, to tell these lines from ones that are made again, and half a line.
    partial.write_text(partial.read_text().replace('"version": 0', '"version": 9') + '{"source": ')
    stop_after(monkeypatch, command, f"{line} out", 2)
    assert command(f"{line} out") == 0
    whole, resumed = (records((tmp_path / name).read_text()) for name in ("whole", "out"))
    assert [record["version"] for record in resumed] == [9] * count + [0] * (36 - count)
    assert [(r["source"], r["frame"], r["file"], r["label"]) for r in resumed] == [
        (r["source"], r["frame"], r["file"], r["label"]) for r in whole
    ]
    assert not partial.exists()


@pytest.mark.parametrize("how", [signal.SIGHUP, signal.SIGKILL])
def test_a_job_goes_on_after_a_signal(command, stills, tmp_path, how):
    for index in range(1500):
        os.link(stills / "frame0.png", stills / f"copy{index}.png")
    line = "run model stills --method none --batch-size 1 -o out"
    with started(*line.split()) as process:
        eventually(lambda: written(tmp_path, "*.partial"), pause=0.002)
        process.send_signal(how)
        process.wait(60)
    subprocess.run([*COMMAND, *line.split()], check=True, capture_output=True)
    assert [record["frame"] for record in written(tmp_path, "out*")] == list(range(1512))


def test_a_job_that_was_stopped_after_its_last_line_is_completed(command, tmp_path, monkeypatch):
    line = "run model stills --method none -o out"
    stop_after(monkeypatch, command, line, 1)
    (partial,) = tmp_path.glob("*.partial")
    command(line)
    (tmp_path / "out").rename(partial)
    assert command(line) == 0
    assert len(records((tmp_path / "out").read_text())) == 12


@pytest.mark.parametrize("change", ["model", "setting", "content", "file"])
def test_another_jobs_lines_are_neither_used_nor_lost(
    command, stills, tmp_path, monkeypatch, change
):
    line = "run model stills --method none -o out"
    stop_after(monkeypatch, command, line, 5)
    (partial,) = tmp_path.glob("*.partial")
    partial.write_text(marked := partial.read_text().replace('"version": 0', '"version": 9'))
    if change == "model":
        manifest = tmp_path / "model/manifest.json"
        names = {"class_names": list("abcdefghij")}
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | names))
    elif change == "content":
        before = (photo := stills / "frame0.png").stat()
        photo.write_bytes(photo.read_bytes()[::-1])
        os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "file":
        (stills / "frame0.png").rename(stills / "last.png")
    assert command(line + " --seed 1" * (change == "setting")) == 0
    versions = [record["version"] for record in records((tmp_path / "out").read_text())]
    assert (len(versions), 9 in versions, partial.read_text()) == (12, False, marked)


def test_a_closed_terminal_is_a_clean_stop(bundle, origin, tmp_path):  # noqa: F811
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "run", bundle.path, origin, "--method", "none", "-o", "out.jsonl"]

    def hang_up_as_usual():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)

    with background(arguments, cwd=tmp_path, stderr=theirs, preexec_fn=hang_up_as_usual) as process:
        os.close(theirs)
        eventually(lambda: written(tmp_path))
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0


def test_under_nohup_a_hang_up_changes_nothing(bundle, origin):  # noqa: F811
    arguments = ["nohup", *COMMAND, "run", bundle.path, origin, "--method", "none"]
    with background(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGHUP)
        assert all(process.stdout.readline() for _ in range(30))


@pytest.mark.parametrize(
    "line",
    [
        "run loop stills",
        "run model stills -o loop",
        "run model stills -o loop/out",
        "run model stills --state loop",
        "run model --cameras loop",
        "bench model --data data --method none -o loop",
        "export model -o loop",
        "export model -o loop/model.onnx",
    ],
)
def test_a_loop_of_links_is_a_clear_error(command, tmp_path, line):
    (tmp_path / "loop").symlink_to("loop")
    shutil.copytree("stills", "data/0")
    with pytest.raises(AcclimateError, match=r"loop.*symbolic links"):
        command(line + " --method none" * line.startswith("run"))


def test_a_cache_that_cannot_be_written_serves_what_it_has(bundle, frames, tmp_path, monkeypatch):
    """Root can write anywhere, so folders stand where the lock files would be made."""
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path))
    folder = cache_folder(f"bundles-{FORMAT_VERSION}")
    shutil.copytree(bundle.path, folder / "resnet18")
    for name in ("resnet18", "resnet34"):
        (folder / f"{name}.lock").mkdir()
    with Classifier("resnet18", method="none") as classifier:
        assert classifier.predict(frames[0]).version == 0
    with pytest.raises(InputError, match="ACCLIMATE_CACHE"):
        open_model("resnet34")
    monkeypatch.setenv("ACCLIMATE_CACHE", str(bundle.path / "manifest.json"))
    with pytest.raises(InputError, match=r"Not a directory. Set ACCLIMATE_CACHE"):
        open_model("resnet18")
