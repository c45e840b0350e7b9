"""The only thing that adaptation changes, and how it becomes engine weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np

from acclimate.bundle.manifest import Fold, NormLayer
from acclimate.graph.structure import Array


@dataclass(frozen=True, eq=False)
class NormState:
    """Every norm layer's scale and shift, and BatchNorm's statistics. Version 0 is the source."""

    version: int
    tensors: Mapping[str, Array]

    def __post_init__(self) -> None:
        tensors = {name: np.array(value) for name, value in self.tensors.items()}
        for value in tensors.values():
            value.flags.writeable = False
        object.__setattr__(self, "tensors", MappingProxyType(tensors))

    def __reduce__(self) -> tuple[type, tuple[int, dict[str, Array]]]:
        return NormState, (self.version, dict(self.tensors))

    def perturbed(self, seed: int, spread: float = 0.05) -> "NormState":
        """A different but plausible state, for checking that a refresh reaches every weight."""
        random = np.random.default_rng(seed)
        tensors = {}
        for name, value in self.tensors.items():
            noise = random.normal(0, spread, value.shape).astype(value.dtype)
            # Scaling keeps variances positive, but would leave an all-zero tensor as it is.
            tensors[name] = value * np.exp(noise) if value.any() else noise
        return NormState(self.version + 1, tensors)


def tensor_names(norms: Iterable[NormLayer]) -> list[str]:
    return [name for layer in norms for name in layer.parameters + layer.statistics]


def engine_weights(
    norms: Sequence[NormLayer],
    folds: Iterable[Fold],
    stored: Mapping[str, Array],
    state: Mapping[str, Array],
) -> dict[str, Array]:
    """Every engine weight that depends on the norm state, by name."""
    unfolded = (layer for layer in norms if layer.kind != "batch")
    weights = {name: state[name] for name in tensor_names(unfolded)}
    layers = {layer.name: layer for layer in norms}
    for fold in folds:
        layer, weight, bias = layers[fold.norm], stored[fold.weight], stored[fold.bias]
        scale, shift, mean, variance = (state[name] for name in tensor_names([layer]))
        gain = scale / np.sqrt(variance + layer.epsilon)
        weights[fold.folded_weight] = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        weights[fold.folded_bias] = ((bias.ravel() - mean) * gain + shift).reshape(bias.shape)
    return weights
