"""All the graphs that one module gives."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import nn

from acclimate.bundle.manifest import FEATURES, LOGITS, Fold, NormLayer, Preprocessing
from acclimate.bundle.norm_state import tensor_names
from acclimate.errors import ModelError, first_line
from acclimate.export import pruning
from acclimate.export.folding import fold_batch_norms
from acclimate.export.head import with_features
from acclimate.export.logits import ModelOutput, ending_in_logits
from acclimate.export.norms import find_norms, place_norms
from acclimate.export.runner import Shapes, shapes_of
from acclimate.export.serving_graphs import odp_graph, with_frames_input
from acclimate.export.tracing import trace
from acclimate.graph.operators.support import why_unsupported
from acclimate.graph.structure import Array, Graph


class PruningError(ModelError):
    """The model is exported without a pruned one."""


@dataclass(frozen=True)
class PrunedModel:
    features: Graph  # frames to z
    masked: Graph  # frames to z′
    compact: Graph  # frames to z′ with less work
    head: Array

    def odp_graph(self) -> Graph:
        return odp_graph(self.features, self.compact, self.head)


@dataclass(frozen=True)
class Networks:
    norms: Sequence[NormLayer]
    folds: list[Fold]
    trainable: Graph  # frames to logits, BatchNorm in place
    unfolded: Graph  # the same, and to z if the head is linear
    folded: Graph  # the same as `unfolded`, BatchNorm folded
    pruned: PrunedModel | None = None
    why_no_pruned_model: str | None = None
    why_no_learning: str | None = None
    module_returns: ModelOutput = "logits"

    def without_pruned_model(self, reason: str) -> "Networks":
        return replace(self, pruned=None, why_no_pruned_model=reason)


def derive_networks(
    module: nn.Module, preprocessing: Preprocessing, prune_ratio: float
) -> Networks:
    """`module` is a private copy, in evaluation mode."""
    norms = find_norms(module)
    traced = trace(module, preprocessing.size_hw, tensor_names(norms))
    traced, shapes, returns = ending_in_logits(traced)
    trainable = with_frames_input(traced, preprocessing)
    networks = networks_of(trainable, place_norms(norms, trainable, shapes), prune_ratio, shapes)
    return replace(networks, module_returns=returns)


def networks_of(
    trainable: Graph, norms: Sequence[NormLayer], prune_ratio: float, shapes: Shapes | None = None
) -> Networks:
    shapes = shapes or shapes_of(trainable)
    unfolded, head = with_features(trainable, shapes) or (trainable, None)
    folded, folds = fold_batch_norms(unfolded, norms, shapes)
    networks = Networks(norms, folds, trainable, unfolded, folded)
    if reason := why_unsupported(trainable, [LOGITS]):
        networks = replace(networks, why_no_learning=reason)
        return networks.without_pruned_model(f"only learning uses one, and {reason}")
    if head is None:
        return networks.without_pruned_model(
            "the ODP score needs a head that is a linear layer or a 1x1 convolution"
        )
    try:
        with as_pruning_error("pruning failed"):
            return replace(networks, pruned=_prune(folded, folds, head, prune_ratio))
    except PruningError as error:
        return networks.without_pruned_model(str(error))


@contextmanager
def as_pruning_error(what: str) -> Iterator[None]:
    """Serving needs no pruned model, so no failure in making one may stop an export."""
    try:
        yield
    except Exception as error:
        raise PruningError(f"{what}: {first_line(error)}") from error


def _prune(folded: Graph, folds: Sequence[Fold], head: Array, ratio: float) -> PrunedModel:
    features = replace(folded, outputs=[p for p in folded.outputs if p.name == FEATURES]).trimmed()
    shapes = shapes_of(features)
    unfolded = {fold.folded_weight: folded.constants[fold.weight] for fold in folds}
    kept = pruning.choose_filters(features, shapes, ratio, unfolded)
    masked = pruning.mask(features, kept)
    return PrunedModel(features, masked, pruning.compact(masked, shapes, kept), head)
