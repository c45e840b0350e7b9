"""Options that several commands take."""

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
BatchSize = Annotated[int | None, hardware("Frames served at once; 8, or 128 on a GPU, if unset.")]
