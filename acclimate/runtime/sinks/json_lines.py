"""Writes results as JSON lines."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from acclimate.errors import InputError, first_line
from acclimate.runtime.results import FrameResult
from acclimate.runtime.sinks.results_file import Replacement, open_descriptor, open_log, open_stream
from acclimate.runtime.sinks.resuming import EarlierLines, read_earlier_lines

_STANDARD_OUTPUT = 1


def to_record(result: FrameResult) -> dict[str, Any]:
    """Every line has the same core keys. An unreadable frame's are null, and `error` says why."""
    record: dict[str, Any] = {"source": result.source, "frame": result.frame}
    if result.region is not None:
        record["region"] = result.region
    if result.timestamp is None:
        record["file"] = result.file
    else:
        record |= {"timestamp": round(result.timestamp, 3), "dropped": result.dropped}
    if result.time is not None:
        record["time"] = round(result.time, 6)
    for key in ("class_index", "label", "confidence", "version"):
        record[key] = getattr(result.prediction, key, None)
    if result.prediction:
        record["confidence"] = round(result.prediction.confidence, 6)
        if result.prediction.unknown is not None:
            record["unknown"] = result.prediction.unknown
    else:
        record["error"] = result.error
    return record


class JsonLinesSink:
    """To standard output, or to a file that gets its name only when the run is complete.

    A run that stops early leaves an earlier output as it was, and its own lines beside it, for the
    next run of the same `job` to go on from. A run without a `job` is never complete, so its lines
    are added to the file as they come.
    """

    def __init__(self, path: Path | None, job: str | None, lines_per_frame: int = 1) -> None:
        self._path = path
        self._replacement: Replacement | None = None
        self.earlier = EarlierLines()
        with self._errors():
            if path is None:
                self._file = open_descriptor(_STANDARD_OUTPUT)
            elif stream := open_stream(path):
                self._file = stream
            elif job:
                self._replacement = Replacement(path, job)
                self._file = self._replacement.file
                self.earlier = read_earlier_lines(self._file, lines_per_frame)
            else:
                self._file = open_log(path)

    @property
    def is_terminal(self) -> bool:
        return self._file.isatty()

    def write(self, result: FrameResult) -> None:
        # In one write, so that another run's line can't land inside it.
        with self._errors():
            self._file.write(f"{json.dumps(to_record(result))}\n".encode())
            self._file.flush()

    def discard(self) -> None:
        """The lines so far are not worth keeping."""
        if self._replacement:
            self._file.truncate(0)

    def __enter__(self) -> "JsonLinesSink":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._errors(), self._file:
            self._file.flush()
            if self._replacement:
                try:
                    if not failure:
                        self._replacement.commit()
                finally:
                    self._replacement.leave()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            place = self._path or "standard output"
            raise InputError(f"can't write to {place}: {first_line(error)}") from error
