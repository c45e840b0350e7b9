"""The schema of manifest.json. docs/bundles.md describes the format."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from acclimate.bundle.calibration import Calibration, Int8

FORMAT_VERSION = 1

# Names of the graphs' inputs and outputs.
FRAMES = "frames"
LOGITS = "logits"
CLASS_INDEX = "class_index"
CONFIDENCE = "confidence"
ENTROPY = "entropy"
ODP_DEGREES = "odp_degrees"
FEATURES = "features"  # z, the pooled input of a linear head
# Names of values inside them: the normalized picture, and the pruned model's features z′.
PIXELS = "pixels"
PRUNED_FEATURES = "pruned/features"

Side = Annotated[int, Meta(ge=1, le=4096)]
Positive = Annotated[float, Meta(gt=0)]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]


class Preprocessing(Struct, frozen=True, kw_only=True):
    """Resize, crop the centre, then normalize. The defaults are ImageNet's usual values."""

    size_hw: tuple[Side, Side] = (224, 224)
    resize_hw: tuple[Side, Side] = (256, 256)
    """The picture is scaled until it just covers this size or, if not `keep_aspect`, has it."""
    keep_aspect: bool = True
    interpolation: Interpolation = "bilinear"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    """For RGB values from 0 to 1, as is `std`."""
    std: tuple[Positive, Positive, Positive] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if any(crop > whole for crop, whole in zip(self.size_hw, self.resize_hw, strict=True)):
            raise ValueError(f"size_hw {self.size_hw} doesn't fit in resize_hw {self.resize_hw}")


class NormLayer(Struct, frozen=True, kw_only=True):
    """One normalization layer, and the names of its tensors in a norm state."""

    name: str
    kind: Literal["batch", "layer", "group"]
    parameters: tuple[str, ...]  # the scale, then the shift if there is one
    statistics: tuple[str, ...] = ()  # BatchNorm's mean and variance
    epsilon: float
    in_last_stage: bool


class Fold(Struct, frozen=True, kw_only=True):
    """How one BatchNorm and two stored arrays become two engine weights."""

    norm: str
    weight: str
    bias: str
    folded_weight: str
    folded_bias: str


class Manifest(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    model: str
    library: str | None = None  # "timm" or "torchvision"; None for a module of the user's own
    tag: str | None = None  # which of that library's weights and configurations
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    class_ids: tuple[str, ...] = ()  # WordNet ids, for ImageNet models
    norms: tuple[NormLayer, ...]
    folds: tuple[Fold, ...]
    prune_ratio: float
    # A part that export couldn't make is left out, and these say why.
    why_no_pruned_model: str | None = None
    why_no_learning: str | None = None
    calibration: Calibration | None = None
    sha256: dict[str, str] = {}  # by file name

    @property
    def folded_names(self) -> set[str]:
        """The engine weights that are computed from a norm state, and never stored."""
        return {name for fold in self.folds for name in (fold.folded_weight, fold.folded_bias)}

    @property
    def int8(self) -> Int8 | None:
        return self.calibration.int8 if self.calibration else None

    def has_norm(self, kind: str) -> bool:
        return any(layer.kind == kind for layer in self.norms)
