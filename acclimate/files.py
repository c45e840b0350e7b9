"""Where caches live, users' lists, and writes that never leave their target half overwritten."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from acclimate.errors import InputError, first_line

MAX_LIST_BYTES = 16 << 20


def cache_folder(kind: str) -> Path:
    root = os.environ.get("ACCLIMATE_CACHE") or platformdirs.user_cache_dir("acclimate")
    folder = Path(root) / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def read_list(path: Path, what: str) -> str:
    """The text of a user's list of `what`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_LIST_BYTES + 1)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except OSError as error:
        raise InputError(f"can't read {what} from {path}: {first_line(error)}") from error
    if len(text) > MAX_LIST_BYTES:
        raise InputError(f"{path} is over {MAX_LIST_BYTES >> 20} MB: it is no list of {what}")
    return text


def read_lines(path: Path, what: str) -> list[str]:
    return [item for line in read_list(path, what).split("\n") if (item := line.strip())]


def sibling(path: Path, suffix: str) -> Path:
    """An unused name beside `path`: on its file system, so that a rename is atomic."""
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}.{suffix}")


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    staging = sibling(path, "partial")
    try:
        write_durably(staging, content)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `target` if the block succeeds."""
    target = target.resolve()
    staging, previous = sibling(target, "partial"), sibling(target, "previous")
    staging.mkdir(parents=True)
    try:
        yield staging
        if target.exists():
            target.rename(previous)
        staging.rename(target)
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)
