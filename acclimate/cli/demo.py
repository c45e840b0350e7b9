"""acclimate demo"""

import contextlib
import os
import sys
import time
import webbrowser
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from acclimate.cli import shared
from acclimate.cli.console import console, for_people, progress_display
from acclimate.errors import InputError, first_line

if TYPE_CHECKING:
    from acclimate.demo.comparison import Comparison

# Weather changes every few seconds here, far more often than the default budget is meant for.
_BUDGET = 0.5
_FASTEST_RATE = 25


def demo(
    source: Annotated[
        list[str] | None,
        Argument(help="A camera, a video or a folder; scikit-image's photographs if unset."),
    ] = None,
    model: Annotated[str, Option(help="A bundle, or a model's name.")] = "resnet18.tv_in1k",
    plot: Annotated[Path, Option(help="Where the plot is saved.")] = Path("acclimate-demo.png"),
    view: Annotated[str, Option(help="The page's PORT or HOST:PORT; 0 for any free port.")] = "0",
    engine: shared.Engine = None,
) -> None:
    """Watch a frozen and an adapting model side by side while weather rolls in."""
    from acclimate.adapt.methods import MethodOptions
    from acclimate.classifier import Classifier
    from acclimate.cli.outputs import check_output
    from acclimate.demo.comparison import Comparison
    from acclimate.demo.footage import footage
    from acclimate.demo.page import DemoPage
    from acclimate.demo.weather import FORECAST
    from acclimate.models import open_model
    from acclimate.runtime.sources.streams import streams

    grouped = streams(source or ())
    stream = grouped[0] if grouped else None
    if len(grouped) > 1:
        raise InputError("the demo takes one camera, video or folder")
    if plot.suffix.lower() != ".png" or not os.access(plot.parent, os.W_OK):
        raise InputError(f"the plot must be a .png file in a folder that can be written: {plot}")
    if stream:
        stream.check()
    bundle = open_model(model)
    check_output(plot, bundle, (file for s in grouped for each in s.sources for file in each.files))
    with (
        Classifier(bundle, engine=engine, options=MethodOptions(budget=_BUDGET)) as adapting,
        Classifier(adapting.bundle, engine=engine, method="none") as frozen,
        DemoPage(comparison := Comparison(frozen, adapting), view, slides=not stream) as page,
        contextlib.closing(footage(stream, adapting.bundle.manifest.preprocessing)) as frames,
        progress_display(len(FORECAST), "frames") as advance,
        shared.until_stopped(),
    ):
        console.print(f"Serving with {adapting.engine}. Watch it at {page.url}")
        if _has_desktop():
            webbrowser.open(page.url)
        adapting.wait_until_ready()
        while comparison.frames < len(FORECAST) or page.is_open:
            began = time.monotonic()
            comparison.step(next(frames))
            advance(comparison.weather, comparison.frames <= len(FORECAST))
            time.sleep(max(0, began + 1 / _FASTEST_RATE - time.monotonic()))
    if comparison.frames:
        with contextlib.redirect_stdout(for_people(1)):
            _report(comparison, plot)


def _has_desktop() -> bool:
    """Without one, Python would open a text browser over the demo's own output."""
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    return bool(sys.stderr.isatty() and has_screen)


def _report(comparison: "Comparison", plot: Path) -> None:
    from acclimate.demo.comparison import Score
    from acclimate.demo.plot import draw
    from acclimate.demo.weather import CLEAR
    from acclimate.files import replace_file

    print("Agreement with the clear picture's prediction")
    print(f"{'Weather':<9}{'Frames':>7}{'Frozen':>9}{'Adapting':>10}")
    spells = [astuple(score) for weather, score in comparison.scores.items() if weather != CLEAR]
    together = {"all four": Score(*map(sum, zip(*spells, strict=True)))} if len(spells) == 4 else {}
    for weather, score in (comparison.scores | together).items():
        frozen, adapting = score.frozen / score.frames, score.adapting / score.frames
        print(f"{weather:<9}{score.frames:>7}{frozen:>9.0%}{adapting:>10.0%}")
    updates = comparison.adapting.summary().updates
    print(
        f"It made {updates} updates, without labels."
        if updates
        else "It made no update. Learning needs a picture that varies: see docs/auto.md"
    )
    try:
        model = comparison.adapting.bundle.manifest.model
        replace_file(plot, draw(list(comparison.points), model))
    except OSError as error:
        raise InputError(f"can't write {plot}: {first_line(error)}") from error
    console.print(f"The plot is {plot}")
