"""Each score's histogram, and the reliability diagram, as one PNG."""

import io
import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from acclimate.calibration.confidence import Reliability
from acclimate.calibration.gates import GateChoice, Score

_RELIABILITY_BINS = 6


def draw(choice: GateChoice, reliabilities: list[Reliability]) -> bytes:
    rows = math.ceil((len(choice.scores) + bool(reliabilities)) / 3)
    figure = Figure((13, 3.8 * rows), layout="constrained")
    for number, score in enumerate(choice.scores, 1):
        _histogram(figure.add_subplot(rows, 3, number), score, score.name in choice.in_use)
    if reliabilities:
        _reliability(figure.add_subplot(rows, 3, len(choice.scores) + 1), reliabilities)
    for axes in figure.axes:
        axes.legend(frameon=False, fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return content.getvalue()


def _histogram(axes: Axes, score: Score, in_use: bool) -> None:
    groups = {"Samples": score.samples}
    if score.strays is not None:
        groups["Strays"] = score.strays
    edges = np.histogram_bin_edges(np.concatenate(list(groups.values())), 24).tolist()
    for label, values in groups.items():
        axes.hist(values, edges, density=True, alpha=0.55, label=label)
    if in_use:
        axes.axvline(score.threshold, color="black", linestyle="--", label="Threshold")
    quality = "" if score.strays is None else f": AUROC {score.auroc:.2f}"
    axes.set(title=score.name + quality, yticks=[])


def _reliability(axes: Axes, reliabilities: list[Reliability]) -> None:
    axes.plot([0, 1], [0, 1], color="0.75", linestyle=":")
    for each in reliabilities:
        # Bins of equal counts, as a few hundred samples would leave some of equal width empty.
        bins = np.array_split(np.argsort(each.confidence), _RELIABILITY_BINS)
        points = (
            [values[part].mean() for part in bins] for values in (each.confidence, each.correct)
        )
        axes.plot(*points, marker="o", label=f"{each.name}: ECE {each.calibration_error:.1f}%")
    axes.set(title="Reliability", xlabel="Confidence", ylabel="Accuracy")
