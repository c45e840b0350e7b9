"""INT8 against FP32 through `acclimate run`, as the picture shifts and comes back.

    python -m benchmarks.int8_shifts BUNDLE PHOTOS [--shifts clean,dark,noisy,clean] [RUN OPTIONS]

BUNDLE is calibrated for INT8, on other photos. Each part of the stream has photos of its own.
"""

import argparse
import json
import re
import subprocess
import tempfile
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


def run(bundle: str, frames: Path, options: list[str]) -> tuple[np.ndarray, str]:
    """Each frame's class, and the summary's rate and INT8 lines."""
    command = [*COMMAND, "run", bundle, str(frames), *options]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    classes = [json.loads(line)["class_index"] for line in result.stdout.splitlines()]
    return np.array(classes), "\n".join(re.findall(r".*(?:frames/s|INT8).*", result.stderr))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("photos", help="class folders")
    parser.add_argument("--shifts", default="clean,dark,noisy,clean")
    parser.add_argument("--frames", type=int, default=512, help="for each part")
    parser.add_argument("--seed", type=int, default=0)
    arguments, options = parser.parse_known_args()
    shifts, random = arguments.shifts.split(","), np.random.default_rng(arguments.seed)
    photos = Dataset(arguments.photos, Bundle(arguments.bundle).manifest).photos("clean", 0)
    drawn = [photos[i] for i in random.choice(len(photos), len(shifts) * arguments.frames, False)]
    wrong = {}
    with tempfile.TemporaryDirectory() as folder:
        for index, photo in enumerate(drawn):
            pixels = np.asarray(Image.open(photo.file).convert("RGB"))
            frame = shifted(pixels, shifts[index // arguments.frames], random)
            picture = Image.fromarray(np.rint(frame).clip(0, 255).astype(np.uint8))
            picture.save(Path(folder, f"{index}.bmp"))
        for name, precision in (("INT8", []), ("FP32", ["--precision", "fp32"])):
            classes, summary = run(arguments.bundle, Path(folder), [*precision, *options])
            wrong[name] = 100 * (classes != [photo.label for photo in drawn])
            print(f"{name}: {summary}", flush=True)
    print("| Part | FP32 error % | INT8 error % | Difference |\n| --- | --- | --- | --- |")
    parts = (np.split(wrong[name], len(shifts)) for name in ("FP32", "INT8"))
    for shift, exact, rounded in zip(shifts, *parts, strict=True):
        change = rounded - exact
        spread = change.std() / np.sqrt(len(change))
        print(
            f"| {shift} | {exact.mean():.1f} | {rounded.mean():.1f} "
            f"| {change.mean():+.1f} ±{spread:.1f} |"
        )


if __name__ == "__main__":
    main()
