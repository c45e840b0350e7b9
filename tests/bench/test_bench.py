"""Measuring and reporting."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import fields
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from acclimate import Classifier, MethodOptions, Prediction
from acclimate.adapt.methods import recipe_for
from acclimate.bench import clocks
from acclimate.bench.baseline import EagerMotta
from acclimate.bench.cells import Measurement, parse_method
from acclimate.bench.class_mask import with_classes
from acclimate.bench.metrics import auroc, calibration_error, estimate, pareto_front
from acclimate.bench.presets import PRESETS, load_preset
from acclimate.bench.rig import LocalRig, RigSettings
from acclimate.bench.scenarios import Scenario
from acclimate.bench.sweep import Sweep, run_sweep
from acclimate.errors import InputError
from tests import nets
from tests.running import acclimate, records, started


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=1))
def test_auroc_counts_pairs(items):
    scores, wanted = map(np.array, zip(*items, strict=True))
    pairs = [(a > b) + (a == b) / 2 for a in scores[wanted] for b in scores[~wanted]]
    assert auroc(scores, wanted) == (pytest.approx(np.mean(pairs)) if pairs else None)


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, unique=True))
def test_the_front_is_what_nothing_beats(points):
    unbeaten = {
        p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points)
    }
    assert {points[index] for index in pareto_front(*zip(*points, strict=True))} == unbeaten


def test_calibration_error_and_intervals():
    confidence, correct = np.array([1, 1, 0.5, 0.5]), np.array([True, False, True, False])
    assert calibration_error(confidence, correct) == 0.25
    assert estimate([1, None, 2, 3]).interval == pytest.approx(4.303 / 3**0.5, rel=1e-3)
    assert estimate([4]).interval is None


@pytest.mark.parametrize(("cost", "served"), [(0.004, 1.0), (0.02, 0.5), (0.3, 0.0)])
def test_a_camera_does_not_wait_on_a_fake_clock(monkeypatch, cost, served):
    now = SimpleNamespace(seconds=0.0)

    def sleep(seconds):
        now.seconds += seconds

    def fake_predict(frames):
        sleep(cost * len(frames))
        return [Prediction(int(frame), "", 1.0, 0) for frame in frames]

    monkeypatch.setattr(
        clocks, "time", SimpleNamespace(perf_counter=lambda: now.seconds, sleep=sleep)
    )
    batches = iter(np.arange(1000).reshape(-1, 8))
    answers = list(clocks.paced(batches, fake_predict, rate=100, deadline=0.1, batch_size=8))
    assert all(answer.prediction.class_index == answer.position for answer in answers)
    assert all(answer.latency >= cost - 1e-9 for answer in answers)
    assert sum(answer.in_time for answer in answers) / 1000 == pytest.approx(served, abs=0.02)
    assert now.seconds == pytest.approx(10, abs=0.7)


def test_method_variants():
    assert parse_method("motta:no-odp,buffer-size=8") == (
        "motta",
        MethodOptions(odp=False, buffer_size=8),
    )
    for wrong in (
        "motta:odp",
        "motta:no-learning-rate",
        "sar:learning-rate=fast",
        "tent:alpha=0.5",
    ):
        with pytest.raises(InputError):
            parse_method(wrong)


def test_presets_hold_the_papers_averages():
    for name in PRESETS:
        for method in load_preset(name, None).methods:
            parse_method(method)
    for name, method, average in [
        ("motta-1-ssb", "motta", 53.4),
        ("sparse-cl-3", "sparse-cl", 35.1),
    ]:
        errors = [error for (_, m), error in load_preset(name, None).errors.items() if m == method]
        assert (len(errors), np.mean(errors)) == (15, pytest.approx(average, abs=0.1))


def test_the_baseline_is_the_same_mathematics_as_motta(exported, frames):
    module, bundle = exported("plain")
    options = MethodOptions(guard=False, buffer_size=12)
    eager = EagerMotta(module, bundle.manifest, recipe_for("motta", bundle.manifest, options))
    expected = [p for batch in np.split(frames, 4) for p in eager.predict_prepared(batch)]
    with Classifier(
        bundle, method="motta", options=options, lockstep=True, sidecar_precision="fp32"
    ) as classifier:
        actual = classifier.predict_prepared(frames)
    assert [p.version for p in actual] == [p.version for p in expected]
    assert [p.confidence for p in actual] == pytest.approx(
        [p.confidence for p in expected], abs=5e-3
    )


def test_a_class_mask_holds_for_serving_and_learning(exported, frames, tmp_path):
    module, bundle = exported("plain")
    masked = with_classes(bundle, [2, 5, 7], tmp_path)
    with Classifier(
        masked, method="tent", options=MethodOptions(guard=False, buffer_size=24), lockstep=True
    ) as c:
        predictions = c.predict_prepared(frames)
    logits = nets.logits_with(module, bundle.source_state, frames[:24])[:, [2, 5, 7]]
    assert [p.label for p in predictions[:24]] == ["257"[index] for index in logits.argmax(1)]
    assert predictions[-1].version == 1


@pytest.fixture
def labelled(bundle, frames, tmp_path):
    """Model-labelled: each picture lies in the folder of the class that the model gives it."""
    with Classifier(bundle, method="none") as classifier:
        predictions = classifier.predict_batch(frames)
    for index, (frame, prediction) in enumerate(zip(frames, predictions, strict=True)):
        (folder := tmp_path / "data" / prediction.label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(folder / f"{index}.png")
    return tmp_path / "data"


def test_a_sweep_reports_and_resumes(bundle, labelled, stills, tmp_path):
    model, output = shutil.copytree(bundle.path, tmp_path / "model"), tmp_path / "report"
    manifest = json.loads((model / "manifest.json").read_text()) | {"model": "<b>$mine$"}
    (model / "manifest.json").write_text(json.dumps(manifest))
    arguments = ["bench", model, "--data", labelled, "--strays", stills, "--output", output]
    arguments += ["--shift", "clean", "--frames", "48", "--seeds", "1"]
    arguments += ["--clock", "lockstep", "--clock", "50", "--deadline-ms", "60000"]
    arguments += ["--method", "none", "--method", "motta:buffer-size=12", "--no-guard"]
    with started(*arguments) as process:
        while not list(output.glob("cells/*.json")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    result = acclimate(*arguments)
    assert result.returncode == 0, result.stderr
    assert "Resuming: 1 of 4" in result.stderr
    assert "Least error for its speed" in result.stdout

    frozen, motta, camera, _ = json.loads((output / "results.json").read_text())["cells"]
    assert (frozen["error"], frozen["updates"], frozen["sidecar_memory_mb"]) == (0, 0, None)
    assert (motta["updates"], motta["staleness_frames"]) == (4, 0)
    assert motta["sidecar_memory_mb"] > 100 and 0 <= motta["gate_auroc"] <= 1
    assert (camera["error"], camera["missed"]) == (0, 0)
    assert camera["frames_per_second"] < 52
    with (output / "results.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["error"]) for row in rows[:2]] == pytest.approx([0, motta["error"]], abs=1e-3)
    page = (output / "report.html").read_text()
    assert page.count("data:image/png;base64,") == 2
    assert "&lt;b&gt;$mine$" in page and "<b>" not in page and "http" not in page
    assert Image.open(output / "throughput-error.png").width > 600


def test_bench_counts_the_errors_that_run_makes(bundle, labelled, tmp_path):
    first = next(labelled.iterdir())
    other = labelled / next(name for name in "0123456789" if not (labelled / name).exists())
    other.mkdir()
    for path in sorted(first.iterdir())[:3]:
        path.rename(other / path.name)
    lines = records(acclimate("run", bundle.path, labelled, "--method", "none").stdout)
    wrong = [line["label"] != line["file"].split("/")[-2] for line in lines]
    options = ["--method", "none", "--shift", "clean", "--frames", 0, "--seeds", 1]
    acclimate("bench", bundle.path, "--data", labelled, "--output", tmp_path / "out", *options)
    (cell,) = json.loads((tmp_path / "out/results.json").read_text())["cells"]
    assert cell["error"] == pytest.approx(100 * np.mean(wrong)) != 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shift rain", "unknown shift 'rain'"),
        ("--stray-ratio 0.5", "pass --strays"),
        ("--clock soon", "a clock is"),
        ("--frames 99999999999", "up to 5,000,000"),
        ("--method baseline", "needs a published"),
        ("--preset motta-1-ssb --shift fog", "a preset fixes"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    bundle, labelled, tmp_path, options, message
):
    output = tmp_path / "out"
    result = acclimate("bench", bundle.path, "--data", labelled, "-o", output, *options.split())
    assert (result.returncode, output.exists()) == (1, False)
    assert message in result.stderr.splitlines()[-1]


class CountingRig:
    """It times nothing, and says which cells it was given."""

    def __init__(self, bundle, precision=None):
        self.hardware = LocalRig(bundle, RigSettings("onnxruntime", (precision,), None)).hardware
        self.measured = 0

    def measure(self, bundle, jobs, progress):
        figures = {field.name: 0 for field in fields(Measurement)} | {"error_over_time": []}
        for cell in jobs:
            self.measured += 1
            yield cell, Measurement(**figures)


def cells_measured(bundle, data, output, precision=None, **changes):
    scenarios = (Scenario(shifts=("clean",)),)
    usual = {"scenarios": scenarios, "methods": ("tent",), "clocks": ("lockstep",), "seeds": 1}
    rig = CountingRig(bundle, precision)
    run_sweep(Sweep(**usual | changes), bundle, rig, str(data), None, output, None)
    return rig.measured


def test_a_cell_is_measured_again_when_its_data_or_settings_change(
    bundle, labelled, tmp_path, monkeypatch
):
    measured = partial(cells_measured, bundle, labelled, tmp_path / "report")
    photo = next(labelled.glob("*/*.png"))
    assert (measured(), measured()) == (1, 0)
    before = photo.stat()
    photo.write_bytes(photo.read_bytes()[::-1])
    os.utime(photo, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (measured(), measured()) == (1, 0)
    assert (measured("fp16"), measured(guarded=False)) == (1, 1)
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert measured() == 1
    photo.touch()
    assert measured() == 0


def test_a_change_to_the_code_renews_cells_and_frames(labelled, bundle, tmp_path):
    package = shutil.copytree(Path(clocks.__file__).parents[1], tmp_path / "code/acclimate")
    script = (
        "import sys; from pathlib import Path; from acclimate import Bundle\n"
        "from acclimate.bench import datasets, rendering, rig, scenarios\n"
        "bundle = Bundle(sys.argv[1])\n"
        "shot = scenarios.Shot(datasets.Photo(sys.argv[2], 0), 'contrast', 1)\n"
        "frame = rendering.render([shot], bundle.manifest.preprocessing, lambda: None)[shot]\n"
        "print(frame.file)\n"
        "print(rig.LocalRig(bundle, rig.RigSettings(None, (None,), None)).hardware.environment)\n"
    )
    command = [sys.executable, "-c", script, bundle.path, next(labelled.glob("*/*.png"))]
    before = subprocess.check_output(command, cwd=package.parent, text=True).splitlines()
    with (package / "runtime/prefetch.py").open("a") as file:
        file.write("# changed\n")
    after = subprocess.check_output(command, cwd=package.parent, text=True).splitlines()
    assert [a != b for a, b in zip(before, after, strict=True)] == [True, True]
    assert Path(before[0]).read_bytes() == Path(after[0]).read_bytes()  # the same seed


def test_the_report_stays_out_of_the_data(bundle, labelled):
    with pytest.raises(InputError, match="would be read as data"):
        cells_measured(bundle, labelled, next(labelled.iterdir()) / "report")
