"""Times every command and the Python API, on small and large inputs.

python -m benchmarks.product WORK_FOLDER PHOTOS [start commands throughput scale ray]
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from acclimate import Classifier
from acclimate.bundle.manifest import CLASS_INDEX
from acclimate.models import open_model
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.prefetch import decoded_batches
from benchmarks import inputs
from benchmarks.serving import seconds
from tests.cluster.local_cluster import local_cluster
from tests.running import COMMAND

RESNET, CONVNEXT, EFFICIENTNET = (
    "resnet50.tv_in1k",
    "convnext_atto.d2_in1k",
    "efficientnet_b0.ra_in1k",
)


@dataclass
class Outcome:
    seconds: float
    peak_mb: float  # of the process itself
    cpu_seconds: float  # likewise
    log: str

    @property
    def rate(self) -> float:
        return float(re.search(r"([\d.]+) frames/s", self.log)[1])


def command(*arguments: object) -> Outcome:
    with tempfile.TemporaryFile("w+") as log:
        began, peak, cpu = time.perf_counter(), 0, 0
        words = [*COMMAND, *map(str, arguments)]
        process = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak, cpu = max(peak, process.memory_info().rss), sum(process.cpu_times()[:2])
            time.sleep(0.02)
        log.seek(0)
        outcome = Outcome(time.perf_counter() - began, peak / 1e6, cpu, log.read())
    if process.returncode:
        sys.exit(outcome.log)
    return outcome


def to_first_line(*words: str) -> float:
    began = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline()
        taken = time.perf_counter() - began
        process.stdout.read()
    return taken


def start(work: Path, photos: list[str]) -> None:
    script = "import acclimate as a, sys; print(next(a.Classifier(sys.argv[1]).run(sys.argv[2])))"
    runs = {"--help": [*COMMAND, "--help"]}
    for model in (RESNET, CONVNEXT, EFFICIENTNET):
        open_model(model)
        runs[f"First prediction, {model}"] = [*COMMAND, "run", model, photos[0]]
    runs[f"First prediction in Python, {RESNET}"] = [
        sys.executable,
        "-uc",
        script,
        RESNET,
        photos[0],
    ]
    for title, words in runs.items():
        print(f"{title}: {statistics.median(to_first_line(*words) for _ in range(5)):.2f} s")


def commands(work: Path, photos: list[str]) -> None:
    own = inputs.own_model(work)
    with tempfile.TemporaryDirectory() as scratch:
        bundle, report = Path(scratch, "bundle"), Path(scratch, "report")
        labelled = inputs.linked_photos(work, photos, 1000, classes=10)
        bench = "bench", own, "--data", labelled, "-o", report, "--method", "auto", "--seeds", 1
        for arguments in (
            ("doctor",),
            ("export", CONVNEXT, "-o", bundle),
            ("export", EFFICIENTNET, "-o", bundle),
            ("export", bundle, "-o", Path(scratch, "model.onnx")),
            ("calibrate", bundle, inputs.linked_photos(work, photos, 100)),
            ("calibrate", bundle, inputs.linked_photos(work, photos, 100_000)),
            (*bench, "--frames", 200),
            (*bench, "--frames", 2000),
        ):
            outcome = command(*arguments)
            title = " ".join(Path(str(word)).name for word in arguments)
            print(f"{title}: {outcome.seconds:.1f} s, {outcome.peak_mb:.0f} MB")


def throughput(work: Path, photos: list[str]) -> None:
    """The bound is for decoding and the bare engine, one after the other on the same cores."""
    sources = {
        "256-pixel stills": inputs.linked_photos(work, photos, 500),
        "1080p video": inputs.video(work, photos, (1920, 1080), 300),
        "12-megapixel stills": inputs.large_stills(work, photos, 64),
    }
    for model in (CONVNEXT, EFFICIENTNET, inputs.own_model(work)):
        bundle = open_model(model)
        with choose_engine().open_classifier(bundle) as engine:
            batch = bundle.reference.frames[[0] * 8]
            bare = 8 / min(seconds(lambda: engine.run(batch, [CLASS_INDEX])) for _ in range(9))  # noqa: B023
        for title, source in sources.items():
            began, pending = (
                time.perf_counter(),
                Source(source).frames(bundle.manifest.preprocessing),
            )
            decoding = sum(map(len, decoded_batches(pending, 8))) / (time.perf_counter() - began)
            with Classifier(bundle, method="none") as classifier:
                list(classifier.run(source))
            print(
                f"{Path(model).name}, {title}: engine {bare:.0f}, decoding {decoding:.0f}, "
                f"bound {1 / (1 / bare + 1 / decoding):.0f}; "
                f"none in Python {classifier.summary().frames_per_second:.0f}, "
                f"auto by the command {command('run', model, source).rate:.0f} frames/s"
            )


def scale(work: Path, photos: list[str]) -> None:
    own = inputs.own_model(work)
    for source in (
        *(inputs.linked_photos(work, photos, count) for count in (10_000, 100_000)),
        *(inputs.video(work, photos, (320, 240), count) for count in (2000, 20_000)),
    ):
        outcome = command("run", own, source)
        print(f"{source.name}: {outcome.seconds:.1f} s, {outcome.peak_mb:.0f} MB")


def ray(work: Path, photos: list[str]) -> None:
    with local_cluster(usable_cores()) as cluster:
        on_ray(work, photos, cluster.address)


def on_ray(work: Path, photos: list[str], address: str) -> None:
    source = inputs.linked_photos(work, photos, 500)
    arguments = "run", EFFICIENTNET, source, source, "--method", "none"
    pairs = [
        (command(*arguments).rate, command(*arguments, "--ray", address).rate) for _ in range(5)
    ]
    print(f"Frames/s, plain and on Ray: {json.dumps(pairs)}")

    def extra_cost(model: object, counts: tuple[int, int]) -> tuple[float, float]:
        """The collector's CPU time for the longer run's extra frames, and how long they took."""
        few, many = (
            command("run", model, folder, "--method", "none", "--ray", address)
            for folder in (inputs.linked_photos(work, photos, count) for count in counts)
        )
        return many.cpu_seconds - few.cpu_seconds, counts[1] / many.rate - counts[0] / few.rate

    cpu, _ = extra_cost(inputs.own_model(work), (500, 30_500))
    print(f"A frame costs the collector {1e6 * cpu / 30_000:.0f} µs")
    cpu, taken = extra_cost(RESNET, (100, 1000))
    print(f"A worker with few frames costs it {cpu / taken:.1%} of a core")


def main(work: str, photos: str, *parts: str) -> None:
    Path(work).mkdir(exist_ok=True)
    files = np.random.default_rng(0).permutation(Source(photos).files).tolist()
    for part in (start, commands, throughput, scale, ray):
        if part.__name__ in parts or not parts:
            part(Path(work), files)


if __name__ == "__main__":
    main(*sys.argv[1:])
