"""A cell is one method on one stream under one clock. These types say what it is and gave."""

import math
from dataclasses import dataclass, fields, replace

import msgspec

from acclimate.adapt.methods import MethodOptions, Recipe, check_method, recipe_for
from acclimate.bench.scenarios import Scenario
from acclimate.bundle.manifest import Manifest
from acclimate.errors import InputError

BASELINE = "baseline"
LOCKSTEP, BACKGROUND = "lockstep", "background"


def parse_method(spec: str) -> tuple[str, MethodOptions]:
    """As in `motta`, `motta:no-odp` or `sparse-cl:learning-rate=0.01,alpha=0.9`."""
    name, _, settings = spec.partition(":")
    defaults = {field.name.replace("_", "-"): field.default for field in fields(MethodOptions)}
    changes: dict[str, bool | float] = {}
    for setting in filter(None, settings.split(",")):
        key, _, text = setting.partition("=")
        try:
            if (
                key.startswith("no-")
                and defaults.get(key := key.removeprefix("no-")) is True
                and not text
            ):
                changes[key] = False
            elif defaults[key] is None:
                changes[key] = int(text) if key in ("buffer-size", "update-every") else float(text)
            else:
                raise KeyError(key)
        except (KeyError, ValueError):
            known = ", ".join(f"no-{k}" if v else f"{k}=NUMBER" for k, v in defaults.items())
            raise InputError(f"can't read '{setting}' in {spec}; the options are {known}") from None
    options = MethodOptions(**{k.replace("-", "_"): v for k, v in changes.items()})  # type: ignore[arg-type]
    if name == BASELINE and not (options.odp and options.confidence_gate):
        raise InputError("the baseline is MoTTA as its authors run it, with both gates")
    check_method(_method_behind(name), options)
    return name, options


def _method_behind(name: str) -> str:
    return "motta" if name == BASELINE else name


def parse_clock(clock: str) -> float | None:
    """The camera's frame rate, or None for a clock that waits for the classifier."""
    if clock in (LOCKSTEP, BACKGROUND):
        return None
    try:
        if 0 < float(clock) < math.inf:
            return float(clock)
    except ValueError:
        pass
    raise InputError(f"a clock is {LOCKSTEP}, {BACKGROUND} or a frame rate, not '{clock}'")


@dataclass(frozen=True)
class Cell:
    scenario: Scenario
    clock: str
    method: str
    seed: int
    deadline_ms: float | None = None  # for a camera's clock
    precision: str | None = None  # only if the sweep compares several
    guarded: bool = True  # false lifts the guard from the published methods

    @property
    def label(self) -> str:
        return f"{self.method} {self.precision.upper()}" if self.precision else self.method

    @property
    def name_and_options(self) -> tuple[str, MethodOptions]:
        name, options = parse_method(self.method)
        lifted = not self.guarded and name not in ("auto", "none")
        return name, replace(options, guard=False) if lifted else options

    def recipe(self, model: Manifest) -> Recipe | None:
        name, options = self.name_and_options
        if name == BASELINE:  # with its authors' thresholds
            model = msgspec.structs.replace(model, calibration=None)
        return recipe_for(_method_behind(name), model, options)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """Shares are in percent. docs/bench.md defines each."""

    error: float
    late_error: float | None
    frames_per_second: float
    latency_p50_ms: float
    latency_p99_ms: float
    missed: float
    serving_memory_mb: float
    sidecar_memory_mb: float | None
    updates: int
    staleness_frames: float | None
    gate_auroc: float | None
    confidence_auroc: float | None
    gate_purity: float | None
    calibration_error: float | None
    frames: int
    error_over_time: list[float | None]
