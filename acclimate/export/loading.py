"""Builds a timm or torchvision model by name, with the preprocessing that it was trained for."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import timm
import torchvision
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import Tensor, nn

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import ModelError, first_line
from acclimate.export.checkpoints import (
    has_auxiliary_heads,
    load_weights,
    other_class_count,
    read_checkpoint,
)

_TORCHVISION = "torchvision/"


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    preprocessing: Preprocessing
    library: str | None = None
    tag: str | None = None
    class_names: tuple[str, ...] = ()
    class_ids: tuple[str, ...] = ()


def load_model(name: str, checkpoint: str | os.PathLike[str] | None = None) -> LoadedModel:
    """With a checkpoint, the name gives only the architecture and the preprocessing."""
    is_timm = not name.startswith(_TORCHVISION) and timm.is_model(name.removeprefix("timm/"))
    build = _build_timm if is_timm else _build_torchvision
    bare_name = name.removeprefix("timm/" if is_timm else _TORCHVISION)
    if checkpoint is None:
        return build(bare_name, None)

    weights = read_checkpoint(Path(checkpoint))
    model = build(bare_name, weights)
    if class_count := other_class_count(model.module, weights):
        model = build(bare_name, weights, num_classes=class_count)
    try:
        load_weights(model.module, weights)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        hint = other_library_hint(name, model.library)
        raise ModelError(f"{checkpoint} doesn't fit {name}: {cause} {hint}".strip()) from error
    return model


def other_library_hint(name: str, library: str | None) -> str:
    """For an architecture that both libraries have, how to name the other one's."""
    architecture = name.rpartition("/")[2].partition(".")[0]
    if not timm.is_model(architecture) or architecture not in _torchvision_names():
        return ""
    other = "torchvision" if library == "timm" else "timm"
    return f"If you trained it with {other}, name the model {other}/{architecture}."


def timm_model(module: nn.Module) -> LoadedModel:
    config: Any = module.pretrained_cfg
    return LoadedModel(module, _timm_preprocessing(module), "timm", config.get("tag") or None)


def _timm_preprocessing(module: nn.Module) -> Preprocessing:
    config = resolve_model_data_config(module)
    channels, *size_hw = config["input_size"]
    if channels != 3 or config["crop_mode"] == "border":
        raise ModelError("only models of RGB pictures, cropped or squashed to size, are supported")
    return msgspec.convert(
        {
            **config,
            "size_hw": size_hw,
            "resize_hw": [max(side, math.floor(side / config["crop_pct"])) for side in size_hw],
            "keep_aspect": config["crop_mode"] != "squash",
        },
        Preprocessing,
    )


def _build_timm(name: str, checkpoint: Mapping[str, Tensor] | None, **options: Any) -> LoadedModel:
    pretrained = checkpoint is None
    try:
        module = timm.create_model(name, pretrained=pretrained, exportable=True, **options)
    except Exception as error:  # an unknown tag, or any of the hub's and the network's errors
        raise ModelError(f"can't load {name} from timm: {first_line(error)}") from error
    model = timm_model(module)
    if pretrained and (subset := infer_imagenet_subset(module)):
        info = ImageNetInfo(subset)
        names = (info.index_to_description(index) for index in range(info.num_classes()))
        return replace(model, class_names=tuple(names), class_ids=tuple(info.label_names()))
    return model


def _build_torchvision(
    name: str, checkpoint: Mapping[str, Tensor] | None, **options: Any
) -> LoadedModel:
    architecture, _, tag = name.partition(".")
    if architecture not in _torchvision_names():
        close = difflib.get_close_matches(name, [*timm.list_models(), *_torchvision_names()])
        hint = f". Did you mean {' or '.join(close)}?" if close else ""
        raise ModelError(f"{name} is not a bundle, a timm model or a torchvision model{hint}")
    choices = torchvision.models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise ModelError(f"{architecture} has no weights {tag}; choose from {', '.join(choices)}")
    if checkpoint is None:
        options["weights"] = weights
    else:
        options |= _implied_options(architecture, weights.meta["min_size"], checkpoint)
    try:
        module = torchvision.models.get_model(architecture, **options)
    except (OSError, RuntimeError) as error:
        raise ModelError(f"can't load {name} from torchvision: {first_line(error)}") from error
    transform = weights.transforms()
    preprocessing = Preprocessing(
        size_hw=(transform.crop_size[0],) * 2,
        resize_hw=(transform.resize_size[0],) * 2,
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    model = LoadedModel(module, preprocessing, "torchvision", weights.name)
    if checkpoint is not None:
        return model
    wordnet_ids = tuple(ImageNetInfo().label_names())
    return replace(model, class_names=tuple(weights.meta["categories"]), class_ids=wordnet_ids)


def _implied_options(
    architecture: str, size_hw: tuple[int, int], checkpoint: Mapping[str, Tensor]
) -> dict[str, Any]:
    """What torchvision's builders set when given `weights=`, and a fine-tuned model inherits."""
    if architecture in ("googlenet", "inception_v3"):
        auxiliary = has_auxiliary_heads(checkpoint)
        return {"transform_input": True, "aux_logits": auxiliary, "init_weights": False}
    if architecture.startswith("vit_"):
        return {"image_size": size_hw[0]}
    if architecture.startswith("maxvit_"):
        return {"input_size": size_hw}
    return {}


def _torchvision_names() -> list[str]:
    return list(torchvision.models.list_models(torchvision.models))
