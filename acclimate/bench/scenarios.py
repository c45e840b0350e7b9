"""A scenario says which photo each frame shows, and through which shift."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from acclimate.bench.corruptions import CORRUPTIONS
from acclimate.bench.datasets import MAX_FRAMES, Dataset, Photo
from acclimate.errors import InputError

CLEAN = "clean"
# A camera that fails: it shows nothing, its last frame, or pure noise. These frames aren't scored.
OUTAGES = BLACK, FROZEN, STATIC = "black", "frozen", "static"
ORDERS = ("shuffled", "imbalanced", "sorted")
# A fixed camera's frames differ a little. This many noisy variants are made of each scene.
_VARIANTS = 32


@dataclass(frozen=True, kw_only=True)
class Scenario:
    shifts: tuple[str, ...]  # one after another, with no reset between them
    severity: int = 5
    cycles: int = 1
    frames: int | None = None  # for each shift, strays included; None shows each photo once
    order: str = "shuffled"
    scenes: int | None = None  # a fixed camera dwells on this many photos in turn
    stray_ratio: float | None = 0.0  # None shows each stray once
    shifted_strays: bool = False

    def __post_init__(self) -> None:
        known = (CLEAN, *CORRUPTIONS, *OUTAGES)
        if unknown := [shift for shift in self.shifts if shift not in known]:
            raise InputError(f"unknown shift '{unknown[0]}'; choose from {', '.join(known)}")
        if (first := self.shifts[0]) in OUTAGES:
            raise InputError(f"an outage follows a picture, as in clean,{first},clean")
        if self.order not in ORDERS:
            raise InputError(f"unknown order '{self.order}'; choose from {', '.join(ORDERS)}")
        if not 1 <= self.severity <= 5:
            raise InputError(f"the severity must be from 1 to 5, not {self.severity}")
        if not 0 <= (self.stray_ratio or 0) < 1:
            raise InputError(
                f"the stray ratio must be at least 0 and under 1, not {self.stray_ratio}"
            )
        counts = [n for n in (self.frames, self.scenes, self.cycles) if n is not None]
        if min(counts) < 1 or (self.frames or 1) * self.cycles * len(self.shifts) > MAX_FRAMES:
            raise InputError(
                f"frames, scenes and cycles must be 1 or more, up to {MAX_FRAMES:,} in all"
            )

    def __str__(self) -> str:
        ratio = "all" if self.stray_ratio is None else f"{self.stray_ratio:.0%}"
        parts = [
            " → ".join(self.shifts) + (f" ×{self.cycles}" if self.cycles > 1 else ""),
            f"severity {self.severity}" if set(self.shifts) != {CLEAN} else "",
            self.order if self.order != "shuffled" else "",
            f"{self.scenes} scene{'s' * (self.scenes > 1)}" if self.scenes else "",
            f"{ratio} {'shifted' if self.shifted_strays else 'clean'} strays"
            if self.stray_ratio != 0
            else "",
        ]
        return ", ".join(filter(None, parts))


@dataclass(frozen=True, slots=True)
class Shot:
    """One frame of a stream, before it is rendered."""

    photo: Photo
    corruption: str | None = None  # still to be applied
    severity: int = 0
    variant: int = 0  # from 1 for a fixed camera, whose frames shake and are a little noisy
    cropped: bool = False  # the file is a finished crop, as ImageNet-C's are


def plan_stream(scenario: Scenario, dataset: Dataset, strays: list[Photo], seed: int) -> list[Shot]:
    if scenario.stray_ratio != 0 and not strays:
        raise InputError("a scenario with strays needs a folder of them: pass --strays")
    random = np.random.default_rng(seed)
    stream: list[Shot] = []
    length = 0
    for shift in scenario.shifts * scenario.cycles:
        if shift in OUTAGES:
            stream += _outage(shift, stream[-1], length)
            continue
        photos = dataset.photos(shift, scenario.severity)
        wanted_count, stray_count = _counts(scenario, len(photos), len(strays))
        corruption = None if shift == CLEAN else shift
        on_wanted = None if dataset.is_corrupted else corruption
        on_strays = corruption if scenario.shifted_strays else None
        if scenario.scenes:
            # The same scenes under every shift: the weather changes, and the camera stays.
            scenes = _arranged(photos, scenario.scenes, scenario.order, np.random.default_rng(seed))
            shown = [
                (scenes[i * len(scenes) // wanted_count], 1 + i % _VARIANTS)
                for i in range(wanted_count)
            ]
        else:
            shown = [
                (photo, 0) for photo in _arranged(photos, wanted_count, scenario.order, random)
            ]
        wanted = (
            Shot(p, on_wanted, scenario.severity, variant, dataset.is_corrupted and not p.region)
            for p, variant in shown
        )
        others = (
            Shot(p, on_strays, scenario.severity) for p in _drawn(strays, stray_count, random)
        )
        length = wanted_count + stray_count
        is_stray = random.permutation(length) < stray_count
        stream += [next(others if stray else wanted) for stray in is_stray]
    return stream


def _outage(kind: str, last: Shot, length: int) -> list[Shot]:
    last = replace(last, photo=replace(last.photo, label=None))
    if kind == STATIC:
        return [replace(last, corruption=kind, variant=1 + i % _VARIANTS) for i in range(length)]
    return [last if kind == FROZEN else replace(last, corruption=kind)] * length


def _counts(scenario: Scenario, photos: int, strays: int) -> tuple[int, int]:
    ratio = strays / (strays + photos) if scenario.stray_ratio is None else scenario.stray_ratio
    total = scenario.frames or round(photos / (1 - ratio))
    if total > MAX_FRAMES:
        raise InputError(f"a stream may have at most {MAX_FRAMES:,} frames")
    wanted = max(1, round(total * (1 - ratio)))
    return wanted, total - wanted


def _drawn(photos: list[Photo], count: int, random: Generator) -> list[Photo]:
    """No photo comes twice before all have come once."""
    drawn: list[Photo] = []
    while len(drawn) < count:
        drawn += [photos[index] for index in random.permutation(len(photos))[: count - len(drawn)]]
    return drawn


def _arranged(photos: list[Photo], count: int, order: str, random: Generator) -> list[Photo]:
    if order == "shuffled":
        return _drawn(photos, count, random)
    by_class = defaultdict(list)
    for photo in _drawn(photos, max(count, len(photos)), random):
        by_class[photo.label].append(photo)
    classes = list(by_class.values())  # in random order
    if order == "sorted":
        return [photo for members in classes for photo in members][:count]
    # Zipf's law: the k-th most common class comes 1/k as often as the first.
    weights = 1 / np.arange(1, len(classes) + 1)
    picks = random.choice(len(classes), count, p=weights / weights.sum())
    return [classes[pick][random.integers(len(classes[pick]))] for pick in picks]
