"""The installed command, as users run it."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import timm
import torch

from tests.running import acclimate, records, started


def test_run_writes_a_line_for_every_frame_and_a_summary(bundle, stills, tmp_path):
    (stills / "frame2.png").write_text("no picture")
    (stills / "frame2.png").rename(stills / 'frame2 [red]"é".png')
    output = tmp_path / "out.jsonl"
    options = [
        "--method",
        "motta",
        "--lockstep",
        "--buffer-size",
        4,
        "--no-confidence-gate",
        "--no-odp",
    ]
    result = acclimate("run", bundle.path, stills, *options, "--output", output)
    assert (result.returncode, result.stdout) == (0, "")
    lines = records(output.read_text())
    assert [line["frame"] for line in lines] == list(range(12))
    assert [line["version"] for line in lines[:5]] == [0, 0, None, 0, 0]
    assert set(lines[0]) == {
        "source",
        "frame",
        "file",
        "class_index",
        "label",
        "confidence",
        "version",
    }
    assert lines[2]["file"].endswith('frame2 [red]"é".png')
    assert "not a picture" in lines[2]["error"]
    for part in (
        "11 frames in",
        "frames/s",
        "latency",
        "11 frames admitted",
        "frame 3: ",
        "the guard",
        "[red]",
    ):
        assert part in result.stderr
    assert sorted(tmp_path.iterdir()) == [output, stills]


def test_serving_never_imports_torch_and_needs_no_main_guard(bundle, stills, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, acclimate, acclimate.cli.main\n"
        "options = acclimate.MethodOptions(guard=False, buffer_size=4)\n"
        "c = acclimate.Classifier(sys.argv[1], method='motta', options=options, lockstep=True)\n"
        "with c:\n"
        "    print(list(c.run(sys.argv[2]))[-1].prediction.version, 'torch' in sys.modules)\n"
    )
    command = [sys.executable, tmp_path / "script.py", bundle.path, stills]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.stderr) == ("2 False\n", "")


def test_export_then_run(tmp_path, stills):
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), tmp_path / "w.pt")
    (tmp_path / "names.txt").write_text("good\nbad\n")
    files = ["--checkpoint", "w.pt", "--class-names", "names.txt", "--output", "mine"]
    assert "2 classes" in acclimate("export", "test_resnet", *files, cwd=tmp_path).stderr
    result = acclimate("run", "mine", stills / "frame0.png", "--method", "none", cwd=tmp_path)
    assert [line["label"] in ("good", "bad") for line in records(result.stdout)] == [True]


def test_a_model_name_is_exported_once(stills):
    first, second = (
        acclimate("run", "resnet18.tv_in1k", stills, "--method", "none") for _ in range(2)
    )
    assert ("Exporting" in first.stderr, "Exporting" in second.stderr) == (True, False)
    assert len(records(first.stdout)) == 12
    assert first.stdout == second.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet180 stills", "Did you mean resnet18"),
        ("./gone stills", "is not a bundle"),
        ("stills stills", "has no manifest.json"),
        ("out.jsonl stills", "--checkpoint"),
        ("BUNDLE empty", "holds no pictures or videos"),
        ("BUNDLE stills gone.mp4", "doesn't exist"),
        ("BUNDLE broken.mp4", "no frame could be read"),
        ("BUNDLE", "there is no source"),
        ("BUNDLE stills --view 0.0.0.0:0", "set ACCLIMATE_TOKEN"),
        ("BUNDLE stills --state out.jsonl", "can't save states"),
        ("BUNDLE stills --no-odp", "no odp option"),
        ("BUNDLE stills --batch-size 0", "batch size"),
        ("BUNDLE stills --output stills/frame1.png", "names a picture"),
        ("BUNDLE stills --output gone/out.jsonl", "can't write"),
        ("BUNDLE stills --output /dev/full", "No space left"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(bundle, stills, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.mp4").write_text("no video")
    (tmp_path / "out.jsonl").write_text("earlier results")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    words = [bundle.path if word == "BUNDLE" else word for word in arguments.split()]
    result = acclimate("run", "--method", "none", "--output", "out.jsonl", *words, cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a hung child with its parent")
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_keeps_the_old_output_and_leaves_no_process(bundle, stills, tmp_path, how):
    for index in range(5000):
        os.link(stills / "frame0.png", stills / f"copy{index}.png")
    output = tmp_path / "out.jsonl"
    output.write_text("earlier results")
    arguments = bundle.path, stills, "--method", "motta", "--lockstep", "--output", output
    with started("run", *arguments) as process:
        while not any(path.stat().st_size for path in tmp_path.glob("*.partial")):
            assert process.poll() is None
            time.sleep(0.02)
        children = psutil.Process(process.pid).children()
        children[0].suspend()  # so that it can't notice anything by itself
        process.send_signal(how)
        # The children share this pipe, so it closes only when they have all ended.
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode != 0
    assert "Traceback" not in stderr
    assert output.read_text() == "earlier results"
    assert records(next(tmp_path.glob("*.partial")).read_text())[0]["frame"] == 0


def test_a_closed_pipe_is_one_clear_line(bundle, stills):
    with started("run", bundle.path, stills, "--method", "none", stdout=subprocess.PIPE) as process:
        process.stdout.close()
        stderr = process.stderr.read()
    assert process.returncode == 1
    assert stderr.splitlines()[-1] == "error: can't write to standard output: Broken pipe"


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize("what", ["image", "manifest", "crop", "batch"])
def test_what_is_oversized_is_refused_under_a_memory_cap(exported, stills, tmp_path, what):
    model, source, options = exported("plain")[1].path, stills, []
    if what == "image":
        source = tmp_path / "huge.ppm"
        source.write_bytes(b"P6 60000 60000 255 ")
    elif what == "batch":
        model, options = exported("mobilenetv3")[1].path, ["--batch-size", 1024]
        for index in range(1024):
            os.link(stills / "frame0.png", stills / f"copy{index}.png")
    else:
        manifest = (model := shutil.copytree(model, tmp_path / "copy")) / "manifest.json"
        content = json.loads(manifest.read_text())
        content["preprocessing"] |= {"size_hw": [4096, 4096], "resize_hw": [4096, 4096]}
        manifest.write_text(json.dumps(content))
        if what == "manifest":
            os.truncate(manifest, 8 << 30)

    def cap():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # each thread reserves some
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    result = acclimate("run", model, source, "--method", "none", *options, preexec_fn=cap)
    expected = {"image": "pixels", "manifest": "32 MB", "crop": "size_hw", "batch": "--batch-size"}
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert expected[what] in result.stderr.splitlines()[-1]


def test_help_loads_no_heavy_library():
    script = "import sys, acclimate.cli.main; print({'numpy', 'onnx', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
