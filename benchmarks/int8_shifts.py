"""INT8 against FP32 through `acclimate run`, as the picture shifts and comes back.

    python -m benchmarks.int8_shifts BUNDLE PHOTOS [--shifts clean,dark] [--rate 15] [RUN OPTIONS]

BUNDLE is calibrated for INT8, on other photos. Each part of the stream has photos of its own.
With --rate it is a live camera, through GStreamer, and only frames that both runs served count.
"""

import argparse
import json
import re
import subprocess
import tempfile
from itertools import takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from acclimate import Bundle
from acclimate.bench.corruptions import corrupt
from acclimate.bench.datasets import Dataset
from tests.running import COMMAND


def shifted(photo: np.ndarray, shift: str, random: np.random.Generator) -> np.ndarray:
    """Darkness and glare are made in another way than calibration's."""
    if shift in ("dark", "darker"):  # with a warm cast and a sensor's noise
        gain = np.array([1.1, 1, 0.75]) * (0.13 if shift == "dark" else 0.06)
        return random.normal(photo * gain, 2)
    if shift == "glare":  # a low sun somewhere in the picture
        rows, columns = np.indices(photo.shape[:2]) / len(photo) - random.random((2, 1, 1))
        veil = np.exp(-2 * (rows**2 + columns**2))[..., None]
        return 1.3 * photo * (1 - 0.8 * veil) + 215 * veil + 40
    if shift == "noisy":
        return random.normal(photo, 0.12 * 255)
    return photo if shift == "clean" else corrupt(photo, shift, 4, random)


def run(bundle: str, source: str, options: list[str]) -> tuple[dict[int, dict], str]:
    """The lines by their frames' numbers, and what the log says of the rate and of INT8."""
    command = [*COMMAND, "run", bundle, source, *options]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process:
            # A live camera's end is an error line.
            lines = list(
                takewhile(lambda line: "error" not in line, map(json.loads, process.stdout))
            )
            if "!" in source:
                process.terminate()
            process.communicate()
        log.seek(0)
        summary = "\n".join(re.findall(r".*(?:frames/s|INT8).*", log.read()))
    return {line["frame"]: line for line in lines}, summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("photos", help="class folders")
    parser.add_argument("--shifts", default="clean,dark,noisy,clean")
    parser.add_argument("--frames", type=int, default=512, help="for each part")
    parser.add_argument("--rate", type=int, help="frames a second")
    parser.add_argument("--seed", type=int, default=0)
    arguments, options = parser.parse_known_args()
    shifts, random = arguments.shifts.split(","), np.random.default_rng(arguments.seed)
    photos = Dataset(arguments.photos, Bundle(arguments.bundle).manifest).photos("clean", 0)
    drawn = [photos[i] for i in random.choice(len(photos), len(shifts) * arguments.frames, False)]
    runs = {}
    with tempfile.TemporaryDirectory() as folder:
        for index, photo in enumerate(drawn):
            pixels = np.asarray(Image.open(photo.file).convert("RGB").resize((256, 256)))
            frame = shifted(pixels, shifts[index // arguments.frames], random)
            picture = Image.fromarray(np.rint(frame).clip(0, 255).astype(np.uint8))
            picture.save(Path(folder, f"{index}.png"), compress_level=1)
        camera = (
            f"camera=multifilesrc location={folder}/%d.png "
            f"caps=image/png,framerate={arguments.rate}/1 ! pngdec ! videorate"
        )
        for name, precision in (("FP32", ["--precision", "fp32"]), ("INT8", [])):
            source = camera if arguments.rate else folder
            runs[name], summary = run(arguments.bundle, source, [*precision, *options])
            print(f"{name}: {summary}", flush=True)
    print("| Part | Frames | FP32 error % | INT8 error % | Difference | Adapted, FP32 and INT8 |")
    print("| --- " * 6 + "|")
    for shift, part in zip(shifts, np.split(np.arange(len(drawn)), len(shifts)), strict=True):
        both = [number for number in part if all(number in lines for lines in runs.values())]
        exact, rounded = (
            100.0 * np.array([lines[n]["class_index"] != drawn[n].label for n in both])
            for lines in runs.values()
        )
        adapted = [np.mean([lines[n]["version"] > 0 for n in both]) for lines in runs.values()]
        change, spread = (rounded - exact).mean(), (rounded - exact).std() / np.sqrt(len(both))
        print(
            f"| {shift} | {len(both)} | {exact.mean():.1f} | {rounded.mean():.1f} "
            f"| {change:+.1f} ±{spread:.1f} | {adapted[0]:.0%}, {adapted[1]:.0%} |"
        )


if __name__ == "__main__":
    main()
