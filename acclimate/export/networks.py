"""All the graphs that one module gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from acclimate.bundle.manifest import Fold, NormLayer, Preprocessing
from acclimate.bundle.norm_state import tensor_names
from acclimate.export import pruning
from acclimate.export.folding import fold_batch_norms
from acclimate.export.head import split_head
from acclimate.export.logits import ModelOutput, ending_in_logits
from acclimate.export.norms import find_norms, place_norms
from acclimate.export.serving_graphs import with_frames_input
from acclimate.export.tracing import shapes_of, trace
from acclimate.graph.structure import Array, Graph


@dataclass(frozen=True)
class Networks:
    norms: Sequence[NormLayer]
    folds: list[Fold]
    trainable: Graph  # frames to logits, BatchNorm in place
    folded: Graph  # frames to logits
    features: Graph  # frames to z
    masked: Graph  # frames to z′
    compact: Graph  # frames to z′ with less work
    head: Array
    module_returns: ModelOutput = "logits"


def derive_networks(
    module: nn.Module, preprocessing: Preprocessing, prune_ratio: float
) -> Networks:
    """`module` is a private copy, in evaluation mode."""
    norms = find_norms(module)
    traced, returns = ending_in_logits(trace(module, preprocessing.size_hw, tensor_names(norms)))
    trainable = with_frames_input(traced, preprocessing)
    placed = place_norms(norms, trainable, shapes_of(trainable))
    return replace(networks_of(trainable, placed, prune_ratio), module_returns=returns)


def networks_of(trainable: Graph, norms: Sequence[NormLayer], prune_ratio: float) -> Networks:
    folded, folds = fold_batch_norms(trainable, norms, shapes_of(trainable))
    shapes = shapes_of(folded)
    features, head = split_head(folded, shapes)
    shapes = shapes_of(features)
    unfolded = {fold.folded_weight: folded.constants[fold.weight] for fold in folds}
    kept = pruning.choose_filters(features, shapes, prune_ratio, unfolded)
    masked = pruning.mask(features, kept)
    compact = pruning.compact(masked, shapes, kept)
    return Networks(norms, folds, trainable, folded, features, masked, compact, head)
