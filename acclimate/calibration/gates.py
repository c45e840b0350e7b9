"""Thresholds from the samples and, given strays, which scores are worth having as gates."""

import logging
import math
from dataclasses import dataclass
from typing import get_args

import numpy as np

from acclimate.bench.metrics import auroc
from acclimate.bundle.calibration import Gates, StrayScore
from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import LOGITS, ODP_DEGREES
from acclimate.calibration.samples import MOST_STRAYS, run_all
from acclimate.export.networks import networks_of
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.scoring import familiarity, tempered_confidence

_PASSING_SHARE = 0.9
_PRUNE_RATIOS = (0.1, 0.3, 0.5)

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    name: str
    samples: Array
    strays: Array | None
    lower_is_better: bool = False

    @property
    def threshold(self) -> float:
        share = _PASSING_SHARE if self.lower_is_better else 1 - _PASSING_SHARE
        return float(np.quantile(self.samples, share))

    @property
    def auroc(self) -> float:
        """0.5 if there are no strays."""
        if self.strays is None:
            return 0.5
        values = np.concatenate([self.samples, self.strays]) * (-1 if self.lower_is_better else 1)
        return auroc(values, np.arange(len(values)) < len(self.samples)) or 0.0

    @property
    def beats_chance(self) -> bool:
        """By two standard errors of a useless score's AUROC."""
        if self.strays is None:
            return False
        wanted, strays = len(self.samples), len(self.strays)
        return self.auroc > 0.5 + 2 * math.sqrt((wanted + strays + 1) / (12 * wanted * strays))


@dataclass(frozen=True)
class GateChoice:
    gates: Gates
    prune_ratio: float
    scores: list[Score]
    in_use: list[str]  # by name


def choose_gates(bundle: Bundle, frames: Array, logits: Array, strays: Array | None) -> GateChoice:
    """Without strays, an earlier calibration's choice of scores stands, or else the paper's."""
    stray_logits = None if strays is None else run_all(bundle.graph("classifier"), strays, LOGITS)

    def scores(logits: Array, kind: StrayScore) -> Array:
        return familiarity(logits, tempered_confidence(logits, 1), kind)

    from_logits: dict[StrayScore, Score] = {
        kind: Score(
            kind, scores(logits, kind), None if stray_logits is None else scores(stray_logits, kind)
        )
        for kind in get_args(StrayScore)
    }
    ratio = bundle.manifest.prune_ratio
    ratios = {ratio, *(_PRUNE_RATIOS if strays is not None else ())}
    if reason := bundle.manifest.why_no_pruned_model:
        _log.info("No ODP score, as the bundle has no pruned model: %s", reason)
        ratios.clear()
    odp = {
        each: _odp_score(graph, each, frames[:MOST_STRAYS], strays)
        for each in sorted(ratios)
        if (graph := _odp_at(bundle, each))
    }
    kind: StrayScore = "confidence"
    use_logits, use_odp = True, bool(odp)
    if strays is not None:
        kind = max(from_logits, key=lambda k: from_logits[k].auroc)
        best = max(odp, key=lambda r: odp[r].auroc, default=ratio)
        use_logits, use_odp = from_logits[kind].beats_chance, use_odp and odp[best].beats_chance
        ratio = best if use_odp else ratio
    elif bundle.manifest.calibration:
        earlier = bundle.manifest.calibration.gates
        kind, use_logits = earlier.score, earlier.min_score is not None
        use_odp = use_odp and earlier.max_odp_degrees is not None
    gates = Gates(
        score=kind,
        sample_scores=tuple(np.sort(from_logits[kind].samples).tolist()),
        min_score=from_logits[kind].threshold if use_logits else None,
        max_odp_degrees=odp[ratio].threshold if use_odp else None,
    )
    in_use = [from_logits[kind].name] * use_logits + ([odp[ratio].name] if use_odp else [])
    return GateChoice(gates, ratio, [*from_logits.values(), *odp.values()], in_use)


def _odp_score(graph: Graph, ratio: float, frames: Array, strays: Array | None) -> Score:
    name = f"ODP, {ratio:.0%} pruned"
    _log.info("Scoring %s", name)
    on_strays = None if strays is None else run_all(graph, strays, ODP_DEGREES)
    return Score(name, run_all(graph, frames, ODP_DEGREES), on_strays, lower_is_better=True)


def _odp_at(bundle: Bundle, ratio: float) -> Graph | None:
    if ratio == bundle.manifest.prune_ratio:
        return bundle.graph("odp")
    networks = networks_of(bundle.graph("trainable"), bundle.manifest.norms, ratio)
    if not networks.pruned:
        _log.warning("No ODP score at a ratio of %g: %s", ratio, networks.why_no_pruned_model)
        return None
    return networks.pruned.odp_graph()
