"""Models and inputs that nothing was tuned on, made once in a work folder."""

from itertools import cycle, islice
from pathlib import Path

import av
import numpy as np
from PIL import Image

from acclimate import Preprocessing


def own_model(folder: Path) -> Path:
    """A small 10-class network with random weights: so quick that all else shows."""
    if not (path := folder / "own").exists():
        from torch import nn

        from acclimate import export_bundle

        layers = [
            layer
            for inputs, outputs in ((3, 16), (16, 32), (32, 64), (64, 64))
            for layer in (nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
        ]
        module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
        size = Preprocessing(size_hw=(96, 96), resize_hw=(110, 110))
        export_bundle(module, path, preprocessing=size)
    return path


def linked_photos(folder: Path, photos: list[str], count: int, classes: int = 1) -> Path:
    if not (path := folder / f"{count}-photos-in-{classes}").exists():
        for index, photo in enumerate(islice(cycle(photos), count)):
            (parent := path / str(index % classes) if classes > 1 else path).mkdir(
                parents=True, exist_ok=True
            )
            (parent / f"{index}.jpg").symlink_to(Path(photo).resolve())
    return path


def _enlarged(photo: str, size: tuple[int, int], seed: int) -> np.ndarray:
    """With a sensor's grain, without which it would decode too quickly."""
    large = np.asarray(Image.open(photo).convert("RGB").resize(size), np.int16)
    grain = np.random.default_rng(seed).integers(-6, 7, (*size[::-1], 1), np.int16)
    return (large + grain).clip(0, 255).astype(np.uint8)


def large_stills(folder: Path, photos: list[str], count: int) -> Path:
    if not (originals := folder / "12-megapixel").exists():
        originals.mkdir()
        for index, photo in enumerate(photos[:8]):
            picture = Image.fromarray(_enlarged(photo, (4000, 3000), index))
            picture.save(originals / f"{index}.jpg", quality=90)
    return linked_photos(folder, sorted(map(str, originals.iterdir())), count)


def video(folder: Path, photos: list[str], size: tuple[int, int], count: int) -> Path:
    """Slow pans over one photo after another, in H.264 at a camera's bit rate."""
    if not (path := folder / f"{size[1]}p-{count}.mp4").exists():
        with av.open(path, "w") as container:
            stream = container.add_stream("libx264", 30, {"preset": "superfast"})
            (stream.width, stream.height), stream.bit_rate = size, 2 * size[0] * size[1]
            for index in range(count):
                if not index % 30:
                    scene = _enlarged(photos[index // 30 % len(photos)], size, index)
                frame = av.VideoFrame.from_ndarray(np.roll(scene, 2 * index, 1), format="rgb24")
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return path
