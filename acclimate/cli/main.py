"""The `acclimate` command."""

import logging
import signal
import sys

import typer

from acclimate.cli.arguments import Command, Group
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
    cls=Group,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, run, export, calibrate, bench, doctor):
    app.command(cls=Command)(command)


def _stop(number: int, _: object) -> None:
    """Leaves through the `with` blocks, as Ctrl-C does."""
    # A closing terminal or session sends a further SIGHUP, which would cut the saving short.
    signal.signal(signal.SIGHUP, lambda *_: None)
    sys.exit(128 + number)


def main() -> None:
    log = logging.getLogger("acclimate")
    log.addHandler(ConsoleLog())
    log.setLevel(logging.INFO)
    log.propagate = False
    signal.signal(signal.SIGTERM, _stop)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _stop)
    try:
        app(prog_name="acclimate")
    except AcclimateError as error:
        console.print(f"error: {error}", style="red")
        sys.exit(1)
    except MemoryError:
        console.print("error: memory ran out. A lower --batch-size needs less", style="red")
        sys.exit(1)
