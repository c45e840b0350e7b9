"""Four RTSP cameras in changing weather: do memory, descriptors and latency stay flat?

python -m benchmarks.soak MODEL PHOTOS [MINUTES]
"""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from itertools import cycle
from pathlib import Path

import av
import numpy as np
import psutil

from acclimate import Preprocessing
from acclimate.bench.corruptions import corrupt
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.pictures import read_still
from tests import rtsp
from tests.running import COMMAND, background

CAMERAS, RATE, SPELL_FRAMES, WINDOWS = 4, 6, 64, 6
SHIFTS = ("contrast", "shot_noise", "defocus_blur", "fog", "pixelate")
SIZE = Preprocessing(size_hw=(256, 256))


def record(path: Path, photos: list[str], seed: int) -> None:
    random, files = (
        np.random.default_rng(seed),
        cycle(np.random.default_rng(seed).permutation(photos)),
    )
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", RATE, {"preset": "ultrafast", "crf": "18", "g": "12"}
        )
        stream.height, stream.width = SIZE.size_hw
        for shift in random.permutation(SHIFTS):
            for _ in range(SPELL_FRAMES):
                frame = corrupt(read_still(Path(next(files)), SIZE), shift, 3, random)
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def watch(run: subprocess.Popen, view: str, seconds: float) -> None:
    """Latency runs from a frame's arrival to its line reaching this process."""
    serving, versions, swaps = psutil.Process(run.pid), defaultdict(int), 0
    print("minute  swaps  served  dropped  p50 ms  p99 ms  serving MB  sidecar MB  files  threads")
    began = sampled = time.monotonic()
    for window in range(1, WINDOWS + 1):
        latencies, samples, dropped = [], [], 0
        while time.monotonic() - began < window * seconds / WINDOWS:
            line = json.loads(run.stdout.readline())
            if line["version"] is not None:
                latencies.append(1000 * (time.time() - line["timestamp"]))
                dropped += line["dropped"]
                swaps += line["version"] != versions[line["source"]]
                versions[line["source"]] = line["version"]
            if time.monotonic() - sampled > 5:
                sampled, (sidecar,) = time.monotonic(), serving.children()
                for page in ("metrics", "api/state"):
                    urllib.request.urlopen(view + page).read()
                memory = [process.memory_info().rss / 1e6 for process in (serving, sidecar)]
                samples.append(
                    [*memory, serving.num_fds() + sidecar.num_fds(), serving.num_threads()]
                )
        figures = (
            *(window * seconds / WINDOWS / 60, swaps, len(latencies), dropped),
            *np.quantile(latencies, [0.5, 0.99]),
            *np.median(samples, axis=0),
        )
        widths = (6, 7, 8, 9, 8, 8, 12, 12, 7, 9)
        print("".join(f"{f:{w}.0f}" for f, w in zip(figures, widths, strict=True)), flush=True)


def main(model: str, photos: str, minutes: str = "30") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder, port, view = Path(scratch), rtsp.free_port(), rtsp.free_port()
        cameras = {}
        for index in range(CAMERAS):
            record(clip := folder / f"{index}.mp4", Source(photos).files, index)
            cameras[f"camera{index}"] = ["-stream_loop", "-1", "-i", clip, "-c", "copy"]
        sources = [f"{name}={rtsp.url(port, name)}" for name in cameras]
        options = ["--budget", 0.6, "--state", folder / "state", "--view", view]
        command = [*COMMAND, "run", model, *sources, *options]
        with (
            rtsp.rtsp_server(folder, port, cameras),
            background(command, stdout=subprocess.PIPE) as run,
        ):
            watch(run, f"http://127.0.0.1:{view}/", 60 * float(minutes))


if __name__ == "__main__":
    main(*sys.argv[1:])
