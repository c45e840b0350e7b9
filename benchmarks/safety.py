"""Is a method ever worse than the frozen model? Runs the streams that break the published ones.

    python -m benchmarks.safety MODEL PHOTOS [--clip VIDEO CLASS,CLASS]...

A fixed camera's scene is either right or wrong, so this takes many short streams, which would each
be a process of their own under `acclimate bench`. Frames are in lock-step.
"""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from acclimate import Bundle, Classifier
from acclimate.bench.cells import parse_method
from acclimate.bench.datasets import Dataset
from acclimate.bench.metrics import estimate
from acclimate.bench.rendering import render
from acclimate.bench.scenarios import CLEAN, OUTAGES, Scenario, Shot, plan_stream
from acclimate.models import open_model
from acclimate.runtime.sources.files import Source

OUTAGE_FRAMES, RECOVERY_FRAMES, SCORED_FRAMES = 500, 256, 64


def streams(
    dataset: Dataset, shifts: list[str], seed: int, scenes: int
) -> Iterator[tuple[str, list[Shot], int]]:
    """A row's title, its frames, and the first that is scored. A title may come many times."""

    def plan(*names: str, frames: int, part: int = 0, **settings) -> list[Shot]:
        scenario = Scenario(shifts=names, severity=3, frames=frames, **settings)
        return plan_stream(scenario, dataset, [], 1000 * seed + part)

    shift = shifts[seed % len(shifts)]
    yield "Clean, varied", plan(CLEAN, frames=256), 0
    for part in range(scenes):
        yield "Clean, one scene", plan(CLEAN, frames=56, scenes=1, part=part), 32
    for part, name in zip(range(2 * scenes), itertools.cycle(shifts)):
        yield "Shifted, one scene", plan(name, frames=56, scenes=1, part=part), 32
    for part, name in enumerate(shifts):
        yield "Shifted, five scenes", plan(name, frames=320, scenes=5, part=100 + part), 0
    yield "Shifted, varied", plan(shift, frames=256), 0
    yield "Shifted, sorted by class", plan(shift, frames=256, order="sorted"), 0
    clean_again = plan(CLEAN, frames=RECOVERY_FRAMES + SCORED_FRAMES, part=1)
    yield "Clean after a shift", plan(shift, frames=128) + clean_again, -SCORED_FRAMES
    for outage in OUTAGES:
        # The last 32 clean frames, and all of the outage.
        before = plan(CLEAN, outage, frames=OUTAGE_FRAMES)[OUTAGE_FRAMES - 32 :]
        yield f"Clean after {outage} frames", before + clean_again, -SCORED_FRAMES


class Pair:
    """The method and the frozen model, on the same frames."""

    def __init__(self, method: Classifier, frozen: Classifier) -> None:
        self._method, self._frozen = method, frozen

    def answers(self, frames: np.ndarray, order: np.ndarray, first: int) -> np.ndarray:
        """The frozen model's classes and the method's, for `frames[order]` from `first` on."""
        self._method.reset()
        served = self._method.predict_prepared(frames[order])[first:]
        answers = np.array([[prediction.class_index for prediction in served]] * 2)
        # Version 0 is the frozen model, so only the other frames need a second pass.
        adapted = np.array([prediction.version > 0 for prediction in served])
        distinct, back = np.unique(order[first:][adapted], return_inverse=True)
        again = [p.class_index for p in self._frozen.predict_prepared(frames[distinct])]
        answers[0, adapted] = np.array(again, int)[back]
        return answers


def wrong_on_stream(pair: Pair, bundle: Bundle, shots: list[Shot], first: int) -> np.ndarray:
    preprocessing = bundle.manifest.preprocessing
    rendered = render(list(dict.fromkeys(shots)), preprocessing, lambda: None)
    frames = np.stack([frame.load(preprocessing) for frame in rendered.values()])
    places = {shot: place for place, shot in enumerate(rendered)}
    answers = pair.answers(frames, np.array([places[shot] for shot in shots]), first)
    return answers != [shot.photo.label for shot in shots[first:]]


def wrong_on_clip(pair: Pair, bundle: Bundle, video: str, classes: str) -> np.ndarray:
    pending = Source(video).frames(bundle.manifest.preprocessing)
    frames = np.stack([frame.load() for frame in pending])
    answers = pair.answers(frames, np.arange(len(frames)), 0)
    return ~np.isin(answers, [int(index) for index in classes.split(",")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("photos", help="class folders")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--shifts", default="shot_noise,jpeg_compression,frost")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--scenes", type=int, default=12, help="clean ones for each seed")
    parser.add_argument("--rows", default="", help="only titles that contain one of these, by |")
    parser.add_argument(
        "--clip",
        nargs=2,
        action="append",
        default=[],
        metavar=("VIDEO", "CLASSES"),
        help="a frame is right if its class is one of these indices",
    )
    arguments = parser.parse_args()
    bundle, (name, options) = open_model(arguments.model), parse_method(arguments.method)
    dataset, shifts = Dataset(arguments.photos, bundle.manifest), arguments.shifts.split(",")
    errors = defaultdict(lambda: defaultdict(list))  # by title and seed: (frozen, method) pairs
    with (
        Classifier(bundle, method=name, options=options, lockstep=True) as method,
        Classifier(bundle, method="none") as frozen,
    ):
        pair = Pair(method, frozen)
        for seed in range(arguments.seeds):
            for title, shots, first in streams(dataset, shifts, seed, arguments.scenes):
                if any(part in title for part in arguments.rows.split("|")):
                    errors[title][seed].append(wrong_on_stream(pair, bundle, shots, first).mean(1))
        for video, classes in arguments.clip:
            errors[video][0].append(wrong_on_clip(pair, bundle, video, classes).mean(1))
    print(f"| Stream | Frozen error % | `{arguments.method}`, against it |\n| --- | --- | --- |")
    for title, by_seed in errors.items():
        before, after = 100 * np.array([np.mean(runs, axis=0) for runs in by_seed.values()]).T
        change = estimate(list(after - before))
        interval = "" if change.interval is None else f" ±{change.interval:.1f}"
        print(f"| {title} | {before.mean():.1f} | {change.mean:+.1f}{interval} |")


if __name__ == "__main__":
    main()
