"""The demo's agreement over time, as PNG bytes."""

import io
from itertools import groupby

from matplotlib.figure import Figure

from acclimate.demo.comparison import WINDOW_FRAMES, Point


def draw(points: list[Point], model: str) -> bytes:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes, frames = figure.subplots(), [point.frame for point in points]
    for index, (weather, group) in enumerate(groupby(points, lambda point: point.weather)):
        spell = [point.frame for point in group]
        axes.axvspan(spell[0], spell[-1] + 1, color="0.94" if index % 2 else "1")
        axes.text((spell[0] + spell[-1]) / 2, 105, weather, ha="center", color="0.35")
    axes.plot(frames, [100 * point.frozen for point in points], color="#d9822b", label="Frozen")
    axes.plot(frames, [100 * point.adapting for point in points], color="#0f9d76", label="Adapting")
    axes.set(xlabel="Frame", ylabel=f"% of the last {WINDOW_FRAMES} frames", ylim=(0, 112))
    axes.set_title(f"{model}: agreement with the clear picture's prediction", parse_math=False)
    axes.margins(x=0)
    axes.legend(loc="lower left")
    figure.savefig(file := io.BytesIO(), format="png", dpi=120)
    return file.getvalue()
