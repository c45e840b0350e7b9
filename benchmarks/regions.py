"""56 regions of a 1080p video, against a bare engine on ready-made crops.

    python -m benchmarks.regions WORK_FOLDER PHOTO_FOLDER [MODEL...] [--frames N] [--rounds N]

A MODEL is a bundle or a name. ResNet-18 at 96 pixels is always measured. Each round times the bare
session, Python and the command in turn, and the median ratio is reported.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from acclimate import Bundle, Classifier, Preprocessing, export_bundle
from acclimate.bundle.manifest import FRAMES, LOGITS
from acclimate.models import open_model
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.regions import read_regions
from benchmarks.inputs import video

SIZE, COLUMNS, ROWS, BATCH = (1920, 1080), 14, 4, 8
COMMAND = Path(sys.executable).with_name("acclimate")


def write_regions(folder: Path, kind: str) -> Path:
    """Bays that fill most of the picture: upright, or slanted and narrower at the far end."""
    regions = {}
    for row, column in np.ndindex(ROWS, COLUMNS):
        x, y = 10 + 135 * column, 20 + 265 * row
        corners = [[x + 25, y], [x + 130, y + 6], [x + 120, y + 230], [x, y + 222]]
        regions[f"{row}-{column}"] = [x, y, x + 120, y + 225] if kind == "boxes" else corners
    (path := folder / f"{kind}.json").write_text(json.dumps({"size": SIZE, "regions": regions}))
    return path


def small_resnet(folder: Path) -> Bundle:
    if not (path := folder / "resnet18-96").exists():
        size = Preprocessing(size_hw=(96, 96), resize_hw=(110, 110))
        export_bundle("resnet18.tv_in1k", path, preprocessing=size)
    return Bundle(path)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time."""
    began, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - began, time.process_time() - cpu


def command_rate(bundle: Bundle, clip: Path, regions: Path) -> float:
    """By its own summary, which leaves out start-up."""
    words = [COMMAND, "run", bundle.path, clip, "--regions", regions, "--method", "none"]
    words += ["--engine", "onnxruntime", "--precision", "fp32", "--batch-size", str(BATCH)]
    words += ["--output", regions.with_suffix(".jsonl")]
    log = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    return float(re.search(r"([\d.]+) crops/s", log)[1])


def compare(bundle: Bundle, clip: Path, regions: Path, rounds: int) -> None:
    preprocessing = bundle.manifest.preprocessing
    frames = Source(clip).frames(preprocessing, read_regions(regions))
    crops = np.concatenate([frame.load() for frame in frames])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    model = bundle.graph("classifier").to_onnx().SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def bare(count: int = len(crops)) -> None:
        for start in range(0, count, BATCH):
            session.run([LOGITS], {FRAMES: crops[start : start + BATCH]})

    settings = {"method": "none", "engine": "onnxruntime", "precision": "fp32", "batch_size": BATCH}
    rows = []
    with Classifier(bundle, **settings) as classifier:
        bare(BATCH)
        classifier.predict_prepared(crops[:BATCH])
        for _ in range(rounds):
            seconds, cpu = timed(bare)
            ours, our_cpu = timed(partial(list, classifier.run(clip, regions=regions)))
            rate = len(crops) / seconds
            command = command_rate(bundle, clip, regions)
            rows.append((rate, command / rate, seconds / ours, cpu / our_cpu))
    rate, command, python, by_cpu = map(statistics.median, zip(*rows, strict=True))
    print(
        f"{bundle.manifest.model} at {preprocessing.size_hw[0]} px, {regions.stem}: "
        f"bare {rate:.1f} crops/s; the command {command:.0%}, Python {python:.0%} "
        f"({by_cpu:.0%} by CPU time)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("photos")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--frames", type=int, default=30, help="a fifth as many for each MODEL")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    (work := arguments.work).mkdir(parents=True, exist_ok=True)
    photos = Source(arguments.photos).files
    cases = [(small_resnet(work), arguments.frames)]
    cases += [(open_model(model), max(1, arguments.frames // 5)) for model in arguments.models]
    for bundle, frames in cases:
        clip = video(work, photos, SIZE, frames)
        for kind in ("boxes", "corners"):
            compare(bundle, clip, write_regions(work, kind), arguments.rounds)


if __name__ == "__main__":
    main()
