"""acclimate export"""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from acclimate.cli.console import console
from acclimate.errors import InputError
from acclimate.export.defaults import DEFAULT_PRUNE_RATIO


def export(
    model: Annotated[str, Argument(help="A timm name, torchvision/NAME, or a bundle.")],
    output: Annotated[
        Path,
        Option("--output", "-o", help="The bundle's folder, or a .onnx, .pt or .safetensors file."),
    ],
    state: Annotated[Path | None, Option(help="A state that `run` saved, to bake in.")] = None,
    checkpoint: Annotated[
        Path | None, Option(help="Your own weights for that architecture.")
    ] = None,
    class_names: Annotated[
        Path | None,
        Option(help="The names in class order, or with indices: text, CSV, JSON or YAML."),
    ] = None,
    prune_ratio: Annotated[
        float | None,
        Option(help=f"The share of filters that ODP prunes; {DEFAULT_PRUNE_RATIO} if unset."),
    ] = None,
) -> None:
    """Turn a classifier into a bundle, or bake a saved state into a model."""
    is_bundle = Path(model).is_dir()
    if is_bundle and (class_names or prune_ratio is not None):
        raise InputError("--class-names and --prune-ratio go with a model's name, not a bundle")
    with console.status("Exporting"), tempfile.TemporaryDirectory() as scratch:
        from acclimate.bundle.folder import Bundle
        from acclimate.export.baking import FILE_SUFFIXES, bake_state
        from acclimate.export.exporter import describe_preprocessing, export_bundle

        bakes = is_bundle or state or output.suffix.lower() in FILE_SUFFIXES
        bundle = (
            Bundle(model)
            if is_bundle
            else export_bundle(
                model,
                Path(scratch, "bundle") if bakes else output,
                checkpoint=checkpoint,
                class_names=class_names,
                prune_ratio=DEFAULT_PRUNE_RATIO if prune_ratio is None else prune_ratio,
            )
        )
        if bakes:
            bake_state(bundle, state, output, checkpoint=checkpoint)
    manifest = bundle.manifest
    if is_bundle:  # otherwise the export has logged it
        console.print(describe_preprocessing(manifest.preprocessing))
    console.print(
        f"Wrote {output}: {len(manifest.class_names)} classes, {len(manifest.norms)} norm layers."
    )
