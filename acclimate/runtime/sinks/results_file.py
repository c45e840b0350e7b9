"""Opens the place that results go to, so that no run destroys another's lines.

Runs that append share a lock on the file. A run that will replace it holds a lock on its own
partial file, and needs the file to itself.
"""

import fcntl
import glob
import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from acclimate.errors import InputError
from acclimate.files import copy_permissions, open_replacement, real_path, sibling, status_of

_log = logging.getLogger(__name__)


def open_descriptor(descriptor: int) -> BinaryIO:
    """It shares its position with the original, so what a shell opened is never truncated."""
    file = os.fdopen(os.dup(descriptor), "wb")
    with suppress(OSError):  # a pipe or a socket may have no locks
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return file


def open_stream(path: Path) -> BinaryIO | None:
    """For what can't be replaced: a pipe, a device, or a file that this process was given open."""
    if (status := status_of(path)) is None:
        return None
    # By identity, as /dev/stdout has many names.
    for descriptor in sorted(int(entry.name) for entry in Path("/dev/fd").iterdir()):
        with suppress(OSError):  # the listing's own is closed by now
            writes = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            given = os.get_inheritable(descriptor)
            if writes and given and os.path.samestat(status, os.fstat(descriptor)):
                return open_descriptor(descriptor)
    return None if stat.S_ISREG(status.st_mode) else path.open("ab")


def open_log(path: Path) -> BinaryIO:
    """To append to, beside any other run that does."""
    _check_no_replacement(real_path(path))
    with _closed_on_error(path.open("a+b")) as file:
        _lock(file, fcntl.LOCK_SH, path)
        # A power cut can leave half a line.
        if (size := file.tell()) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")
    return file


class Replacement:
    """A partial file that takes the place of `path` when it is complete.

    The same `job` finds the same partial file again, and another job leaves it alone.
    """

    def __init__(self, path: Path, job: str) -> None:
        self._path = real_path(path)
        self.partial = self._path.with_name(f"{self._path.name}.{job}.partial")
        with self._target_to_itself():
            _check_no_replacement(self._path)
            with _closed_on_error(open_replacement(self._path, self.partial)) as self.file:
                _lock(self.file, fcntl.LOCK_EX, self._path)
        for other in sorted(set(_partials(self._path)) - {self.partial}):
            _log.info("Leaving %s, which is from another model, other settings or files", other)

    def commit(self) -> None:
        os.fsync(self.file.fileno())
        with self._target_to_itself() as holds_other_things:
            copy_permissions(self._path, self.partial)
            if holds_other_things:
                kept = self._path.rename(sibling(self._path, "previous"))
                _log.warning("%s held more than results, and is kept as %s", self._path, kept)
            self.partial.replace(self._path)

    def leave(self) -> None:
        """Says where the lines are, if they weren't committed."""
        if not self.partial.exists():
            return
        if os.fstat(self.file.fileno()).st_size:
            _log.warning(
                "Stopped early. The same command goes on from the results in %s", self.partial
            )
        else:
            self.partial.unlink()

    @contextmanager
    def _target_to_itself(self) -> Iterator[bool]:
        """Yields whether the file holds anything that no run over files wrote."""
        if status_of(self._path) is None:
            yield False
            return
        with self._path.open("r+b") as file:
            _lock(file, fcntl.LOCK_EX, self._path)
            holds_other_things = False
            while line := file.readline(1 << 20):
                if not line.startswith(b'{"source": '):
                    holds_other_things = True
                elif b', "timestamp": ' in line:
                    raise InputError(
                        f"{self._path} is a live camera's log, which can't be made again: "
                        "move it, or write to another file"
                    )
            yield holds_other_things


def _partials(path: Path) -> Iterator[Path]:
    return path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * 16}.partial")


def _check_no_replacement(path: Path) -> None:
    for partial in _partials(path):
        with suppress(FileNotFoundError, PermissionError), partial.open("rb") as file:
            _lock(file, fcntl.LOCK_SH, path)


def _lock(file: BinaryIO, kind: int, path: Path) -> None:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is writing {path}: write to another file") from None


@contextmanager
def _closed_on_error(file: BinaryIO) -> Iterator[BinaryIO]:
    try:
        yield file
    except BaseException:
        file.close()
        raise
