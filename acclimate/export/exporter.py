"""`export_bundle`: a model in, a checked bundle out."""

import copy
import logging
import os
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import nn

from acclimate.bundle.folder import Bundle, is_replaceable, write_bundle
from acclimate.bundle.manifest import ODP_DEGREES, Manifest, Preprocessing
from acclimate.bundle.norm_state import NormState, tensor_names
from acclimate.bundle.reference import Reference, probe_frames
from acclimate.errors import EngineError, InputError, ModelError, first_line
from acclimate.export.class_names import ClassNames, ordered_class_names
from acclimate.export.defaults import DEFAULT_PRUNE_RATIO
from acclimate.export.loading import LoadedModel, load_model, other_library_hint, timm_model
from acclimate.export.networks import Networks, PruningError, as_pruning_error, derive_networks
from acclimate.export.references import logits_behind, make_reference, module_logits
from acclimate.export.runner import Runner
from acclimate.export.serving_graphs import classifier_graph, odp_graph
from acclimate.export.verification import report_missing_parts, verify
from acclimate.files import replacing_folder
from acclimate.graph.structure import Array
from acclimate.runtime.engines.self_check import check_outputs

# ONNX is a protobuf message, and those end at 2 GB.
MAX_PARAMETERS = 500_000_000

_log = logging.getLogger(__name__)


def export_bundle(
    model: str | nn.Module,
    output: str | os.PathLike[str],
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    class_names: ClassNames | None = None,
    preprocessing: Preprocessing | None = None,
    prune_ratio: float = DEFAULT_PRUNE_RATIO,
) -> Bundle:
    """Write a bundle to the folder `output`, once it has been checked against PyTorch.

    `model` is a timm or torchvision name, or a module that maps normalized RGB pictures to
    logits or their softmax; the module is not changed. `class_names` is a list, a dict between
    names and indices, an enum or a file. A module that is not from timm needs its `preprocessing`.
    """
    output = Path(output)
    check_replaceable(output)
    if not 0 < prune_ratio < 1:
        raise InputError(f"the prune ratio must lie between 0 and 1, not {prune_ratio}")
    # Building and tracing a model draw random numbers, which are the caller's.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        if isinstance(model, str):
            loaded = load_model(model, checkpoint)
        elif checkpoint is None:
            loaded = _private_copy(model, preprocessing)
        else:
            raise InputError(
                "a checkpoint goes with a model name; load it into the module yourself"
            )
        if preprocessing is None:
            _report_preprocessing(model, loaded, checkpoint is not None)
        module, preprocessing = loaded.module.eval(), preprocessing or loaded.preprocessing
        if sum(parameter.numel() for parameter in module.parameters()) > MAX_PARAMETERS:
            raise ModelError(f"the model has more than {MAX_PARAMETERS:,} parameters")
        frames = probe_frames(preprocessing.size_hw)
        source_output = module_logits(module, frames, preprocessing)
        class_count = source_output.shape[1]
        if class_names is None:
            class_names = loaded.class_names or range(class_count)
        names = ordered_class_names(class_names, class_count)
        networks = derive_networks(module, preprocessing, prune_ratio)

        def own_logits(state: NormState, graph_logits: Array) -> Array:
            output = (
                module_logits(module, frames, preprocessing, state.tensors)
                if state.version
                else source_output
            )
            return logits_behind(output, networks.module_returns, graph_logits)

        reference = make_reference(networks, frames, own_logits)
    manifest = Manifest(
        model=model if isinstance(model, str) else type(model).__name__,
        library=loaded.library,
        tag=loaded.tag,
        preprocessing=preprocessing,
        class_names=names,
        class_ids=loaded.class_ids,
        norms=tuple(networks.norms),
        folds=tuple(networks.folds),
        prune_ratio=prune_ratio,
    )
    publish(output, manifest, networks, reference)
    return Bundle(output)


def describe_preprocessing(preprocessing: Preprocessing) -> str:
    return (
        f"Pictures are resized to {preprocessing.resize_hw} ({preprocessing.interpolation}), "
        f"cropped to {preprocessing.size_hw} and normalized by mean {preprocessing.mean} "
        f"and std {preprocessing.std}."
    )


def _report_preprocessing(model: str | nn.Module, loaded: LoadedModel, checkpoint: bool) -> None:
    source = f"{loaded.library}, tag {loaded.tag}" if loaded.tag else f"{loaded.library}, no tag"
    text = f"The preprocessing is from {source}. {describe_preprocessing(loaded.preprocessing)}"
    level = logging.INFO
    if checkpoint and isinstance(model, str):
        # A checkpoint doesn't say how it was trained, so without a tag this is only a default.
        if "." not in model:
            level = logging.WARNING
            text += f" If yours was another, name its tag: {model}.TAG."
        text += f" {other_library_hint(model, loaded.library)}"
    _log.log(level, "%s", text.strip())


def check_replaceable(output: Path) -> None:
    if not is_replaceable(output):
        raise InputError(f"{output} exists and holds more than a bundle, so it is left alone")


@torch.no_grad()
def publish(output: Path, manifest: Manifest, networks: Networks, reference: Reference) -> None:
    """The bundle takes the place of `output` only once it has passed its checks."""
    try:
        with as_pruning_error("the masked network failed"):
            degrees = odp_reference(networks, reference.frames)
        with replacing_folder(output) as staging:
            write_networks(staging, manifest, networks, replace(reference, odp_degrees=degrees))
            verify(bundle := Bundle(staging))
    except PruningError as error:
        publish(output, manifest, networks.without_pruned_model(str(error)), reference)
    except OSError as error:
        raise InputError(f"can't write {output}: {first_line(error)}") from error
    else:
        report_missing_parts(bundle.manifest)


@torch.no_grad()
def source_module(bundle: Bundle, checkpoint: str | os.PathLike[str] | None = None) -> nn.Module:
    """A bundle holds no Python model, so one is loaded by name, and shown to be the same."""
    manifest, reference = bundle.manifest, bundle.reference
    module = load_model(manifest.model, checkpoint).module.eval()
    logits = module_logits(module, reference.frames, manifest.preprocessing)
    try:
        check_outputs("its logits", logits, reference.logits)
    except EngineError as error:
        raise ModelError(f"{manifest.model} has other weights than the bundle") from error
    return module


def _private_copy(module: nn.Module, preprocessing: Preprocessing | None) -> LoadedModel:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    if preprocessing is None and not hasattr(module, "pretrained_cfg"):
        raise InputError(
            "the module doesn't say how its pictures are prepared: pass preprocessing="
            "acclimate.Preprocessing(...), whose defaults are ImageNet's"
        )
    module = copy.deepcopy(module).to("cpu", torch.float32)
    return timm_model(module) if preprocessing is None else LoadedModel(module, preprocessing)


def odp_reference(networks: Networks, frames: Array) -> Array | None:
    """From the masked network, which the compact one must match."""
    if not (pruned := networks.pruned):
        return None
    graph = odp_graph(pruned.features, pruned.masked, pruned.head)
    return Runner(graph).run(frames, [ODP_DEGREES])[0]


def write_networks(
    folder: Path, manifest: Manifest, networks: Networks, reference: Reference
) -> None:
    manifest = msgspec.structs.replace(
        manifest,
        why_no_pruned_model=networks.why_no_pruned_model,
        why_no_learning=networks.why_no_learning,
    )
    graphs = {"trainable": networks.trainable, "classifier": classifier_graph(networks.folded)}
    constants = networks.folded.constants
    if networks.pruned:
        graphs["odp"] = networks.pruned.odp_graph()
        constants = constants | graphs["odp"].constants
    required = {
        *tensor_names(manifest.norms),
        *(n for f in manifest.folds for n in (f.weight, f.bias)),
    }
    derived = manifest.folded_names
    weights = {
        name: value
        for name, value in constants.items()
        if name in required
        or (name not in derived and value.dtype == np.float32 and value.size > 16)
    }
    write_bundle(folder, manifest, graphs, weights, reference)
