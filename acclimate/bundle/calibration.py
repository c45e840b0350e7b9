"""What `acclimate calibrate` adds to a manifest."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from acclimate.graph.quantization import Form

# Both are computed from the logits, and are higher for a frame of a known class.
StrayScore = Literal["confidence", "log-sum-exp"]


class Gates(Struct, frozen=True, kw_only=True):
    """A threshold of None switches its gate off."""

    score: StrayScore
    sample_scores: tuple[float, ...]  # ascending
    min_score: float | None
    max_odp_degrees: float | None


class Int8Form(Struct, frozen=True, kw_only=True):
    layers: tuple[str, ...]  # those in INT8, of both graphs, named by their outputs
    tolerance: float  # for the self-check


class Int8(Struct, frozen=True, kw_only=True):
    ranges: dict[str, tuple[float, float]]
    forms: dict[Form, Int8Form]  # those that passed the check


class Calibration(Struct, frozen=True, kw_only=True):
    gates: Gates
    temperature: Annotated[float, Meta(gt=0)] = 1.0
    int8: Int8 | None = None
