"""acclimate bench"""

import itertools
import shlex
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from acclimate.cli import shared
from acclimate.cli.console import console, progress_display
from acclimate.errors import InputError, first_line
from acclimate.redaction import looks_like_an_address, redacted

if TYPE_CHECKING:
    from acclimate.bench.results import Table
    from acclimate.bench.rig import Rig, RigSettings
    from acclimate.bundle.folder import Bundle

_DEFAULT_METHODS = ("none", "auto", "bn-stats", "sparse-cl", "motta")
_DEFAULT_FRAMES, _DEFAULT_SEEDS, _DEFAULT_STRAY_RATIO = 320, 3, 0.25


def _stream(help: str, *names: str) -> Any:
    return Option(
        *names,
        help=help,
        rich_help_panel="Streams (repeat an option to sweep it)",
        show_default=False,
    )


def bench(
    model: Annotated[str, Argument(help="A bundle, or a timm or torchvision name.")],
    data: Annotated[str, Option(help="Class folders, ImageNet-C, -R or -Sketch, or 'imagenette'.")],
    output: Annotated[Path, Option("--output", "-o", help="The report's folder. A rerun resumes.")],
    regions_file: shared.RegionsFile = None,
    strays: Annotated[str | None, Option(help="Photos of classes that the model lacks.")] = None,
    method: Annotated[
        list[str] | None,
        Option(help="Repeatable: a method, 'baseline', or a variant such as motta:no-odp."),
    ] = None,
    preset: Annotated[
        str | None, Option(help="One of the papers' tables: see docs/bench.md.")
    ] = None,
    no_guard: Annotated[
        bool, Option("--no-guard", help="Run the published methods as their papers do.")
    ] = False,
    shift: Annotated[
        list[str] | None,
        _stream("A corruption, or several in a row: fog,snow,clean. gaussian_noise if unset."),
    ] = None,
    severity: Annotated[list[int] | None, _stream("From 1 to 5; 3 if unset.")] = None,
    order: Annotated[
        list[str] | None, _stream("shuffled, imbalanced or sorted (by class).")
    ] = None,
    scenes: Annotated[
        list[int] | None, _stream("A fixed camera that dwells on this many photos.")
    ] = None,
    stray_ratio: Annotated[
        list[float] | None, _stream("0.25 if unset and there are --strays.")
    ] = None,
    stray_kind: Annotated[
        list[str] | None, _stream("clean, or shifted like the other frames.")
    ] = None,
    cycles: Annotated[list[int] | None, _stream("How often the shifts recur.")] = None,
    clock: Annotated[
        list[str] | None, _stream("lockstep, background, or a camera's frames per second.")
    ] = None,
    frames: Annotated[
        int | None,
        Option(help=f"For each shift; 0 for the whole data set. {_DEFAULT_FRAMES} if unset."),
    ] = None,
    seeds: Annotated[
        int | None, Option(help=f"Runs of each cell; {_DEFAULT_SEEDS} if unset.")
    ] = None,
    deadline_ms: Annotated[
        float | None, Option(help="Under a camera's clock; 100, or a frame's time if longer.")
    ] = None,
    ray: shared.Ray = None,
    engine: shared.Engine = None,
    precision: Annotated[
        list[str] | None, shared.hardware("fp32, fp16 or int8; repeat it to compare them.")
    ] = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Measure each method's throughput against its error, on your model, data and hardware."""
    from acclimate.bench.presets import load_preset
    from acclimate.bench.report import RESULTS_FILE, advice, write_report
    from acclimate.bench.results import tabulate
    from acclimate.bench.rig import RigSettings
    from acclimate.bench.scenarios import Scenario
    from acclimate.bench.sweep import Sweep, run_sweep
    from acclimate.cli.outputs import check_output
    from acclimate.models import open_model
    from acclimate.runtime.sources.regions import read_regions

    regions = read_regions(regions_file) if regions_file else None
    paper = load_preset(preset, frames or None) if preset else None
    if paper and any((shift, severity, order, scenes, stray_ratio, stray_kind, cycles)):
        raise InputError(
            "a preset fixes the streams; only --frames, --method and --clock change it"
        )
    if paper and regions:
        raise InputError("a preset's published errors are for whole pictures: leave out --regions")
    if not set(stray_kind or ()) <= {"clean", "shifted"}:
        raise InputError("--stray-kind must be clean or shifted")
    scenarios = (
        paper.scenarios
        if paper
        else [
            Scenario(
                shifts=tuple(name.strip() for name in names.split(",")),
                severity=level,
                cycles=repeats,
                frames=_DEFAULT_FRAMES if frames is None else frames or None,
                order=arrangement,
                scenes=scene_count,
                stray_ratio=ratio,
                shifted_strays=kind == "shifted" and ratio > 0,
            )
            for names, level, repeats, arrangement, scene_count, ratio, kind in itertools.product(
                shift or ["gaussian_noise"],
                severity or [3],
                cycles or [1],
                order or ["shuffled"],
                list[int | None](scenes or ()) or [None],
                stray_ratio or [_DEFAULT_STRAY_RATIO if strays or stray_kind else 0.0],
                stray_kind or ["clean"],
            )
        ]
    )
    size = paper.batch_size if paper and batch_size is None else batch_size
    precisions = tuple(dict.fromkeys(precision or ()))
    rig_settings = RigSettings(engine, precisions or (None,), size)
    bundle = open_model(model)
    usual = [
        name for name in _DEFAULT_METHODS if name != "bn-stats" or bundle.manifest.has_norm("batch")
    ]
    sweep = Sweep(
        scenarios=tuple(dict.fromkeys(scenarios)),
        methods=tuple(dict.fromkeys(method or (paper.methods if paper else usual))),
        clocks=tuple(dict.fromkeys(clock or ["lockstep"])),
        seeds=(1 if paper else _DEFAULT_SEEDS) if seeds is None else seeds,
        deadline_ms=deadline_ms,
        precisions=precisions if len(precisions) > 1 else (),
        guarded=not (no_guard or paper),
    )
    if regions_file:
        check_output(output / RESULTS_FILE, bundle, [regions_file])
    try:
        with _open_rig(ray, bundle, rig_settings) as rig:
            hardware = rig.hardware
            console.print(f"Serving with {hardware.served}")
            result = run_sweep(sweep, bundle, rig, data, strays, output, progress_display, regions)
        tables = tabulate(result.measurements, paper.errors if paper else {})
        settings = {
            "model": bundle.manifest.model,
            "engine": f"{hardware.served}, in batches of {hardware.engines[0].batch_size}",
            "classes scored": str(result.class_count),
            "seeds": str(sweep.seeds),
            "guard": "on" if sweep.guarded else "lifted from the published methods",
            "bundle": bundle.fingerprint,
            **({"regions": f"{len(regions.names)}, from {regions.file}"} if regions else {}),
            "command": _command_line(),
            **({"preset": paper.description} if paper else {}),
        }
        write_report(output, tables, result.measurements, settings, hardware.environment)
    except OSError as error:
        raise InputError(f"{error.filename or output}: {first_line(error)}") from error
    for table in tables:
        _print_table(table)
        print(advice(table), end="\n\n")
    console.print(
        f"{paper.description}.\n" if paper else "",
        f"The report is {output / 'report.html'}",
        sep="",
    )


def _command_line() -> str:
    """Reports get passed around, and a cluster's address may hold a secret."""
    words = (redacted(word) if looks_like_an_address(word) else word for word in sys.argv[1:])
    return shlex.join(["acclimate", *words])


def _open_rig(
    ray: str | None, bundle: "Bundle", settings: "RigSettings"
) -> "AbstractContextManager[Rig]":
    if ray:
        from acclimate.cluster.rig import cluster_rig

        return cluster_rig(ray, bundle, settings)
    from acclimate.bench.rig import LocalRig

    return nullcontext(LocalRig(bundle, settings))


def _print_table(table: "Table") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = [column for column in table.columns if column.in_terminal]
    grid = Table(
        Column("Method", overflow="fold"),
        *(Column(column.title, justify="right", overflow="fold") for column in columns),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for row in table.rows:
        grid.add_row(row.method, *(column.text(row.values[column.field]) for column in columns))
    print(table.title)
    Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 160).print(grid)
