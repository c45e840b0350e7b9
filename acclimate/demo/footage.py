"""The demo's clear frames, without end."""

import threading
import time
from collections.abc import Generator
from contextlib import closing
from importlib import resources

import numpy as np
from PIL import Image

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError
from acclimate.graph.structure import Array
from acclimate.runtime.sources.pictures import prepare
from acclimate.runtime.sources.prefetch import decode, decoded_batches
from acclimate.runtime.sources.streams import Stream

# Those in scikit-image's wheel that show something. Its documentation credits each.
_PHOTOGRAPHS = (
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "coffee.png", "coins.png"),
    *("ihc.png", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)
_SMALLEST_VIEW = 0.6
_LONGEST_OUTAGE_SECONDS = 30


def footage(stream: Stream | None, preprocessing: Preprocessing) -> Generator[Array, None, None]:
    if stream is None:
        return _views_of_photographs(preprocessing)
    return (_live if stream.is_live else _looped)(stream, preprocessing)


def _views_of_photographs(preprocessing: Preprocessing) -> Generator[Array, None, None]:
    """Each time another part of one, as a camera that moves about would see it."""
    folder, photographs = resources.files("skimage") / "data", []
    for name in _PHOTOGRAPHS:
        with (folder / name).open("rb") as file:
            photographs.append(Image.open(file).convert("RGB"))
    random = np.random.default_rng(0)
    while True:
        for index in random.permutation(len(photographs)):
            photograph = photographs[index]
            side = round(random.uniform(_SMALLEST_VIEW, 1) * min(photograph.size))
            left, top = (int(random.integers(whole - side + 1)) for whole in photograph.size)
            view = prepare(photograph.crop((left, top, left + side, top + side)), preprocessing)
            yield view[:, ::-1] if random.random() < 0.5 else view


def _looped(stream: Stream, preprocessing: Preprocessing) -> Generator[Array, None, None]:
    while True:
        readable, problem = 0, "it is empty"
        with closing(decoded_batches(stream.frames(preprocessing), 1)) as batches:
            for ((_, frame),) in batches:
                if isinstance(frame, InputError):
                    problem = str(frame)
                else:
                    readable += 1
                    yield frame
        if not readable:
            raise InputError(f"no frame of {stream.name} could be read: {problem}")


def _live(stream: Stream, preprocessing: Preprocessing) -> Generator[Array, None, None]:
    from acclimate.runtime.sources.live import LiveFeed

    arrived, give_up_at, problem = threading.Event(), 0.0, None
    with closing(LiveFeed(stream, preprocessing, arrived)) as feed:
        while not problem or time.monotonic() < give_up_at:
            arrived.wait(1)
            arrived.clear()
            if pending := feed.take():
                _, frame = decode(pending)
                problem = frame if isinstance(frame, InputError) else None
                if isinstance(frame, np.ndarray):
                    yield frame
                    give_up_at = time.monotonic() + _LONGEST_OUTAGE_SECONDS
    raise InputError(f"{stream.name}: {problem}")
