"""`--regions` in `run`, `calibrate` and `bench`."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from acclimate.bench.datasets import Dataset, Photo
from acclimate.bench.rendering import render
from acclimate.bench.scenarios import Scenario, Shot, plan_stream
from acclimate.bench.sweep import Sweep, run_sweep
from acclimate.bundle.reference import probe_frames
from acclimate.calibration import calibrator, samples
from acclimate.cluster.collector import _progress, _WorkerHandle
from acclimate.cluster.worker import Assignment
from acclimate.errors import InputError
from acclimate.runtime.results import FrameResult
from acclimate.runtime.sources.pictures import prepare
from acclimate.runtime.sources.regions import read_regions
from acclimate.runtime.sources.streams import streams
from tests import nets
from tests.bench.test_bench import CountingRig
from tests.cli.test_output import command, stop_after  # noqa: F401 (a fixture)
from tests.running import records

# ruff: noqa: F811

NAMES = ["1", "01", "no"]
RUN = "run model lot --method none --regions bays.yaml -o out.jsonl"


@pytest.fixture
def crops(command):
    """30 pictures in the class folder `lot/3`, each of three crops in a row."""
    crops = probe_frames((32, 32), 90).reshape(30, 3, 32, 32, 3)
    Path("lot/3").mkdir(parents=True)
    for index, row in enumerate(crops):
        Image.fromarray(np.hstack(row)).save(f"lot/3/{index}.png")
    write_regions()
    return crops


def write_regions(top=0):
    lines = [f"  {name}: [{32 * i}, {top}, {32 * i + 32}, 32]" for i, name in enumerate(NAMES)]
    Path("bays.yaml").write_text("\n".join(["regions:", *lines]))


def output(name="out.jsonl"):
    return records(Path(name).read_text())


def test_each_region_gets_the_answer_of_its_crop(command, crops):
    Path("crops").mkdir()
    for index, crop in enumerate(np.concatenate(crops)):
        Image.fromarray(crop).save(f"crops/{index}.png")
    Path("lot/3/30.png").write_text("damaged")
    assert command(RUN) == command("run model crops --method none -o alone.jsonl") == 0
    lines, alone = output(), output("alone.jsonl")
    assert [(x["frame"], x["region"]) for x in lines] == [(i, n) for i in range(31) for n in NAMES]
    assert ["error" in line for line in lines] == [False] * 90 + [True] * 3
    for line, expected in zip(lines, alone, strict=False):
        assert "region" not in expected and line["label"] == expected["label"]
        assert line["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)


def test_a_job_cut_inside_a_frame_resumes_unless_the_regions_changed(command, crops, monkeypatch):
    stop_after(monkeypatch, command, RUN, 7)
    (partial,) = Path().glob("*.partial")
    partial.write_text(partial.read_text().replace('"version": 0', '"version": 99'))
    write_regions(top=1)
    assert command(RUN) == 0 and {line["version"] for line in output()} == {0}
    write_regions()
    assert command(RUN) == 0
    assert [line["region"] for line in output()] == NAMES * 30
    assert [line["version"] for line in output()] == [99] * 6 + [0] * 84


def test_the_regions_file_is_not_overwritten(command, crops):
    with pytest.raises(InputError, match="a file that this command reads"):
        command(RUN.replace("out.jsonl", "bays.yaml"))


def test_a_cluster_counts_frames_and_not_regions(crops):
    file, live = map(Assignment, streams(["lot", "gate=0"], read_regions("bays.yaml")))
    worker = _WorkerHandle(None, None, None, assignments={"lot": file, "gate": live}, file=file)
    results = [FrameResult("lot", i, "a", None, None, region=n) for i in (0, 1) for n in NAMES]
    results += [
        FrameResult("gate", 4, None, None, None, timestamp=1.0, dropped=dropped, region=name)
        for name, dropped in zip(NAMES, (4, 0, 0), strict=True)
    ]
    assert _progress(results, worker) == {"lot": 2, "gate": 5}


def test_calibration_draws_crops_evenly_and_leaves_strays_whole(command, crops, monkeypatch):
    def stop(bundle, frames, logits, strays):
        raise InputError(frames, strays)

    monkeypatch.setattr(calibrator, "choose_gates", stop)
    for name, value in [("FEWEST_SAMPLES", 8), ("MOST_SAMPLES", 30), ("FEWEST_STRAYS", 2)]:
        monkeypatch.setattr(samples, name, value)
    monkeypatch.setattr(samples, "_distinct", list)
    with pytest.raises(InputError) as stopped:
        command("calibrate model lot --regions bays.yaml --strays stills")
    drawn, strays = stopped.value.args
    places = {prepare(crops[at], nets.SMALL).tobytes(): at for at in np.ndindex(30, 3)}
    frames, regions = zip(*(places[crop.tobytes()] for crop in drawn), strict=True)
    assert Counter(regions) == {0: 10, 1: 10, 2: 10}
    assert {frame // 10 for frame in frames} == {0, 1, 2}
    assert len(strays) == len(list(Path("stills").iterdir()))


def test_bench_shows_each_region_as_a_frame(bundle, crops):
    dataset = Dataset("lot", bundle.manifest, read_regions("bays.yaml"))
    plan = plan_stream(Scenario(shifts=("clean",)), dataset, [], 0)
    frames = render(plan, nets.SMALL, lambda: None).values()
    assert {frame.label for frame in frames} == {3}
    assert sorted(frame.load(nets.SMALL).tobytes() for frame in frames) == sorted(
        prepare(crop, nets.SMALL).tobytes() for crop in np.concatenate(crops)
    )
    shifted = [Shot(photo, "contrast", 5) for photo in dataset.photos("clean", 0)[:3]]
    shifted.append(Shot(Photo(shifted[0].photo.file, 3), "contrast", 5))
    pixels = [frame.load(nets.SMALL) for frame in render(shifted, nets.SMALL, list).values()]
    assert len({frame.tobytes() for frame in pixels}) == 4
    assert pixels[0].std(axis=(0, 1)).mean() < crops[0, 0].std(axis=(0, 1)).mean() / 2


def test_bench_measures_again_for_other_regions(bundle, crops):
    scenarios = (Scenario(shifts=("clean",)),)
    sweep = Sweep(scenarios=scenarios, methods=("none",), clocks=("lockstep",), seeds=1)
    measured = []
    for top in (0, 0, 1):
        write_regions(top)
        rig = CountingRig(bundle, None)
        run_sweep(sweep, bundle, rig, "lot", None, Path("report"), None, read_regions("bays.yaml"))
        measured.append(rig.measured)
    assert measured == [1, 0, 1]


def test_the_bench_report_counts_crops(command, crops):
    options = "--method none --shift clean --frames 0 --seeds 1"
    assert command(f"bench model --data lot --regions bays.yaml -o report {options}") == 0
    report = json.loads(Path("report/results.json").read_text())
    assert (report["cells"][0]["frames"], report["settings"]["regions"]) == (
        90,
        "3, from bays.yaml",
    )
