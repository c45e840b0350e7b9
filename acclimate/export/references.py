"""Computes the outputs that the self-check holds every engine to."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from acclimate.bundle.manifest import FEATURES, LOGITS, Preprocessing
from acclimate.bundle.norm_state import NormState, engine_weights, tensor_names
from acclimate.bundle.reference import Reference
from acclimate.errors import EngineError, ModelError, first_line
from acclimate.export.logits import ModelOutput
from acclimate.export.networks import Networks
from acclimate.export.runner import Runner
from acclimate.graph.structure import Array
from acclimate.runtime.engines.self_check import TOLERANCES, check_outputs, relative_difference

# From a norm state, and the graph's logits with it, to the model's own.
OwnLogits = Callable[[NormState, Array], Array]

# Smaller probabilities are lost in FP32.
_LOWEST_LOG_PROBABILITY = -60
_FIRST_SPREAD, _WIDEST_SPREAD = 0.05, 1.0
# The perturbed state should move the features by this share of their norm.
_WANTED_CHANGE = 0.2
# Half is left over, as a GPU rounds in other places than the simulation.
_FP16_TOLERANCE = TOLERANCES["fp16"] / 2

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Trial:
    state: NormState
    outputs: dict[str, Array]
    change: float = 0.0  # from the source's outputs, as a share of their norm


def make_reference(networks: Networks, frames: Array, own_logits: OwnLogits | None) -> Reference:
    """Without ODP scores. With no `own_logits`, the unfolded graph is the model."""
    graph = networks.unfolded
    runner, names = Runner(graph), [port.name for port in graph.outputs]

    def outputs_with(state: NormState) -> dict[str, Array]:
        runner.refresh(state.tensors)
        return dict(zip(names, runner.run(frames, names), strict=True))

    def logits_of(trial: _Trial) -> Array:
        logits = trial.outputs[LOGITS]
        return own_logits(trial.state, logits) if own_logits else logits

    state = NormState(0, {name: graph.constants[name] for name in tensor_names(networks.norms)})
    source = _Trial(state, outputs_with(state))
    first, *wider = _widening_trials(source, outputs_with)
    perturbed = next((t for t in reversed(wider) if _fits_fp16(networks, frames, t)), first)
    if perturbed.change < TOLERANCES["fp16"]:
        _log.warning(
            "The self-check is weak for this model: its perturbed norm state moves the outputs "
            "by only %.1f%%",
            100 * perturbed.change,
        )
    return Reference(
        frames=frames,
        logits=logits_of(source),
        perturbed_state=perturbed.state,
        perturbed_logits=logits_of(perturbed),
        features=source.outputs.get(FEATURES),
        perturbed_features=perturbed.outputs.get(FEATURES),
    )


def _widening_trials(
    source: _Trial, outputs_with: Callable[[NormState], dict[str, Array]]
) -> Iterator[_Trial]:
    """Ever more perturbed states, until one moves the features enough, or else the logits."""
    name = FEATURES if FEATURES in source.outputs else LOGITS
    before, spread = source.outputs[name], _FIRST_SPREAD
    while True:
        state = source.state.perturbed(seed=0, spread=spread)
        outputs = outputs_with(state)
        change = float(np.linalg.norm(outputs[name] - before) / (np.linalg.norm(before) + 1e-12))
        yield _Trial(state, outputs, change)
        if not change < 0.9 * _WANTED_CHANGE or spread == _WIDEST_SPREAD:  # NaN stops it too
            return
        # The change grows about in proportion to the spread.
        spread = min(spread * _WANTED_CHANGE / max(change, _WANTED_CHANGE / 3), _WIDEST_SPREAD)


def _fits_fp16(networks: Networks, frames: Array, trial: _Trial) -> bool:
    """Never if its outputs aren't finite."""
    graph = networks.folded
    weights = engine_weights(networks.norms, networks.folds, graph.constants, trial.state.tensors)
    rounded = Runner(graph.with_constants(weights), as_fp16=True).run(frames, list(trial.outputs))
    return all(
        relative_difference(actual, expected) <= _FP16_TOLERANCE
        for actual, expected in zip(rounded, trial.outputs.values(), strict=True)
    )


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


def logits_behind(output: Array, returns: ModelOutput, graph_logits: Array) -> Array:
    """A softmax hides the module's logits. The graph's stand in, if their softmax is the same."""
    if returns == "logits":
        return output
    own = torch.tensor(output).log() if returns == "probabilities" else torch.tensor(output)
    actual, expected = (
        log_p.clamp(min=_LOWEST_LOG_PROBABILITY).numpy()
        for log_p in (torch.tensor(graph_logits).log_softmax(1), own)
    )
    with as_a_mismatch():
        check_outputs("its log-probabilities", actual, expected)
    return graph_logits


@contextmanager
def as_a_mismatch() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise ModelError(f"the export doesn't match the model: {error}") from error
