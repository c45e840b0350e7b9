"""A sweep's measurements, combined over seeds, and the columns that every table shows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from acclimate.bench.cells import BACKGROUND, LOCKSTEP, Cell, Measurement
from acclimate.bench.metrics import Estimate, estimate, pareto_front
from acclimate.bench.scenarios import Scenario


@dataclass(frozen=True)
class Column:
    field: str
    title: str
    decimals: int = 1
    with_interval: bool = False
    in_terminal: bool = False

    def text(self, value: Estimate | None) -> str:
        if value is None:
            return "–"
        interval = (
            f" ±{value.interval:.1f}" if self.with_interval and value.interval is not None else ""
        )
        return f"{value.mean:.{self.decimals}f}{interval}"


COLUMNS = (
    Column("error", "Error %", with_interval=True, in_terminal=True),
    Column("published_error", "Published %", in_terminal=True),
    Column("error_change", "Against none", with_interval=True, in_terminal=True),
    Column("late_error", "Second half %", in_terminal=True),
    Column("frames_per_second", "Frames/s", in_terminal=True),
    Column("latency_p50_ms", "p50 ms", 0),
    Column("latency_p99_ms", "p99 ms", 0, in_terminal=True),
    Column("missed", "Missed %", in_terminal=True),
    Column("serving_memory_mb", "Serving MB", 0),
    Column("sidecar_memory_mb", "Sidecar MB", 0),
    Column("updates", "Updates", 0, in_terminal=True),
    Column("staleness_frames", "Staleness, frames", 0),
    Column("gate_auroc", "Gate AUROC", 2),
    Column("confidence_auroc", "Confidence AUROC", 2),
    Column("gate_purity", "Gate purity %"),
    Column("calibration_error", "ECE %"),
)


@dataclass(frozen=True)
class Row:
    method: str
    values: dict[str, Estimate | None]  # by column
    error_over_time: list[Estimate | None]

    def mean(self, field: str) -> float:
        value = self.values[field]
        assert value is not None
        return value.mean


@dataclass(frozen=True)
class Table:
    """All methods on one scenario under one clock."""

    scenario: Scenario
    clock: str
    frames: int
    rows: list[Row]

    @property
    def title(self) -> str:
        named = {LOCKSTEP: "lock-step", BACKGROUND: "background"}
        clock = named.get(self.clock, f"camera at {self.clock} frames/s")
        return f"{self.scenario}; {self.frames:,} frames, {clock}"

    @property
    def columns(self) -> list[Column]:
        """Without those that say nothing here."""
        return [
            c
            for c in COLUMNS
            if any(
                (v := row.values[c.field]) and (v.mean or c.field == "error") for row in self.rows
            )
        ]

    @property
    def front(self) -> list[Row]:
        rates, errors = ([row.mean(f) for row in self.rows] for f in ("frames_per_second", "error"))
        return [self.rows[index] for index in pareto_front(rates, errors)]


def tabulate(
    measurements: Mapping[Cell, Measurement], published: Mapping[tuple[Scenario, str], float]
) -> list[Table]:
    groups: dict[tuple[Scenario, str], dict[str, list[Measurement]]] = defaultdict(
        lambda: defaultdict(list)
    )
    frozen_label = ""  # of several precisions, the first
    for cell, measurement in measurements.items():
        groups[cell.scenario, cell.clock][cell.label].append(measurement)
        if cell.method == "none":
            frozen_label = frozen_label or cell.label
    tables = []
    for (scenario, clock), methods in groups.items():
        rows = []
        for method, runs in methods.items():
            # Seed by seed the streams are the same, so this interval is the narrower one.
            frozen = [] if method == frozen_label else methods.get(frozen_label, [])
            derived = {
                "error_change": estimate(
                    [a.error - b.error for a, b in zip(runs, frozen, strict=False)]
                ),
                "published_error": estimate([published.get((scenario, method))]),
            }
            measured = [column.field for column in COLUMNS if column.field not in derived]
            values = {field: estimate([getattr(run, field) for run in runs]) for field in measured}
            over_time = zip(*(run.error_over_time for run in runs), strict=True)
            rows.append(Row(method, values | derived, [estimate(errors) for errors in over_time]))
        tables.append(Table(scenario, clock, runs[0].frames, rows))
    return tables
