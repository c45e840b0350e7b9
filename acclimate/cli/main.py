"""The `acclimate` command."""

import logging
import signal
import sys

import typer

from acclimate.cli.bench import bench
from acclimate.cli.calibrate import calibrate
from acclimate.cli.console import ConsoleLog, console
from acclimate.cli.demo import demo
from acclimate.cli.doctor import doctor
from acclimate.cli.export import export
from acclimate.cli.run import run
from acclimate.errors import AcclimateError

app = typer.Typer(
    help="Keeps an image classifier accurate while the picture drifts, without labels.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, run, export, calibrate, bench, doctor):
    app.command()(command)


def main() -> None:
    log = logging.getLogger("acclimate")
    log.addHandler(ConsoleLog())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Leave through the `with` blocks, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="acclimate")
    except AcclimateError as error:
        console.print(f"error: {error}", style="red")
        sys.exit(1)
    except MemoryError:
        console.print("error: memory ran out. A lower --batch-size needs less", style="red")
        sys.exit(1)
