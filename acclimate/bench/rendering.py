"""Makes each shot into a file once, before any clock runs, and keeps it in the cache."""

import hashlib
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from acclimate.bench.corruptions import corrupt
from acclimate.bench.scenarios import BLACK, STATIC, Shot
from acclimate.bundle.manifest import Preprocessing
from acclimate.checksums import code_digest
from acclimate.errors import InputError
from acclimate.files import cache_errors, cache_folder, replace_file
from acclimate.graph.structure import Array
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.sources.pictures import read_still

_SEED = 1
_IMAGENET_C_QUALITY = 85
_SHAKE_PIXELS, _SENSOR_NOISE = 2, 2.0


@dataclass(frozen=True, slots=True)
class StreamFrame:
    file: str
    label: int | None
    cropped: bool

    def load(self, preprocessing: Preprocessing) -> Array:
        if self.cropped:
            preprocessing = msgspec.structs.replace(preprocessing, resize_hw=preprocessing.size_hw)
        try:
            return read_still(Path(self.file), preprocessing)
        except InputError as error:
            raise InputError(f"can't read {self.file}: {error}") from error


def render(
    shots: list[Shot], preprocessing: Preprocessing, advance: Callable[[], None]
) -> dict[Shot, StreamFrame]:
    # Other code may decode or corrupt a photo differently.
    rendered, folder = {}, cache_folder("frames") / code_digest()
    pool = ThreadPoolExecutor(usable_cores())
    try:
        frames = pool.map(lambda shot: _render(shot, preprocessing, folder), shots)
        for shot, frame in zip(shots, frames, strict=True):
            rendered[shot] = frame
            advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return rendered


def _render(shot: Shot, preprocessing: Preprocessing, folder: Path) -> StreamFrame:
    original = StreamFrame(shot.photo.file, shot.photo.label, shot.cropped)
    if not (shot.corruption or shot.take):
        return original
    geometry = msgspec.structs.astuple(preprocessing)[:4]
    settings = repr((_SEED, geometry, shot.corruption, shot.severity, shot.take, shot.cropped))
    try:
        # The content is the key and the seed, so a photo gets the same noise wherever it lies.
        key = hashlib.sha256(Path(original.file).read_bytes() + settings.encode()).hexdigest()
    except OSError as error:
        raise InputError(f"can't read {original.file}: {error.strerror}") from error
    path = folder / key[:2] / f"{key}.jpg"
    if not path.exists():
        frame, random = original.load(preprocessing), np.random.default_rng(int(key, 16))
        frame = _retaken(frame, random) if shot.take else frame
        if shot.corruption in (BLACK, STATIC):
            frame = random.integers(
                256 if shot.corruption == STATIC else 1, size=frame.shape, dtype=np.uint8
            )
        elif shot.corruption:
            frame = corrupt(frame, shot.corruption, shot.severity, random)
        Image.fromarray(frame).save(content := io.BytesIO(), "JPEG", quality=_IMAGENET_C_QUALITY)
        with cache_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content.getvalue())
    return StreamFrame(str(path), shot.photo.label, cropped=True)


def _retaken(frame: Array, random: np.random.Generator) -> Array:
    top, left = random.integers(2 * _SHAKE_PIXELS + 1, size=2)
    padded = np.pad(frame, [(_SHAKE_PIXELS, _SHAKE_PIXELS)] * 2 + [(0, 0)], "edge")
    shaken = padded[top : top + frame.shape[0], left : left + frame.shape[1]]
    return np.asarray(random.normal(shaken, _SENSOR_NOISE).round().clip(0, 255), np.uint8)
