"""Makes each shot into a file once, before any clock runs, and keeps it in the cache."""

import hashlib
import io
from collections import defaultdict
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
from acclimate.runtime.sources.crops import crop_regions
from acclimate.runtime.sources.pictures import open_still, read_still, to_rgb_image
from acclimate.runtime.sources.regions import Regions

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
    by_file = defaultdict(list)
    for shot in shots:
        by_file[shot.photo.file].append(shot)

    def render_file(file: str) -> dict[Shot, StreamFrame]:
        original = _Original(file)
        return {shot: _render(shot, original, preprocessing, folder) for shot in by_file[file]}

    pool = ThreadPoolExecutor(usable_cores())
    try:
        for frames in pool.map(render_file, by_file):
            rendered.update(frames)
            for _ in frames:
                advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return {shot: rendered[shot] for shot in shots}


@dataclass
class _Original:
    """A photo's file, which is read and decoded at most once for all its regions."""

    file: str
    _digest: "hashlib._Hash | None" = None
    _pixels: Image.Image | None = None

    def key(self, settings: object) -> str:
        """The content is the key and the seed, so a photo gets the same noise wherever it lies."""
        try:
            self._digest = self._digest or hashlib.sha256(Path(self.file).read_bytes())
        except OSError as error:
            raise InputError(f"can't read {self.file}: {error.strerror}") from error
        digest = self._digest.copy()
        digest.update(repr(settings).encode())
        return digest.hexdigest()

    def crop(self, region: Regions, preprocessing: Preprocessing) -> Array:
        try:
            if self._pixels is None:
                with open_still(Path(self.file)) as image:
                    self._pixels = to_rgb_image(image).copy()
                self._pixels.info.clear()  # its colour profile is applied already
            return np.asarray(crop_regions(self._pixels, region, preprocessing)[0])
        except InputError as error:
            raise InputError(f"can't read {self.file}: {error}") from error


def _render(
    shot: Shot, original: _Original, preprocessing: Preprocessing, folder: Path
) -> StreamFrame:
    whole, region = StreamFrame(shot.photo.file, shot.photo.label, shot.cropped), shot.photo.region
    is_altered = bool(shot.corruption or shot.variant)
    if not (is_altered or region):
        return whole
    geometry = msgspec.structs.astuple(preprocessing)[:4]
    settings = _SEED, geometry, shot.corruption, shot.severity, shot.variant, shot.cropped
    key = original.key((*settings, region.shapes, region.size) if region else settings)
    # A clean crop is saved losslessly, so that it is the one that `run` serves.
    path = folder / key[:2] / f"{key}.{'jpg' if is_altered else 'png'}"
    if not path.exists():
        frame = original.crop(region, preprocessing) if region else whole.load(preprocessing)
        frame = _altered(frame, shot, np.random.default_rng(int(key, 16)))
        Image.fromarray(frame).save(
            content := io.BytesIO(), "JPEG" if is_altered else "PNG", quality=_IMAGENET_C_QUALITY
        )
        with cache_errors():
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content.getvalue())
    return StreamFrame(str(path), shot.photo.label, cropped=True)


def _altered(frame: Array, shot: Shot, random: np.random.Generator) -> Array:
    frame = _with_shake_and_noise(frame, random) if shot.variant else frame
    if shot.corruption in (BLACK, STATIC):
        levels = 256 if shot.corruption == STATIC else 1
        return random.integers(levels, size=frame.shape, dtype=np.uint8)
    return corrupt(frame, shot.corruption, shot.severity, random) if shot.corruption else frame


def _with_shake_and_noise(frame: Array, random: np.random.Generator) -> Array:
    top, left = random.integers(2 * _SHAKE_PIXELS + 1, size=2)
    padded = np.pad(frame, [(_SHAKE_PIXELS, _SHAKE_PIXELS)] * 2 + [(0, 0)], "edge")
    shaken = padded[top : top + frame.shape[0], left : left + frame.shape[1]]
    return np.asarray(random.normal(shaken, _SENSOR_NOISE).round().clip(0, 255), np.uint8)
