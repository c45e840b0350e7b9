"""Reads a user's checkpoint, and loads it into an architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from acclimate.errors import ModelError, first_line

# Where training scripts keep the weights, the averaged ones first, and how they prefix them.
_CHECKPOINT_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("_orig_mod.", "module.", "_orig_mod.", "model.")
# The heads of Inception v3 and GoogLeNet that only training uses.
_AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            content = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ModelError(f"can't read the checkpoint {path}: {first_line(error)}") from error
    except Exception as error:  # the unpickler fails in many ways
        raise ModelError(
            f"{path} is damaged, or holds Python objects that only unsafe loading could rebuild. "
            "Save the weights alone: torch.save(model.state_dict(), path)"
        ) from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in _CHECKPOINT_KEYS if content.get(key)), content)
    if not isinstance(content, Mapping) or not all(map(torch.is_tensor, content.values())):
        raise ModelError(f"{path} has no state dict at its top or under {_CHECKPOINT_KEYS}")
    # PyTorch's AveragedModel adds a counter of its own.
    weights = {name: value for name, value in content.items() if name != "n_averaged"}
    for prefix in _WRAPPER_PREFIXES:
        if all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): value for name, value in weights.items()}
    return weights


def has_auxiliary_heads(weights: Mapping[str, Tensor]) -> bool:
    return any(name.startswith(_AUXILIARY_HEADS) for name in weights)


def other_class_count(module: nn.Module, weights: Mapping[str, Tensor]) -> int | None:
    """A fine-tuned checkpoint differs from its architecture's default in the head's row count."""
    for name, default in reversed(module.state_dict().items()):
        shape = weights.get(name, default).shape
        differs = len(shape) > 1 and shape[1:] == default.shape[1:] and shape != default.shape
        if differs and not name.startswith(_AUXILIARY_HEADS):
            return int(shape[0])
    return None


def load_weights(module: nn.Module, weights: Mapping[str, Tensor]) -> None:
    # Fine-tuning often replaces the main head, and leaves the others their old class count.
    for name, layer in list(module.named_modules()):
        weight = weights.get(f"{name}.weight")
        if (
            name.startswith(_AUXILIARY_HEADS)
            and isinstance(layer, nn.Linear)
            and weight is not None
        ):
            module.set_submodule(name, nn.Linear(layer.in_features, len(weight)))
    # A module's own state dict carries its layers' versions, without which MNASNet won't load.
    state = module.state_dict()
    counters = {name: value for name, value in state.items() if "num_batches_tracked" in name}
    state.clear()
    state.update({**counters, **weights})
    module.load_state_dict(state)
