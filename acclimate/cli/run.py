"""acclimate run"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from acclimate.adapt.methods import METHODS, MethodOptions
from acclimate.cli import shared
from acclimate.cli.console import console, progress_display
from acclimate.errors import InputError

if TYPE_CHECKING:
    from acclimate.runtime.results import Summary


def _tuning(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Changes to the method", show_default=False)


def run(
    model: Annotated[str, Argument(help="A bundle, or a timm or torchvision name.")],
    sources: Annotated[list[str], Argument(help="Pictures, video files or folders.")],
    method: Annotated[str, Option(help=f"One of {', '.join(METHODS)}.")] = "auto",
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write here, not to standard output.")
    ] = None,
    lockstep: Annotated[
        bool, Option("--lockstep", help="Wait for each update, for reproducible results.")
    ] = False,
    seed: Annotated[int, Option(help="Seeds the buffer's evictions.")] = 0,
    false_alarm_rate: Annotated[
        float | None,
        Option(help="Mark unknown frames, at this share of known ones. Needs a calibrated bundle."),
    ] = None,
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
        bool, _tuning("--no-confidence-gate", help="motta: no confidence gate.")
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
    """Classify frames while adapting to them, and write one JSON line for each."""
    from acclimate.classifier import Classifier
    from acclimate.runtime.sinks import JsonLinesSink
    from acclimate.runtime.sources import Source, is_media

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
    opened = [Source(source) for source in sources]
    if output and (
        is_media(output.name) or (output.exists() and any(map(output.samefile, sources)))
    ):
        raise InputError(f"the output is JSON lines, and {output} names a picture or a video")
    counts = [source.frame_count() or 0 for source in opened]
    # A bar and results can't share one terminal.
    live = output is not None or not sys.stdout.isatty()
    with (
        JsonLinesSink(output) as sink,
        Classifier(
            model,
            method=method,
            options=options,
            lockstep=lockstep,
            seed=seed,
            false_alarm_rate=false_alarm_rate,
            engine=engine,
            precision=precision,
            batch_size=batch_size,
            sidecar_device=sidecar_device,
            sidecar_precision=sidecar_precision,
            sidecar_memory_gb=sidecar_memory,
        ) as classifier,
        progress_display(sum(counts) if all(counts) else None, "frames", live=live) as advance,
    ):
        console.print(f"Serving with {classifier.engine}")
        first_error = None
        for result in classifier.run(*opened):
            sink.write(result)
            if result.prediction:
                advance(f"version {result.prediction.version}", 1)
            else:
                first_error = first_error or f"{result.file}: {result.error}"
                advance("unreadable", 1)
        summary = classifier.summary()
        if not summary.frames:
            sink.discard()
            raise InputError(f"no frame could be read. {first_error or 'The video is empty'}")
    console.print(_describe(summary))
    if first_error:
        console.print(f"{summary.unreadable} unreadable, the first {first_error}", style="yellow")


def _describe(summary: "Summary") -> str:
    return (
        f"{summary.frames} frames in {summary.seconds:.1f} s: "
        f"{summary.frames_per_second:.1f} frames/s, "
        f"latency p50 {summary.latency_p50_ms:.1f} ms, p99 {summary.latency_p99_ms:.1f} ms\n"
        f"{summary.admitted} frames admitted; the guard published {summary.updates} updates, "
        f"held {summary.holds} times and rolled back {summary.rollbacks} times"
    )
