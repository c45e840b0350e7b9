"""What a source argument names, and what it may be called in front of others."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from acclimate.errors import InputError
from acclimate.files import read_lines
from acclimate.redaction import redacted
from acclimate.runtime.sources.names import former_name, name_for

Location = str | int | os.PathLike[str]
Kind = Literal["path", "device", "url", "pipeline"]

MAX_LENGTH = 4096
MAX_LISTED = 10_000
_SCHEMES = ("rtsp", "rtsps", "http", "https")
_NAMED = re.compile(r"(\w[\w.-]{0,63})=(.+)", re.DOTALL)
_DEVICE = re.compile(r"([0-9]{1,3}|/dev/video[0-9]+|/dev/v4l/[^?]+)(\?.*)?")


@dataclass(frozen=True)
class Address:
    name: str  # safe to show
    kind: Kind
    # These may hold a password.
    target: str = field(repr=False)
    former_name: str | None = field(default=None, repr=False)


def parse_address(location: Location, name: str | None = None) -> Address:
    """`NAME=` in front gives it a name. An existing file wins over any other reading."""
    text = str(location) if isinstance(location, int) else os.fspath(location)
    if len(text) > MAX_LENGTH:
        raise InputError(f"a source may have {MAX_LENGTH:,} characters, and one has {len(text):,}")
    is_path = isinstance(location, str) and os.path.exists(text)  # noqa: PTH110 (never raises)
    if isinstance(location, os.PathLike) or (is_path and not text.startswith("/dev/v")):
        return Address(name or text, "path", text)
    if named := _NAMED.fullmatch(text):
        return parse_address(named[2], name or named[1])
    if device := _DEVICE.fullmatch(text):
        return Address(name or device[1], "device", text)
    if re.match(r"\w[\w+.-]*://", text):
        _check_url(text)
        return _secret_address(name, "url", text)
    if " ! " in text:
        return _secret_address(name, "pipeline", text)
    # It may be another machine's file, or a mistyped URL.
    if re.match(r"/(?!/)|\.", text) or redacted(text) == text:
        return Address(name or text, "path", text)
    return _secret_address(name, "path", text)


def read_camera_list(path: Path) -> list[str]:
    """One source a line. A line that begins with # is a comment."""
    sources = [line for line in read_lines(path, "cameras") if not line.startswith("#")]
    if not 1 <= len(sources) <= MAX_LISTED:
        raise InputError(f"{path} lists {len(sources):,} cameras, not from 1 to {MAX_LISTED:,}")
    return sources


def _secret_address(name: str | None, kind: Kind, text: str) -> Address:
    if name:
        return Address(name, kind, text)
    shown = text.split()[0] if kind == "pipeline" else text
    return Address(name_for(text, shown), kind, text, former_name(text))


def _check_url(url: str) -> None:
    if url.partition(":")[0] not in _SCHEMES:
        raise InputError(f"{redacted(url)} must begin with one of {'://, '.join(_SCHEMES)}://")
    try:
        parts = urlsplit(url)
        # Otherwise a part of the password would be taken for a host, and sent to it.
        is_sound = parts.hostname and parts.port != 0 and "@" not in url.replace(parts.netloc, "")
    except ValueError:
        is_sound = False
    if not is_sound or any(character.isspace() for character in url):
        raise InputError(
            f"can't read the address {redacted(url)}. In a password, write / ? # [ ] and a space "
            "as %2F %3F %23 %5B %5D and %20; after the host, write @ as %40"
        )
