"""Where cells are timed: on this machine, each in a process of its own."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Protocol

from acclimate.bench.cells import Cell, Measurement
from acclimate.bench.measure import measure
from acclimate.bench.rendering import StreamFrame, render
from acclimate.bench.scenarios import Shot
from acclimate.bundle.folder import Bundle
from acclimate.checksums import code_digest
from acclimate.doctor import environment
from acclimate.errors import AcclimateError
from acclimate.runtime.engines.choice import EngineChoice, choose_engine

# Opens a display for a total and a unit, and gives the function that advances it.
Progress = Callable[[int, str], AbstractContextManager[Callable[[str, int], None]]]
Jobs = Mapping[Cell, list[Shot]]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class RigSettings:
    engine: str | None
    precisions: tuple[str | None, ...]
    batch_size: int | None


@dataclass(frozen=True)
class Hardware:
    engines: tuple[EngineChoice, ...]  # one for each precision
    served: str
    environment: dict[str, str]


class Rig(Protocol):
    hardware: Hardware

    def measure(
        self, bundle: Bundle, jobs: Jobs, progress: Progress
    ) -> Iterator[tuple[Cell, Measurement]]: ...


class LocalRig:
    def __init__(self, bundle: Bundle, settings: RigSettings) -> None:
        engines = tuple(
            choose_engine(settings.engine, precision, settings.batch_size).for_bundle(bundle)
            for precision in settings.precisions
        )
        threads = {name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ}
        facts = environment() | threads | {"code": code_digest()}
        self.hardware = Hardware(engines, "; ".join(map(str, engines)), facts)

    def measure(
        self, bundle: Bundle, jobs: Jobs, progress: Progress
    ) -> Iterator[tuple[Cell, Measurement]]:
        shots = list(dict.fromkeys(shot for plan in jobs.values() for shot in plan))
        with progress(len(shots), "pictures") as advance:
            frames = render(shots, bundle.manifest.preprocessing, partial(advance, "preparing", 1))
        engine = self.hardware.engines[0]
        with progress(sum(map(len, jobs.values())), "frames") as advance:
            for number, (cell, plan) in enumerate(jobs.items(), 1):
                status = f"cell {number} of {len(jobs)}: {cell.label}, {cell.scenario}"
                stream = [frames[shot] for shot in plan]
                yield cell, _measure_apart(cell, bundle, engine, stream, partial(advance, status))


def _measure_apart(
    cell: Cell,
    bundle: Bundle,
    engine: EngineChoice,
    stream: list[StreamFrame],
    advance: Callable[[int], None],
) -> Measurement:
    """In a new process, so that no cell inherits another's memory or threads."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_cell_main, args=[theirs])
    process.start()
    theirs.close()
    done = 0
    try:
        ours.send((cell, bundle, engine, stream))
        while isinstance(message := ours.recv(), int):
            advance(message - done)
            done = message
    except (EOFError, ConnectionError):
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


def _cell_main(parent: Connection) -> None:
    # The parent answers Ctrl-C and SIGHUP, and has this process close its sidecar and leave.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    cell, bundle, engine, stream = parent.recv()
    reported = time.monotonic()

    def report_position(position: int) -> None:
        nonlocal reported
        if time.monotonic() - reported > 0.5:
            reported = time.monotonic()
            parent.send(position)

    try:
        result: Measurement | AcclimateError = measure(
            cell, bundle, engine, stream, report_position
        )
    except AcclimateError as error:
        result = error
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    parent.send(result)
