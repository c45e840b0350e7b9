"""Makes a saved state part of a model, for this runtime or another."""

import io
import logging
import os
from dataclasses import replace
from pathlib import Path

import msgspec
import onnx.helper
import safetensors.torch
import torch

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import LOGITS, PIXELS
from acclimate.bundle.norm_state import NormState
from acclimate.bundle.saved_state import SUFFIX, read_state
from acclimate.errors import InputError, ModelError, StateError, first_line
from acclimate.export.exporter import check_replaceable, publish, source_module
from acclimate.export.networks import networks_of
from acclimate.export.references import make_reference
from acclimate.files import replace_file
from acclimate.graph.structure import Port

STATE_DICT_SUFFIXES = (".pt", ".pth", ".safetensors")
FILE_SUFFIXES = (".onnx", *STATE_DICT_SUFFIXES)

_log = logging.getLogger(__name__)


def bake_state(
    bundle: Bundle | str | os.PathLike[str],
    state: str | os.PathLike[str] | None,
    output: str | os.PathLike[str],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
) -> None:
    """The ending of `output` chooses: `.onnx`, a state dict's, or none of those for a bundle.

    `state` is a saved state, a folder that holds only one, or None for the source model.
    A state dict needs the PyTorch model again, and so the `checkpoint` that the bundle came from.
    """
    bundle, output = bundle if isinstance(bundle, Bundle) else Bundle(bundle), Path(output)
    state_file = None if state is None else _state_file(Path(state))
    inputs = filter(None, (state_file, checkpoint, bundle.path, *bundle.path.iterdir()))
    if output.exists() and any(Path(i).exists() and output.samefile(i) for i in inputs):
        raise InputError(f"{output} is what the export reads: write to another place")
    baked = read_state(state_file, bundle) if state_file else bundle.source_state
    suffix = output.suffix.lower()
    try:
        if suffix == ".onnx":
            replace_file(output, _plain_onnx(bundle, baked))
        elif suffix in STATE_DICT_SUFFIXES:
            replace_file(output, _state_dict(bundle, baked, checkpoint, suffix))
        else:
            _write_bundle(bundle, baked, output)
    except OSError as error:
        raise InputError(f"can't write {output}: {first_line(error)}") from error


def _state_file(path: Path) -> Path:
    files = sorted(path.glob(f"*{SUFFIX}")) if path.is_dir() else [path]
    if len(files) != 1:
        names = "".join(f"\n  {file}" for file in files[:20])
        raise StateError(f"{path} holds {len(files)} states, and one must be named{names}")
    return files[0]


def _plain_onnx(bundle: Bundle, state: NormState) -> bytes:
    """From normalized pixels to logits, as PyTorch's own export would give."""
    graph = bundle.graph("classifier").with_constants(bundle.engine_weights(state))
    preparation, manifest = graph.upstream([PIXELS]), bundle.manifest
    model = (
        replace(
            graph,
            input=Port(PIXELS, "float32", (3, *manifest.preprocessing.size_hw)),
            outputs=[port for port in graph.outputs if port.name == LOGITS],
            nodes=[node for node in graph.nodes if node not in preparation],
        )
        .trimmed()
        .to_onnx()
    )
    facts = {"preprocessing": manifest.preprocessing, "class_names": manifest.class_names}
    onnx.helper.set_model_props(
        model, {k: msgspec.json.encode(v).decode() for k, v in facts.items()}
    )
    return bytes(model.SerializeToString())


def _state_dict(
    bundle: Bundle, state: NormState, checkpoint: str | os.PathLike[str] | None, suffix: str
) -> bytes:
    try:
        weights = source_module(bundle, checkpoint).state_dict()
    except ModelError as error:
        raise ModelError(
            f"a state dict needs the bundle's own model, by name or with its --checkpoint: {error}"
        ) from error
    if missing := state.tensors.keys() - weights.keys():
        raise ModelError(f"the PyTorch model has no {min(missing)}: export to ONNX or a bundle")
    weights |= {name: torch.tensor(value) for name, value in state.tensors.items()}
    if suffix == ".safetensors":
        return safetensors.torch.save({n: t.clone().contiguous() for n, t in weights.items()})
    torch.save(weights, file := io.BytesIO())
    return file.getvalue()


def _write_bundle(bundle: Bundle, state: NormState, output: Path) -> None:
    check_replaceable(output)
    if bundle.manifest.calibration:
        _log.warning("The calibration was the old model's, and is left out: calibrate %s", output)
    trainable = bundle.graph("trainable").with_constants(state.tensors)
    networks = networks_of(trainable, bundle.manifest.norms, bundle.manifest.prune_ratio)
    manifest = msgspec.structs.replace(
        bundle.manifest, calibration=None, folds=tuple(networks.folds)
    )
    publish(output, manifest, networks, make_reference(networks, bundle.reference.frames, None))
