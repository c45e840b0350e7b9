"""Plans a sweep's cells and runs those that its output folder doesn't hold yet."""

import hashlib
import itertools
import logging
import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from acclimate.bench.cells import BASELINE, Cell, Measurement, parse_clock, parse_method
from acclimate.bench.class_mask import with_classes
from acclimate.bench.datasets import Dataset, read_strays
from acclimate.bench.rig import Progress, Rig
from acclimate.bench.scenarios import Scenario, Shot, plan_stream
from acclimate.bundle.folder import Bundle
from acclimate.checksums import file_digest
from acclimate.errors import InputError
from acclimate.files import make_folder, real_path, replace_file
from acclimate.runtime.sources.regions import Regions

MAX_CELLS = 20_000
_SHORTEST_DEADLINE_MS = 100

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Sweep:
    scenarios: tuple[Scenario, ...]
    methods: tuple[str, ...]
    clocks: tuple[str, ...]
    seeds: int
    deadline_ms: float | None = None
    guarded: bool = True
    precisions: tuple[str, ...] = ()  # to compare; without them, the engine's

    def __post_init__(self) -> None:
        for method in self.methods:
            parse_method(method)
        for clock in self.clocks:
            parse_clock(clock)
        if self.deadline_ms is not None and not self.deadline_ms > 0:
            raise InputError(f"the deadline must be positive, not {self.deadline_ms}")
        counts = map(len, (self.scenarios, self.methods, self.clocks, self.precisions or [None]))
        if not 1 <= math.prod(counts) * self.seeds <= MAX_CELLS:
            raise InputError(f"a sweep must have from 1 to {MAX_CELLS:,} cells")

    def cells(self, scenario: Scenario, seed: int) -> list[Cell]:
        cells = []
        for clock, method in itertools.product(self.clocks, self.methods):
            rate = parse_clock(clock)
            deadline = rate and (self.deadline_ms or max(_SHORTEST_DEADLINE_MS, 1000 / rate))
            # The baseline has no engine.
            compared = () if parse_method(method)[0] == BASELINE else self.precisions
            for precision in compared or [None]:
                cells.append(Cell(scenario, clock, method, seed, deadline, precision, self.guarded))
        return cells


@dataclass(frozen=True)
class SweepResult:
    measurements: dict[Cell, Measurement]
    class_count: int


def run_sweep(
    sweep: Sweep,
    bundle: Bundle,
    rig: Rig,
    data: str,
    strays: str | None,
    output: Path,
    progress: Progress,
    regions: Regions | None = None,
) -> SweepResult:
    dataset = Dataset(data, bundle.manifest, regions)
    stray_photos = read_strays(strays, bundle.manifest) if strays else []
    for folder in [dataset.root, Path(strays)] if strays else [dataset.root]:
        if real_path(output).is_relative_to(real_path(folder)):
            raise InputError(f"a report inside {folder} would be read as data: write it elsewhere")
    digest_of = cache(file_digest)
    with tempfile.TemporaryDirectory() as scratch:
        if classes := dataset.class_mask():
            _log.info("The data has %d of the model's classes; the others are masked", len(classes))
            bundle = with_classes(bundle, classes, Path(scratch))
            dataset = Dataset(data, bundle.manifest, regions)
        recipes = {c.method: _check_fits(c, bundle) for c in sweep.cells(sweep.scenarios[0], 0)}
        measurements, jobs, paths = {}, {}, {}
        # Seeds outermost, so that an interrupted sweep has every method's first.
        for seed, scenario in itertools.product(range(sweep.seeds), sweep.scenarios):
            plan = plan_stream(scenario, dataset, stray_photos, seed)
            setting = bundle.fingerprint, rig.hardware.engines[0], rig.hardware.environment
            identity = _identity(plan, digest_of)
            for cell in sweep.cells(scenario, seed):
                key = hashlib.sha256(repr((setting, identity, cell, recipes[cell.method])).encode())
                paths[cell] = path = output / "cells" / f"{key.hexdigest()[:24]}.json"
                try:
                    measurements[cell] = msgspec.json.decode(path.read_bytes(), type=Measurement)
                except (FileNotFoundError, msgspec.DecodeError):
                    jobs[cell] = plan
        make_folder(output / "cells")
        if measurements:
            _log.info("Resuming: %d of %d cells are done", len(measurements), len(paths))
        for cell, measurement in rig.measure(bundle, jobs, progress):
            measurements[cell] = measurement
            replace_file(paths[cell], msgspec.json.encode(measurement))
    in_order = {cell: measurements[cell] for cell in paths}
    return SweepResult(in_order, len(bundle.manifest.class_names))


def _check_fits(cell: Cell, bundle: Bundle) -> object:
    """So that a method which can't run on this model is reported before anything is timed."""
    if cell.name_and_options[0] == BASELINE:
        from acclimate.bench.baseline import published_module

        published_module(bundle)
    return cell.recipe(bundle.manifest)


def _identity(plan: list[Shot], digest_of: Callable[[str], str]) -> str:
    """Changes if any frame's file, content, region, label or corruption does."""
    digest = hashlib.sha256()
    for shot in plan:
        digest.update(ascii((shot, digest_of(shot.photo.file))).encode())
    return digest.hexdigest()
