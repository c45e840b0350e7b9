"""Where caches live, users' lists, and writes that never leave their target half overwritten."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

from acclimate.errors import InputError, first_line

MAX_LIST_BYTES = 16 << 20


def cache_root() -> Path:
    return Path(os.environ.get("ACCLIMATE_CACHE") or platformdirs.user_cache_dir("acclimate"))


def cache_folder(kind: str) -> Path:
    with cache_errors():
        make_folder(folder := cache_root() / kind)
    return folder


@contextmanager
def cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"can't write to the cache {cache_root()}: {first_line(error)}. "
            "Set ACCLIMATE_CACHE to a folder that can be written"
        ) from error


def status_of(path: Path) -> os.stat_result | None:
    """None if nothing is there. Unlike `Path.exists`, it raises on a loop of links."""
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def real_path(path: str | os.PathLike[str]) -> Path:
    """`Path.resolve` raises RuntimeError on a loop of links. This leaves it to the next call."""
    return Path(os.path.realpath(path))


def make_folder(path: Path) -> None:
    status_of(path)  # of a loop of links, mkdir says only that it exists
    path.mkdir(parents=True, exist_ok=True)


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
        _write_and_sync(file, content)


def _write_and_sync(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def copy_permissions(original: Path, replacement: Path) -> None:
    """Its owner, group, mode and access list, if there is an `original`."""
    if (old := status_of(original)) is None:
        return
    # Only root may give a file away, and only a group's members may use it.
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.chown(replacement, owner, group)
    # Some file systems have no modes.
    with suppress(PermissionError):
        if replacement.stat().st_gid == old.st_gid:
            shutil.copystat(original, replacement)
            os.utime(replacement)
        else:
            replacement.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)


def open_replacement(original: Path, staging: Path) -> BinaryIO:
    """Opens `staging` to append. It is at no time more readable than `original`."""
    mode = 0o600 if status_of(original) else 0o666
    file = open(  # noqa: SIM115 (the caller closes it)
        staging, "a+b", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW, mode)
    )
    copy_permissions(original, staging)
    return file


def replace_file(path: Path, content: bytes) -> None:
    staging = sibling(path, "partial")
    try:
        with open_replacement(path, staging) as file:
            _write_and_sync(file, content)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def replacing_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `target` if the block succeeds."""
    target = real_path(target)
    staging, previous = sibling(target, "partial"), sibling(target, "previous")
    staging.mkdir(0o700 if status_of(target) else 0o777, parents=True)
    try:
        yield staging
        if target.exists():
            for path in (*staging.rglob("*"), staging):
                if not path.is_symlink():
                    copy_permissions(target / path.relative_to(staging), path)
            target.rename(previous)
        staging.rename(target)
    finally:
        if previous.exists() and not target.exists():
            previous.rename(target)
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(previous, ignore_errors=True)
