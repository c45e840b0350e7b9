"""Plans a sweep's cells and runs those that its output folder doesn't hold yet."""

import hashlib
import itertools
import logging
import math
import multiprocessing
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from acclimate.bench.cells import BASELINE, Cell, Measurement, parse_clock, parse_method
from acclimate.bench.class_mask import with_classes
from acclimate.bench.datasets import Dataset, Photo, read_strays
from acclimate.bench.measure import measure
from acclimate.bench.rendering import StreamFrame, render
from acclimate.bench.scenarios import Scenario, plan_stream
from acclimate.bundle.folder import Bundle
from acclimate.doctor import environment
from acclimate.errors import AcclimateError, InputError
from acclimate.files import replace_file
from acclimate.runtime.engines.choice import EngineChoice

MAX_CELLS = 20_000
_SHORTEST_DEADLINE_MS = 100

# Opens a display for a total and a unit, and gives the function that advances it.
Progress = Callable[[int, str], AbstractContextManager[Callable[[str, int], None]]]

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
class Outcome:
    measurements: dict[Cell, Measurement]
    class_count: int


def run_sweep(
    sweep: Sweep,
    bundle: Bundle,
    engine: EngineChoice,
    data: str,
    strays: str | None,
    output: Path,
    progress: Progress,
) -> Outcome:
    dataset = Dataset(data, bundle.manifest)
    stray_photos = read_strays(strays, bundle.manifest) if strays else []
    with tempfile.TemporaryDirectory() as scratch:
        if classes := dataset.class_mask():
            _log.info("The data has %d of the model's classes; the others are masked", len(classes))
            bundle = with_classes(bundle, classes, Path(scratch))
            dataset = Dataset(data, bundle.manifest)
        recipes = {c.method: _check_fits(c, bundle) for c in sweep.cells(sweep.scenarios[0], 0)}
        streams = _render_streams(sweep, dataset, stray_photos, bundle, progress)
        setting = bundle.fingerprint, engine, environment()
        (output / "cells").mkdir(parents=True, exist_ok=True)
        measurements, pending = {}, []
        for (scenario, seed), stream in streams.items():
            identity = _identity(stream)
            for cell in sweep.cells(scenario, seed):
                key = hashlib.sha256(repr((setting, identity, cell, recipes[cell.method])).encode())
                path = output / "cells" / f"{key.hexdigest()[:24]}.json"
                try:
                    measurements[cell] = msgspec.json.decode(path.read_bytes(), type=Measurement)
                except (FileNotFoundError, msgspec.DecodeError):
                    pending.append((cell, stream, path))
        if measurements:
            _log.info(
                "Resuming: %d of %d cells are done",
                len(measurements),
                len(measurements) + len(pending),
            )
        with progress(sum(len(stream) for _, stream, _ in pending), "frames") as advance:
            for number, (cell, stream, path) in enumerate(pending, 1):
                status = f"cell {number} of {len(pending)}: {cell.label}, {cell.scenario}"
                measurements[cell] = _measure_apart(
                    cell, bundle, engine, stream, partial(advance, status)
                )
                replace_file(path, msgspec.json.encode(measurements[cell]))
    in_order = {c: measurements[c] for key in streams for c in sweep.cells(*key)}
    return Outcome(in_order, len(bundle.manifest.class_names))


def _check_fits(cell: Cell, bundle: Bundle) -> object:
    """So that a method which can't run on this model is reported before anything is timed."""
    if cell.name_and_options[0] == BASELINE:
        from acclimate.bench.baseline import source_module

        source_module(bundle)
    return cell.recipe(bundle.manifest)


def _render_streams(
    sweep: Sweep, dataset: Dataset, strays: list[Photo], bundle: Bundle, progress: Progress
) -> dict[tuple[Scenario, int], list[StreamFrame]]:
    # Seeds outermost, so that an interrupted sweep has every method's first.
    plans = {
        (scenario, seed): plan_stream(scenario, dataset, strays, seed)
        for seed in range(sweep.seeds)
        for scenario in sweep.scenarios
    }
    shots = list(dict.fromkeys(shot for plan in plans.values() for shot in plan))
    with progress(len(shots), "pictures") as advance:
        frames = render(shots, bundle.manifest.preprocessing, partial(advance, "preparing", 1))
    return {key: [frames[shot] for shot in plan] for key, plan in plans.items()}


def _identity(stream: list[StreamFrame]) -> str:
    """Changes if any frame's file or label does."""
    digest = hashlib.sha256()
    for frame in stream:
        status = Path(frame.file).stat()
        digest.update(ascii((frame, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()


def _measure_apart(
    cell: Cell,
    bundle: Bundle,
    engine: EngineChoice,
    stream: list[StreamFrame],
    advance: Callable[[int], None],
) -> Measurement:
    """In a new process, so that no cell inherits another's memory or threads."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_cell_main, args=(sender, cell, bundle.path, engine, stream))
    process.start()
    sender.close()
    done = 0
    try:
        while isinstance(message := receiver.recv(), int):
            advance(message - done)
            done = message
    except EOFError:
        process.join()
        raise AcclimateError(
            f"the process for {cell.method} ended with status {process.exitcode}"
            + (", perhaps for lack of memory" if process.exitcode == -9 else "")
        ) from None
    finally:
        process.terminate()
        process.join()
    if isinstance(message, AcclimateError):
        raise message
    advance(len(stream) - done)
    assert isinstance(message, Measurement)
    return message


def _cell_main(
    sender: Connection, cell: Cell, bundle: Path, engine: EngineChoice, stream: list[StreamFrame]
) -> None:
    # The parent answers Ctrl-C, and then has this process close its sidecar and leave.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    reported = time.monotonic()

    def report_position(position: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > 0.5:
            reported = time.monotonic()
            sender.send(position)

    try:
        result: Measurement | AcclimateError = measure(
            cell, Bundle(bundle), engine, stream, report_position
        )
    except AcclimateError as error:
        result = error
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sender.send(result)
