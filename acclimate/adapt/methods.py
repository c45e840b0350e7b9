"""Each method is a recipe: a gate, a buffer, a loss and a step rule."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Literal

from acclimate.errors import InputError

if TYPE_CHECKING:  # --help lists the methods, and shouldn't wait for ONNX
    from acclimate.bundle.manifest import Manifest

MAX_BUFFER_SIZE = 1024
# In the background, a whole round may wait in memory for the gate.
MAX_ROUND_FRAMES = 4096


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: str = ""  # its name in METHODS

    # The gate. None switches a test off.
    min_confidence: float | None = None
    min_familiarity: float | None = None  # a calibrated bundle's, in the place of the last
    max_odp_degrees: float | None = None
    max_entropy: float | None = None

    # A balanced buffer keeps its frames from update to update; a recent one is emptied by each.
    buffer: Literal["balanced", "recent"] = "recent"
    buffer_size: int = 64
    update_every: int = 64

    # The loss, averaged over the buffer's frames with entropy under the margin.
    loss: Literal["entropy", "information", "weighted-entropy", "pseudo-label", "sparse-cl"] = (
        "entropy"
    )
    entropy_margin: float | None = None
    max_similarity: float | None = None  # the cosine of a prediction to the running mean one
    top_weight: float = 1.0  # sparse-CL's α
    skipped_classes: int = 0  # k-NL's s
    negative_classes: int = 0  # k-NL's k

    step: Literal["statistics-only", "plain", "sharpness-aware", "flatem"]
    radius: float = 0.05  # ρ, or FlatEM's ρ0
    first_order_radius: float = 0.2  # ρ1
    zeroth_order_share: float = 0.3  # λ
    projection_weight: float = 0.05  # γ
    source_pull: float = 0.0  # λr

    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: float
    train_last_stage: bool = False
    # At 1, the engine serves the last batch's statistics: as near as it gets to the current one's.
    statistics_momentum: float = 1.0
    reset_below_entropy: float | None = None
    # Its steps are sized to each layer, shorten over time, and begin with a pull toward the source.
    decays: bool = False

    guarded: bool = True
    budget: float = 0.15  # the sidecar's share of the time, under `auto`


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    """Changes to a method's published settings. One that the method lacks is an error."""

    guard: bool = True
    budget: float | None = None
    odp: bool = True
    confidence_gate: bool = True
    first_order: bool = True
    regularizer: bool = True
    knl: bool = True
    learning_rate: float | None = None
    alpha: float | None = None
    buffer_size: int | None = None
    update_every: int | None = None


def _auto(model: Manifest) -> Recipe:
    # Without BatchNorm the steps must be long, and a loss that spreads a batch over the classes
    # would then ruin a stream in which a class comes twice in a row.
    loss = (
        Recipe(loss="information", step="plain", learning_rate=1.5e-3)
        if model.has_norm("batch")
        else replace(_sparse_cl(model), step="plain", learning_rate=5e-3, reset_below_entropy=None)
    )
    return replace(
        loss,
        min_familiarity=model.calibration.gates.min_score if model.calibration else None,
        buffer_size=16,
        update_every=16,
        optimizer="adam",
        decays=True,
    )


def _sotta(model: Manifest) -> Recipe:
    return Recipe(
        min_confidence=None if model.calibration else 0.33,
        min_familiarity=model.calibration.gates.min_score if model.calibration else None,
        buffer="balanced",
        step="sharpness-aware",
        optimizer="adam",
        learning_rate=1e-3,
        train_last_stage=True,
        statistics_momentum=0.2,
    )


def _motta(model: Manifest) -> Recipe:
    return replace(
        _sotta(model),
        max_odp_degrees=model.calibration.gates.max_odp_degrees if model.calibration else 17,
        step="flatem",
        radius=0.01,
        source_pull=0.1,
        learning_rate=2.5e-4,
        train_last_stage=False,
    )


def _tent(_: Manifest) -> Recipe:
    return Recipe(step="plain", learning_rate=2.5e-4, train_last_stage=True)


def _pl(model: Manifest) -> Recipe:
    return replace(_tent(model), loss="pseudo-label")


def _bn_stats(model: Manifest) -> Recipe:
    if not model.has_norm("batch"):
        raise InputError(
            f"bn-stats changes only BatchNorm's statistics, and {model.model} has none"
        )
    return replace(_tent(model), step="statistics-only")


def _with_entropy_margin(recipe: Recipe, model: Manifest) -> Recipe:
    margin = 0.4 * math.log(len(model.class_names))
    # Without BatchNorm a frame past the margin adds nothing, and the engine has its entropy.
    max_entropy = None if model.has_norm("batch") else margin
    return replace(recipe, entropy_margin=margin, max_entropy=max_entropy)


def _eta(model: Manifest) -> Recipe:
    recipe = replace(_tent(model), loss="weighted-entropy", max_similarity=0.05)
    return _with_entropy_margin(recipe, model)


def _sar(model: Manifest) -> Recipe:
    rate = 1e-3 if model.has_norm("layer") else 2.5e-4
    recipe = Recipe(step="sharpness-aware", learning_rate=rate, reset_below_entropy=0.2)
    return _with_entropy_margin(recipe, model)


def _sparse_cl(model: Manifest) -> Recipe:
    sar, runners_up = _sar(model), len(model.class_names) - 1
    skipped = min(5, runners_up // 2)
    negatives = min(5, runners_up - skipped)
    return replace(
        sar,
        loss="sparse-cl",
        # This α makes the loss blind to a shift of all logits.
        top_weight=negatives / (negatives + 1),
        skipped_classes=skipped,
        negative_classes=negatives,
        # Tuned on ViT-Tiny. The other is a cautious guess: six times SAR's.
        learning_rate=0.02 if model.has_norm("layer") else 1.5e-3,
    )


METHODS: dict[str, Callable[[Manifest], Recipe] | None] = {
    "auto": _auto,
    "none": None,
    "motta": _motta,
    "sparse-cl": _sparse_cl,
    "sar": _sar,
    "sotta": _sotta,
    "tent": _tent,
    "eta": _eta,
    "pl": _pl,
    "bn-stats": _bn_stats,
}

_PUBLISHED = tuple(name for name in METHODS if name not in ("auto", "none"))
_LEARNING = tuple(name for name in METHODS if name not in ("none", "bn-stats"))

_METHODS_WITH_OPTION = {
    "guard": ("auto", *_PUBLISHED),
    "budget": ("auto",),
    "odp": ("motta",),
    "confidence_gate": ("auto", "motta", "sotta"),
    "first_order": ("motta",),
    "regularizer": ("motta",),
    "knl": ("sparse-cl",),
    "learning_rate": _LEARNING,
    "alpha": ("sparse-cl",),
    "buffer_size": _PUBLISHED,
    "update_every": _PUBLISHED,
}
_LIMITS = {
    "learning_rate": math.inf,
    "alpha": 1,
    "budget": 1,
    "buffer_size": MAX_BUFFER_SIZE,
    "update_every": MAX_ROUND_FRAMES,
}


def check_method(method: str, options: MethodOptions) -> None:
    """Needs no model, so that a mistake is reported before a download or an export."""
    if method not in METHODS:
        raise InputError(f"unknown method '{method}'; choose from {', '.join(METHODS)}")
    for field in fields(options):
        name, words = field.name, field.name.replace("_", " ")
        if (value := getattr(options, name)) == field.default:
            continue
        if method not in _METHODS_WITH_OPTION[name]:
            raise InputError(f"the method {method} has no {words} option")
        if name in _LIMITS and not (0 < value <= _LIMITS[name] and math.isfinite(value)):
            limit = "" if _LIMITS[name] == math.inf else f" of at most {_LIMITS[name]}"
            raise InputError(f"{words} must be a positive number{limit}, not {value}")


def recipe_for(method: str, model: Manifest, options: MethodOptions) -> Recipe | None:
    """None for the frozen model."""
    check_method(method, options)
    if (build := METHODS[method]) is None:
        return None
    if options.buffer_size == 1 and model.has_norm("batch"):
        raise InputError("BatchNorm's statistics need a buffer of 2 frames or more")
    return _with_options(replace(build(model), method=method), options)


def _with_options(recipe: Recipe, options: MethodOptions) -> Recipe:
    if not options.confidence_gate:
        recipe = replace(recipe, min_confidence=None, min_familiarity=None)
    if not options.knl:
        recipe = replace(recipe, negative_classes=0, top_weight=1.0)
    rate = recipe.learning_rate
    if options.buffer_size and recipe.optimizer == "sgd":
        # SGD's rates are for 64 frames. A smaller buffer takes more steps, so each is shorter.
        rate *= min(1, options.buffer_size / 64)
    return replace(
        recipe,
        guarded=options.guard,
        budget=options.budget or recipe.budget,
        max_odp_degrees=recipe.max_odp_degrees if options.odp else None,
        zeroth_order_share=recipe.zeroth_order_share if options.first_order else 1.0,
        source_pull=recipe.source_pull if options.regularizer else 0.0,
        learning_rate=options.learning_rate or rate,
        top_weight=options.alpha or recipe.top_weight,
        buffer_size=options.buffer_size or recipe.buffer_size,
        update_every=options.update_every or options.buffer_size or recipe.update_every,
    )
