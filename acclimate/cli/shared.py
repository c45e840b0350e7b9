"""What several commands share."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option


def hardware(help: str) -> Any:
    return Option(help=help, rich_help_panel="Hardware", show_default=False)


Engine = Annotated[
    str | None,
    hardware("tensorrt, pytorch, onnxruntime-cuda or onnxruntime; the fastest here if unset."),
]
Precision = Annotated[
    str | None, hardware("fp32, fp16 or int8. If unset, a calibrated int8, or else fp16 on a GPU.")
]
Ray = Annotated[str | None, hardware("Spread the work over the Ray cluster at this address.")]
RegionsFile = Annotated[
    Path | None,
    Option("--regions", help="A YAML or JSON file of regions, each classified by itself."),
]
BatchSize = Annotated[int | None, hardware("Frames served at once; 8, or 128 on a GPU, if unset.")]


def until_stopped() -> suppress:
    """For work without an end of its own, Ctrl-C, SIGTERM and SIGHUP are the usual way out."""
    return suppress(KeyboardInterrupt, SystemExit)
