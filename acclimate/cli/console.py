"""Everything meant for people goes to standard error, which leaves standard output for results."""

import io
import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TextIO

from rich import progress
from rich.console import Console


class _Terminal(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def for_people(descriptor: int) -> TextIO:
    """Messages are dropped once the terminal is gone, as they must not stop a run from saving."""
    raw = _Terminal(descriptor, "w", closefd=False)
    encoding = sys.getfilesystemencoding()
    return io.TextIOWrapper(raw, encoding, "backslashreplace", write_through=True)


# File and class names are the user's text, so nothing in them may be read as markup.
console = Console(
    file=sys.stderr and for_people(2),
    stderr=True,
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
)

_SECONDS_BETWEEN_LOG_LINES = 15


class ConsoleLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        console.print(
            record.getMessage(), style="yellow" if record.levelno > logging.INFO else None
        )


@contextmanager
def progress_display(
    total: int | None, unit: str, *, live: bool = True
) -> Iterator[Callable[[str, int], None]]:
    """Yields a function that takes a status and a count done. A log gets lines, not a bar."""
    live = live and console.is_terminal
    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(unit),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        # Long enough to span methods of very different speeds.
        speed_estimate_period=1800,
        disable=not live,
    )
    task = bar.add_task("", total=total)
    last_line = time.monotonic()

    def advance(status: str, count: int) -> None:
        nonlocal last_line
        bar.update(task, advance=count, description=status)
        if not live and time.monotonic() - last_line > _SECONDS_BETWEEN_LOG_LINES:
            last_line = time.monotonic()
            done, left = bar.tasks[0].completed, bar.tasks[0].time_remaining
            estimate = "" if left is None else f", about {timedelta(seconds=left)} left"
            console.print(f"{done:.0f}/{total or '?'} {unit}{estimate}, {status}")

    with bar:
        yield advance
