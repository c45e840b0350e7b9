"""Many adapted cameras against one: python -m benchmarks.cameras BUNDLE PHOTOS [rate memory forms]

PHOTOS is a folder of at least 64 different photos.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil

from acclimate import Bundle, Classifier
from acclimate.bundle.manifest import CLASS_INDEX
from acclimate.bundle.saved_state import encode_state
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.pictures import read_still
from benchmarks.serving import seconds

ROUNDS, CAMERAS = 7, 16


def ratio(title: str, count: int, many, one) -> None:
    """The two take turns, and the ratio is the median of the rounds'."""
    times = [(seconds(many), seconds(one)) for _ in range(ROUNDS + 1)][1:]
    ratios = [single / several for several, single in times]
    rates = [count / statistics.median(column) for column in zip(*times, strict=True)]
    print(
        f"{title}: {rates[0]:.1f} against {rates[1]:.1f} frames/s, "
        f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})",
        flush=True,
    )


def with_states(bundle: Bundle, folder: Path, count: int) -> tuple[Classifier, list[str]]:
    """Speed doesn't depend on a state's values, so these are random."""
    folder.mkdir()
    names = [f"camera{number}" for number in range(count)]
    for seed, name in enumerate(names):
        state = bundle.source_state.perturbed(seed, 0.01)
        (folder / f"{name}.safetensors").write_bytes(encode_state(state, bundle, name))
    return Classifier(bundle, method="none", state=folder), names


def rate(bundle: Bundle, photos: np.ndarray) -> None:
    def calls(classifier: Classifier, names: list[str], size: int):
        parts = list(
            zip(cycle(map(classifier.camera, names)), np.split(photos, len(photos) // size))
        )
        return lambda: [camera.predict_prepared(part) for camera, part in parts]

    def live(classifier: Classifier, names: list[str], offered: int):
        """Between them, the cameras offer more frames than can be served."""
        caps = f"video/x-raw,width=256,height=256,framerate={offered // len(names)}/1"
        sources = [f"{name}=videotestsrc is-live=true pattern=ball ! {caps}" for name in names]

        with closing(classifier.run(*sources)) as results:
            list(islice(results, 24 * CAMERAS))  # past each camera's first INT8 checks
            return seconds(lambda: list(islice(results, len(photos))))

    photos = np.concatenate([photos, photos])
    with tempfile.TemporaryDirectory() as folder:
        many, one = (with_states(bundle, Path(folder, str(n)), n) for n in (CAMERAS, 1))
        with many[0], one[0]:
            print(many[0].engine)
            for size in (1, 8):
                title = f"{CAMERAS} cameras against one, {size} in a call"
                ratio(title, len(photos), calls(*many, size), calls(*one, size))
            capacity = len(photos) / seconds(calls(*one, 8))
            offered = CAMERAS * round(1.3 * capacity / CAMERAS + 0.5)
            times = [(live(*many, offered), live(*one, offered)) for _ in range(3)]
            rates = [len(photos) / statistics.median(each) for each in zip(*times, strict=True)]
            print(
                f"Live: {rates[0]:.1f} against {rates[1]:.1f} frames/s, {rates[0] / rates[1]:.0%}"
            )


def megabytes(path: Path, photos: np.ndarray, count: int) -> tuple[float, int]:
    """Each camera adapts under `auto` to 64 different noisy scenes, the most that it remembers."""
    random, process, peak = np.random.default_rng(0), psutil.Process(), 0
    with Classifier(path, lockstep=True) as classifier:
        for name in map(str, range(count)):
            for part in np.split(random.permutation(photos), 8):
                noise = random.integers(-70, 71, part.shape, np.int16)
                classifier.camera(name).predict_prepared((part + noise).clip(0, 255).astype("u1"))
                peak = max(peak, process.memory_info().rss)
        return peak / 1e6, sum(camera.version > 0 for camera in classifier.status().cameras)


def memory(bundle: Bundle, photos: np.ndarray) -> None:
    peaks = []
    for count in (1, 64):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            began = time.perf_counter()
            peak, adapted = fresh.submit(megabytes, bundle.path, photos, count).result()
        peaks.append(peak)
        print(
            f"{adapted} of {count} adapted: {peak:.0f} MB, in {time.perf_counter() - began:.0f} s"
        )
    print(f"{peaks[1] / peaks[0]:.2f} times the memory")


def forms(bundle: Bundle, photos: np.ndarray) -> None:
    """Where folding and the table cross: the one serves faster, and the other swaps faster."""
    choice, state = choose_engine().for_bundle(bundle), bundle.reference.perturbed_state
    with choice.open_classifier(bundle) as folded, closing(choice.open_table(bundle)) as table:
        for size in (1, 8):
            parts = np.split(photos, len(photos) // size)
            ratio(
                f"The table against a folded engine, {size} in a batch",
                len(photos),
                lambda: [table.run(p, [CLASS_INDEX], [state] * len(p)) for p in parts],  # noqa: B023
                lambda: [folded.run(p, [CLASS_INDEX]) for p in parts],  # noqa: B023
            )
        refresh = min(
            seconds(lambda: folded.refresh(bundle.engine_weights(state))) for _ in range(5)
        )
        row = min(seconds(lambda: table._row_of(state)) for _ in range(5))
    print(f"A refresh takes {1000 * refresh:.0f} ms, and a row {1000 * row:.1f} ms")


def main(model: str, folder: str, *parts: str) -> None:
    bundle = Bundle(model)
    files = np.random.default_rng(0).choice(Source(folder).files, 64, replace=False)
    photos = np.stack([read_still(file, bundle.manifest.preprocessing) for file in files])
    for part in (rate, memory, forms):
        if part.__name__ in parts or not parts:
            part(bundle, photos)


if __name__ == "__main__":
    main(*sys.argv[1:])
