"""A bounded, even draw of distinct frames or crops from a folder or a video of any size."""

import logging
import math
import os
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from acclimate.adapt.evidence.appearance import appearance
from acclimate.bench.corruptions import corrupt
from acclimate.bench.datasets import Dataset, has_class_folders
from acclimate.bundle.manifest import Manifest
from acclimate.errors import InputError
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.engines.choice import open_on_cpu
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.regions import Regions, crops_per_frame

FEWEST_SAMPLES, MOST_SAMPLES = 64, 384
FEWEST_STRAYS, MOST_STRAYS = 32, 128
# Far stricter than the guard's test: a fixed camera's samples all share their background.
_NEAR_IDENTICAL = 0.9
_BATCH_SIZE = 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Samples:
    frames: Array  # in random order
    labels: Array | None


def read_samples(
    location: str | os.PathLike[str], manifest: Manifest, regions: Regions | None = None
) -> Samples:
    """A folder of class folders gives labels too."""
    if not has_class_folders(Path(location), manifest):
        frames, _ = _draw(Source(location), manifest, FEWEST_SAMPLES, MOST_SAMPLES, regions)
        return Samples(frames, None)
    dataset = Dataset(os.fspath(location), manifest)
    labels = {photo.file: photo.label for photo in dataset.photos("clean", 0)}
    source = Source(dataset.root)
    source.files = list(labels)
    frames, files = _draw(source, manifest, FEWEST_SAMPLES, MOST_SAMPLES, regions)
    return Samples(frames, np.array([labels[file] for file in files]))


def read_strays(location: str | os.PathLike[str], manifest: Manifest) -> Array:
    return _draw(Source(location), manifest, FEWEST_STRAYS, MOST_STRAYS)[0]


def shifted(frames: Array, corruptions: list[str], severity: int) -> Array:
    """Each frame under the next of the corruptions."""
    random = np.random.default_rng(0)
    pairs = zip(frames, cycle(corruptions))
    return np.stack([corrupt(frame, name, severity, random) for frame, name in pairs])


def run_all(graph: Graph, frames: Array, output: str) -> Array:
    batches = np.split(frames, range(_BATCH_SIZE, len(frames), _BATCH_SIZE))
    with open_on_cpu(graph) as engine:
        return np.concatenate([engine.run(batch, [output])[0] for batch in batches])


def _draw(
    source: Source, manifest: Manifest, fewest: int, most: int, regions: Regions | None = None
) -> tuple[Array, list[str]]:
    random, unit = np.random.default_rng(0), "crops" if regions else "frames"
    kept = _reservoir_sample(source, manifest, most, regions, random)
    if len(kept) < fewest:
        raise InputError(f"{source.name} has {len(kept)} readable {unit}, and {fewest} are needed")
    distinct = _distinct([kept[index] for index in random.permutation(len(kept))])[:most]
    if len(distinct) < fewest:
        raise InputError(
            f"the {unit} of {source.name} are near-identical or blank: only {len(distinct)} of "
            f"{len(kept)} differ, and {fewest} are needed. Record what the camera sees over longer"
        )
    return np.stack([frame for frame, _ in distinct]), [file for _, file in distinct]


def _reservoir_sample(
    source: Source,
    manifest: Manifest,
    most: int,
    regions: Regions | None,
    random: np.random.Generator,
) -> list[tuple[Array, str]]:
    """Every frame has the same chance, and every region an equal share. Few frames are loaded."""
    count = crops_per_frame(regions)
    share, readable, problems, first_problem = math.ceil(most / count), 0, 0, ""
    kept: dict[tuple[int, int], tuple[Array, str]] = {}  # by region and slot
    for pending in source.frames(manifest.preprocessing, regions):
        slots = (
            [readable] * count if readable < share else random.integers(readable + 1, size=count)
        )
        try:
            if min(slots) < share:
                crops = pending.load() if regions else pending.load()[None]
                for region, slot in enumerate(slots):
                    if slot < share:  # a copy, or it would keep the frame's other crops in memory
                        kept[region, slot] = crops[region].copy(), str(pending.place.file)
            readable += 1
        except InputError as error:
            problems += 1
            first_problem = first_problem or f"{pending.place.file}: {error}"
    if problems:
        _log.warning("Passing over %d unreadable, the first %s", problems, first_problem)
    return list(kept.values())


def _distinct(candidates: list[tuple[Array, str]]) -> list[tuple[Array, str]]:
    distinct = []
    edges: list[Array] = []
    for frame, file in candidates:
        look = appearance(frame)
        if look and all(look.edges @ other < _NEAR_IDENTICAL for other in edges):
            distinct.append((frame, file))
            edges.append(look.edges)
    return distinct
