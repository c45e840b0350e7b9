"""`export_bundle`: a model in, a checked bundle out."""

import copy
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from acclimate.bundle.folder import Bundle, is_replaceable, write_bundle
from acclimate.bundle.manifest import (
    DEFAULT_PRUNE_RATIO,
    LOGITS,
    ODP_DEGREES,
    Manifest,
    Preprocessing,
)
from acclimate.bundle.norm_state import NormState, tensor_names
from acclimate.bundle.reference import Reference, probe_frames
from acclimate.errors import EngineError, InputError, ModelError, first_line
from acclimate.export.class_names import ClassNames, ordered_class_names
from acclimate.export.loading import LoadedModel, load_model, other_library_hint, timm_model
from acclimate.export.networks import Networks, derive_networks
from acclimate.export.serving_graphs import classifier_graph, odp_graph
from acclimate.files import replacing_folder
from acclimate.graph.program import Program
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from acclimate.runtime.engines.self_check import check_classifier, check_odp, check_outputs

# ONNX is a protobuf message, and those end at 2 GB.
MAX_PARAMETERS = 500_000_000
# Smaller probabilities are lost in FP32.
_LOWEST_LOG_PROBABILITY = -60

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
        class_count = module_logits(module, frames, preprocessing).shape[1]
        if class_names is None:
            class_names = loaded.class_names or range(class_count)
        names = ordered_class_names(class_names, class_count)
        networks = derive_networks(module, preprocessing, prune_ratio)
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
    logits_with = partial(_reference_logits, module, networks, frames, preprocessing)
    publish(output, manifest, networks, frames, logits_with)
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
def publish(
    output: Path,
    manifest: Manifest,
    networks: Networks,
    frames: Array,
    logits_with: Callable[[Mapping[str, Array]], Array],
) -> None:
    """`logits_with` gives the model's own answers for the frames, with some tensors replaced."""
    names = tensor_names(networks.norms)
    perturbed = NormState(0, {n: networks.trainable.constants[n] for n in names}).perturbed(seed=0)
    reference = Reference(
        frames=frames,
        logits=logits_with({}),
        odp_degrees=odp_reference(networks, frames),
        perturbed_state=perturbed,
        perturbed_logits=logits_with(perturbed.tensors),
    )
    try:
        with replacing_folder(output) as staging:
            write_networks(staging, manifest, networks, reference)
            _verify(Bundle(staging))
    except OSError as error:
        raise InputError(f"can't write {output}: {first_line(error)}") from error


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


def module_logits(
    module: nn.Module,
    frames: Array,
    preprocessing: Preprocessing,
    state: Mapping[str, Array] | None = None,
) -> Array:
    pixels = (frames / 255 - preprocessing.mean) / preprocessing.std
    batch = torch.from_numpy(pixels).float().permute(0, 3, 1, 2).contiguous()
    tensors = {name: torch.tensor(value) for name, value in (state or {}).items()}
    try:
        logits = torch.func.functional_call(module, tensors, batch)
    except (RuntimeError, AssertionError) as error:
        size = tuple(batch.shape)
        raise ModelError(f"the model fails on a batch of {size}: {first_line(error)}") from error
    if not torch.is_tensor(logits) or logits.ndim != 2 or logits.shape[1] < 2:
        raise ModelError("the model must return one tensor of logits, for two classes or more")
    if not logits.isfinite().all():
        raise ModelError("the model's logits are not finite: its weights are damaged")
    return np.asarray(logits)


def graph_logits(graph: Graph, frames: Array, state: Mapping[str, Array]) -> Array:
    return Program(graph.with_constants(state), [LOGITS])(torch.tensor(frames))[0].numpy()


def _reference_logits(
    module: nn.Module,
    networks: Networks,
    frames: Array,
    preprocessing: Preprocessing,
    state: Mapping[str, Array],
) -> Array:
    """A softmax hides the module's logits. The graph's stand in, if their softmax is the same."""
    output = module_logits(module, frames, preprocessing, state)
    if networks.module_returns == "logits":
        return output
    logits, own = graph_logits(networks.trainable, frames, state), torch.tensor(output)
    own = own.log() if networks.module_returns == "probabilities" else own
    actual, expected = (
        log_p.clamp(min=_LOWEST_LOG_PROBABILITY).numpy()
        for log_p in (torch.tensor(logits).log_softmax(1), own)
    )
    with _as_a_mismatch():
        check_outputs("its log-probabilities", actual, expected)
    return logits


def odp_reference(networks: Networks, frames: Array) -> Array:
    """From the masked network, which is the definition that the compact one must meet."""
    score = Program(odp_graph(networks.features, networks.masked, networks.head), [ODP_DEGREES])
    return score(torch.tensor(frames))[0].numpy()


def write_networks(
    folder: Path, manifest: Manifest, networks: Networks, reference: Reference
) -> None:
    graphs = {
        "trainable": networks.trainable,
        "classifier": classifier_graph(networks.folded),
        "odp": odp_graph(networks.features, networks.compact, networks.head),
    }
    constants = networks.folded.constants | graphs["odp"].constants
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


def _verify(bundle: Bundle) -> None:
    """Everything that will run, from the files as written, against the user's own module."""
    reference = bundle.reference
    with _as_a_mismatch():
        with OnnxRuntimeEngine(bundle.graph("classifier")) as engine:
            check_classifier(engine, bundle)
        with OnnxRuntimeEngine(bundle.graph("odp")) as engine:
            check_odp(engine, bundle)
        logits = graph_logits(bundle.graph("trainable"), reference.frames, {})
        check_outputs("its logits in the sidecar", logits, reference.logits)


@contextmanager
def _as_a_mismatch() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise ModelError(f"the export doesn't match the model: {error}") from error
