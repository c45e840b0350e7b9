"""Writes a sweep's JSON, CSV, figures and self-contained HTML page."""

import base64
import csv
import io
import json
from collections.abc import Mapping
from dataclasses import asdict
from html import escape
from pathlib import Path

from acclimate.bench import figures
from acclimate.bench.cells import Cell, Measurement
from acclimate.bench.results import COLUMNS, Table
from acclimate.files import replace_file

RESULTS_FILE = "results.json"

_MAX_PANELS = 30
_NEGLIGIBLE_POINTS = 1.0
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em }
h3 { margin: 1.6em 0 .2em; font-size: 1em } p { margin: .3em 0; color: #4a5568 }
img { max-width: 100% }
.wide { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid #e2e6ec; text-align: right }
td { white-space: nowrap } th { font-size: .85em; vertical-align: bottom }
th:first-child, td:first-child, .facts td { text-align: left } .facts td { white-space: normal }
.front { background: #eef7f0; font-weight: 600 }
"""
_LEGEND = (
    "Error counts wanted frames only, and under a camera's clock a frame that is not answered in "
    "time is an error. ± is a 95% interval over seeds; “Against none” pairs each seed with the "
    "frozen model on the same stream. Shaded rows are on the Pareto front. In their papers pl, "
    "tent, eta and sar predict with the current batch's own statistics; an engine serves the last "
    "published ones."
)


def write_report(
    folder: Path,
    tables: list[Table],
    measurements: Mapping[Cell, Measurement],
    settings: Mapping[str, str],
    environment: Mapping[str, str],
) -> None:
    plots = {
        "throughput-error.png": figures.throughput_against_error(tables[:_MAX_PANELS]),
        "error-over-time.png": figures.error_over_time(tables[:_MAX_PANELS]),
    }
    record = {
        "settings": settings,
        "environment": environment,
        "tables": [asdict(table) for table in tables],
        "cells": [asdict(cell) | asdict(result) for cell, result in measurements.items()],
    }
    texts = {
        RESULTS_FILE: json.dumps(record, indent=1),
        # The mark makes spreadsheets read it as UTF-8.
        "results.csv": "\ufeff" + _csv(tables),
        "report.html": _html(tables, plots, settings, environment),
    }
    for name, content in (
        plots | {n: t.encode(errors="replace") for n, t in texts.items()}
    ).items():
        replace_file(folder / name, content)


def advice(table: Table) -> str:
    """The front read as an answer: what to run at each frame rate."""
    worthwhile = table.front[:1]
    for row in table.front:
        if row.mean("error") <= worthwhile[-1].mean("error") - _NEGLIGIBLE_POINTS:
            worthwhile.append(row)
    steps = [
        f"{row.method} up to {row.mean('frames_per_second'):.1f} frames/s "
        f"({row.mean('error'):.1f}%)"
        for row in reversed(worthwhile)
    ]
    return f"Least error for its speed, to within a point: {', then '.join(steps)}."


def _csv(tables: list[Table]) -> str:
    """Its text cells are built from our own names, so none can be read as a formula."""
    writer = csv.writer(text := io.StringIO())
    measures = [name for c in COLUMNS for name in (c.field, f"{c.field}_interval")]
    writer.writerow(["scenario", "clock", "frames", "method", *measures])
    for table in tables:
        for row in table.rows:
            values = [row.values[column.field] for column in COLUMNS]
            numbers = [n for v in values for n in ((v.mean, v.interval) if v else (None, None))]
            cells = [n if n is None else round(n, 4) for n in numbers]
            writer.writerow([table.scenario, table.clock, table.frames, row.method, *cells])
    return text.getvalue()


def _html(
    tables: list[Table],
    plots: Mapping[str, bytes],
    settings: Mapping[str, str],
    environment: Mapping[str, str],
) -> str:
    def cells(tag: str, texts: list[str]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    def facts(items: Mapping[str, str]) -> str:
        rows = "".join(f"<tr>{cells('td', list(item))}</tr>" for item in items.items())
        return f'<table class="facts">{rows}</table>'

    def results(table: Table) -> str:
        columns, front = table.columns, table.front
        lines = [f"<tr>{cells('th', ['Method', *(column.title for column in columns)])}</tr>"]
        for row in table.rows:
            texts = [row.method, *(column.text(row.values[column.field]) for column in columns)]
            lines.append(f'<tr class="{"front" * (row in front)}">{cells("td", texts)}</tr>')
        heading = cells("h3", [table.title]) + cells("p", [advice(table)])
        return f'{heading}<div class="wide"><table>{"".join(lines)}</table></div>'

    lead, timeline = (
        f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for name, png in plots.items()
    )
    title = escape(f"Throughput against error: {settings['model']}")
    cut = f" The plots show the first {_MAX_PANELS} tables." * (len(tables) > _MAX_PANELS)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        f"<h1>{title}</h1>{cells('p', [settings['engine']])}{lead}"
        f"<h2>Results</h2>{cells('p', [_LEGEND + cut])}{''.join(map(results, tables))}"
        f"<h2>Error over time</h2>{timeline}"
        f"<h2>Settings</h2>{facts(settings)}<h2>Machine</h2>{facts(environment)}</html>"
    )
