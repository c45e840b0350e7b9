"""acclimate run"""

from contextlib import AbstractContextManager, closing, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from acclimate.adapt.methods import METHODS, MethodOptions, check_method
from acclimate.cli import shared
from acclimate.cli.console import console, progress_display
from acclimate.errors import InputError

if TYPE_CHECKING:
    from acclimate.bundle.folder import Bundle
    from acclimate.classifier import Classifier, Settings
    from acclimate.cluster.collector import Cluster
    from acclimate.runtime.results import Summary
    from acclimate.runtime.sources.streams import Stream
    from acclimate.serving.status import Watched


def _tuning(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Changes to the method", show_default=False)


def run(
    model: Annotated[str, Argument(help="A bundle, or a timm or torchvision name.")],
    sources: Annotated[
        list[str] | None,
        Argument(help="Pictures, videos, folders, camera indices, URLs or GStreamer pipelines."),
    ] = None,
    cameras: Annotated[Path | None, Option(help="A file with more sources, one a line.")] = None,
    regions_file: shared.RegionsFile = None,
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")] = "auto",
    output: Annotated[
        str, Option("--output", "-o", help="A file, or - for standard output. A rerun resumes.")
    ] = "-",
    state: Annotated[
        Path | None, Option(help="A folder in which each camera's state is saved and found again.")
    ] = None,
    view: Annotated[
        str | None, Option(help="Serve the live view, /metrics and /health at PORT or HOST:PORT.")
    ] = None,
    lockstep: Annotated[
        bool, Option("--lockstep", help="Wait for each update, for reproducible results.")
    ] = False,
    seed: Annotated[int, Option(help="Seeds the buffer's evictions.")] = 0,
    false_alarm_rate: Annotated[
        float | None,
        Option(help="Mark unknown frames, at this share of known ones. Needs a calibrated bundle."),
    ] = None,
    ray: shared.Ray = None,
    engine: shared.Engine = None,
    precision: shared.Precision = None,
    batch_size: shared.BatchSize = None,
    sidecar_device: Annotated[
        str | None, shared.hardware("cpu or cuda; the engine's if unset.")
    ] = None,
    sidecar_precision: Annotated[str, shared.hardware("fp32, or mixed if unset.")] = "mixed",
    sidecar_memory: Annotated[
        float | None, shared.hardware("GB for an update's tensors; 35% of the device's if unset.")
    ] = None,
    budget: Annotated[
        float | None, _tuning(help="auto: the sidecar's share of the time; 0.15 if unset.")
    ] = None,
    no_odp: Annotated[bool, _tuning("--no-odp", help="motta: no ODP gate.")] = False,
    no_confidence_gate: Annotated[
        bool, _tuning("--no-confidence-gate", help="auto, motta, sotta: no confidence gate.")
    ] = False,
    no_first_order: Annotated[
        bool, _tuning("--no-first-order", help="motta: no first-order flatness.")
    ] = False,
    no_regularizer: Annotated[
        bool, _tuning("--no-regularizer", help="motta: no pull toward the source.")
    ] = False,
    no_knl: Annotated[bool, _tuning("--no-knl", help="sparse-cl: no k-NL term.")] = False,
    learning_rate: Annotated[float | None, _tuning(help="The optimizer's rate.")] = None,
    alpha: Annotated[float | None, _tuning(help="sparse-cl: the top logit's weight.")] = None,
    buffer_size: Annotated[int | None, _tuning(help="Frames in an update; 64 if unset.")] = None,
    update_every: Annotated[
        int | None, _tuning(help="Frames looked at for each update; the buffer's size if unset.")
    ] = None,
) -> None:
    """Classify frames while adapting, and write one JSON line for each frame or region."""
    from acclimate.models import open_model
    from acclimate.runtime.engines.choice import choose_engine
    from acclimate.runtime.sinks.json_lines import JsonLinesSink
    from acclimate.runtime.sinks.resuming import job_key
    from acclimate.runtime.sources.addresses import read_camera_list
    from acclimate.runtime.sources.regions import crops_per_frame, read_regions
    from acclimate.runtime.sources.streams import streams

    options = MethodOptions(
        budget=budget,
        odp=not no_odp,
        confidence_gate=not no_confidence_gate,
        first_order=not no_first_order,
        regularizer=not no_regularizer,
        knl=not no_knl,
        learning_rate=learning_rate,
        alpha=alpha,
        buffer_size=buffer_size,
        update_every=update_every,
    )
    settings: Settings = {
        "method": method,
        "options": options,
        "lockstep": lockstep,
        "seed": seed,
        "false_alarm_rate": false_alarm_rate,
        "engine": engine,
        "precision": precision,
        "batch_size": batch_size,
        "sidecar_device": sidecar_device,
        "sidecar_precision": sidecar_precision,
        "sidecar_memory_gb": sidecar_memory,
    }
    regions = read_regions(regions_file) if regions_file else None
    lines_per_frame, unit = crops_per_frame(regions), "crops" if regions else "frames"
    grouped = streams([*(sources or ()), *(read_camera_list(cameras) if cameras else ())], regions)
    if not grouped:
        raise InputError("there is no source: name one, or a file of them with --cameras")
    counts = [] if ray else [stream.frame_count() or 0 for stream in grouped]
    check_method(method, options)
    if not ray:  # a job is resumed only on the engine that began it
        settings["engine"] = choose_engine(engine, precision, batch_size).name
    bundle, path = open_model(model), None if output == "-" else Path(output)
    if path:
        _check_output(path, bundle, grouped, [cameras, regions_file], state)
    endless = any(stream.is_live for stream in grouped)
    job = (
        job_key(grouped, (bundle.fingerprint, settings, state, ray))
        if path and not endless
        else None
    )
    first_error = None
    with (
        JsonLinesSink(path, job, lines_per_frame) as sink,
        _open_runner(bundle, ray, state, settings) as runner,
        _open_view(runner, view),
        progress_display(
            lines_per_frame * sum(counts) - sink.earlier.count if all(counts or [0]) else None,
            unit,
            live=not sink.is_terminal,  # a bar and results can't share one
        ) as advance,
    ):
        console.print(f"Serving with {runner.status().engine}")
        if sink.earlier.count:
            console.print(f"Resuming after {sink.earlier.count // lines_per_frame} frames")
            grouped = sink.earlier.skipped(grouped)
        with (
            closing(runner.run(*grouped)) as results,
            shared.until_stopped() if endless else nullcontext(),
        ):
            for result in results:
                sink.write(result)
                if result.prediction:
                    advance(f"version {result.prediction.version}", 1)
                else:
                    first_error = first_error or f"{result.file or result.source}: {result.error}"
                    advance("unreadable", 1)
        summary = runner.summary()
        if not (summary.frames or sink.earlier.readable):
            sink.discard()
            raise InputError(f"no frame could be read. {first_error or 'None came'}")
    console.print(_describe(summary, unit))
    if first_error:
        console.print(f"{summary.unreadable} unreadable, the first {first_error}", style="yellow")


def _check_output(
    output: Path,
    bundle: "Bundle",
    grouped: "list[Stream]",
    other_inputs: list[Path | None],
    state: Path | None,
) -> None:
    from acclimate.bundle.saved_state import SUFFIX
    from acclimate.cli.outputs import check_output
    from acclimate.files import real_path
    from acclimate.runtime.sources.files import is_media
    from acclimate.serving.states import LOCK_FILE

    real = real_path(output)
    if is_media(output.name) or is_media(real.name):
        raise InputError(f"the output is JSON lines, and {output} names a picture or a video")
    if real.name == LOCK_FILE:
        raise InputError(f"{output} names a state folder's lock: write to another file")
    inputs = [Path(a.target) for stream in grouped for a in stream.addresses if a.kind == "path"]
    inputs += filter(None, other_inputs)
    with suppress(OSError):  # opening the folder will say why
        inputs += [state / LOCK_FILE, *state.glob(f"*{SUFFIX}")] if state else []
    check_output(output, bundle, inputs)


def _open_runner(
    bundle: "Bundle", ray: str | None, state: Path | None, settings: "Settings"
) -> "Classifier | Cluster":
    if ray:
        from acclimate.cluster.collector import Cluster

        return Cluster(bundle, ray, state, settings)
    from acclimate.classifier import Classifier

    return Classifier(bundle, state=state, **settings)


def _open_view(runner: "Watched", address: str | None) -> AbstractContextManager[object]:
    if address is None:
        return nullcontext()
    from acclimate.view.live import LiveView

    view = LiveView(runner, address)
    console.print(f"The live view is at {view.url}")
    return view


def _describe(summary: "Summary", unit: str) -> str:
    lines = [
        f"{summary.frames} {unit} in {summary.seconds:.1f} s: "
        f"{summary.frames_per_second:.1f} {unit}/s, "
        f"latency p50 {summary.latency_p50_ms:.1f} ms, p99 {summary.latency_p99_ms:.1f} ms"
        f"{f', {summary.dropped} dropped' if summary.dropped else ''}",
        f"{summary.admitted} {unit} admitted; the guard published {summary.updates} updates, "
        f"held {summary.holds} times and rolled back {summary.rollbacks} times",
    ]
    if summary.float_frames:
        lines.append(f"INT8 left {summary.float_frames} {unit} to floating point")
    return "\n".join(lines)
