"""Writes results as JSON lines."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any, TextIO

from acclimate.errors import InputError, first_line
from acclimate.files import sibling
from acclimate.runtime.results import FrameResult

_log = logging.getLogger(__name__)


def to_record(result: FrameResult) -> dict[str, Any]:
    """Every line has the same core keys. An unreadable frame's are null, and `error` says why."""
    record: dict[str, Any] = {"source": result.source, "frame": result.frame}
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

    A run that stops early leaves an earlier output as it was, and its own lines beside it.
    An `endless` run is never complete, so its lines are added to the file as they come.
    """

    def __init__(self, path: Path | None, *, endless: bool = False) -> None:
        self._path = path
        self._partial: Path | None = None
        self._file: TextIO = sys.stdout
        if path is None:
            return
        # Pipes and devices can't be renamed over.
        if not endless and (path.is_file() or not path.exists()):
            self._path = path.resolve()
            self._partial = sibling(self._path, "partial")
        try:
            self._file = (self._partial or path).open("a", encoding="utf-8")
            if endless and _ends_in_mid_line(path):
                self._file.write("\n")
        except OSError as error:
            raise self._failure(error) from error

    def write(self, result: FrameResult) -> None:
        try:
            self._file.write(json.dumps(to_record(result)) + "\n")
            self._file.flush()
        except OSError as error:
            if self._path is None:  # or Python would try again as it exits, and print a traceback
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._file.fileno())
            raise self._failure(error) from error

    def discard(self) -> None:
        """The lines so far are not worth keeping."""
        if self._partial:
            self._file.truncate(0)

    def __enter__(self) -> "JsonLinesSink":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._path is None:
            return
        try:
            with self._file:
                if self._partial:
                    os.fsync(self._file.fileno())
            if self._partial and not failure:
                self._partial.replace(self._path)
            elif self._partial and self._partial.stat().st_size:
                _log.warning("Stopped early. The results so far are in %s", self._partial)
            elif self._partial:
                self._partial.unlink()
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> InputError:
        return InputError(f"can't write to {self._path or 'standard output'}: {first_line(error)}")


def _ends_in_mid_line(path: Path) -> bool:
    """As it may after a power cut."""
    if not (path.is_file() and (size := path.stat().st_size)):
        return False
    with path.open("rb") as file:
        file.seek(size - 1)
        return file.read(1) != b"\n"
