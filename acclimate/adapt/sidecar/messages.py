"""What the serving process asks of the sidecar, and what comes back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from acclimate.adapt.evidence.scores import Scores
from acclimate.adapt.policy.base import Blend, Check, Plan, Policy
from acclimate.bundle.manifest import NormLayer
from acclimate.errors import InputError
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.engines.base import Device


@dataclass(frozen=True)
class SidecarSettings:
    device: str
    precision: str
    memory_gb: float | None  # None for a share of the device's memory
    lockstep: bool

    def __post_init__(self) -> None:
        device, precision, memory = self.device, self.precision, self.memory_gb
        if device not in get_args(Device):
            raise InputError(f"the sidecar's device must be cpu or cuda, not '{device}'")
        if precision not in ("mixed", "fp32"):
            raise InputError(f"the sidecar's precision must be mixed or fp32, not '{precision}'")
        if memory is not None and not 0 < memory < math.inf:
            raise InputError(f"the sidecar's memory must be a positive number of GB, not {memory}")

    @property
    def threads(self) -> int:
        """In the background it shares the cores with serving."""
        return usable_cores() if self.lockstep else max(1, usable_cores() // 2)


@dataclass(frozen=True)
class Setup:
    """The first message to a new process, which answers None when it is ready."""

    graph: Graph
    norms: Sequence[NormLayer]
    policy: Policy
    settings: SidecarSettings


@dataclass(frozen=True)
class TrainingBatch:
    frames: Array
    blend: Blend | None = None


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to go on training for one camera."""

    tensors: Mapping[str, Array]  # at least those that adaptation can change
    moments: Sequence[Array] = ()  # the optimizer's
    steps: int = 0
    averages: tuple[float, Array] | None = None  # of the entropy and of the prediction
    blended_frames: int = 0


@dataclass(frozen=True)
class Candidate:
    checkpoint: Checkpoint
    scores: Scores  # on the probes


@dataclass(frozen=True)
class Request:
    check: Check
    # The check's pixels. They aren't stacked, so that a queued request holds no copy.
    probes: Sequence[Array]
    batches: Sequence[Sequence[Array]]
    checkpoint: Checkpoint | None  # the served state's; None for the source model


@dataclass(frozen=True)
class Reply:
    plan: Plan  # its guard has the source model's scores
    candidate: Candidate | None  # None if the plan made none, or if it isn't finite
    seconds: float
    passes: int  # the same work, counted in forward passes of one frame
