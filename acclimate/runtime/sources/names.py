"""What a camera is called in the output, the metrics and the saved states, if it has no NAME=."""

import hashlib
import re
from pathlib import PurePath

from acclimate.redaction import HIDDEN, redacted

_LOGIN = re.compile(r"(?<=://)[^/?#\s]*@")
_PASSWORD = re.compile(
    r"(?<=[?&;\s])(pwd|psw|pass|passwd|password|loginpas|user-pw)=[^&;/\s]*", re.IGNORECASE
)


class RenamedCamera(str):
    """A camera's name, which brings the one that release 0.1 gave it to the saved states."""

    former: str


def name_for(address: str, shown: str) -> str:
    """The harmless start of `shown`, a part of the address, and a digest for all the rest."""
    text = redacted(shown)
    if text.endswith(HIDDEN) or shown != address:
        return f"{text.removesuffix(HIDDEN).rstrip('/ ')}#{_digest(address)}"
    return text


def state_key(name: str) -> str:
    """`photos`, `photos/` and `./photos` are one camera."""
    return PurePath(name).as_posix()


def former_keys(name: str) -> list[str]:
    """What release 0.1 may have saved the camera's state under, the likeliest first."""
    if isinstance(name, RenamedCamera):
        return [name.former]
    key = state_key(name)
    return [name, f"{key}/", f"./{key}", f"./{key}/"]


def _digest(address: str) -> str:
    """Passwords stay out of it, so they can change. It is slow, for a secret that is elsewhere."""
    text = _PASSWORD.sub("", _LOGIN.sub("", address)).encode(errors="backslashreplace")
    return hashlib.scrypt(text, salt=b"acclimate camera", n=1 << 14, r=8, p=1, dklen=4).hex()


def former_name(address: str) -> str:
    """The name that release 0.1 made of it. That may hold a secret, and is never shown."""
    text = re.sub(r"(?s)(\w\w:/+).*@", r"\1", address)
    text = re.sub(r"""(?<![^\s'"=])[\w.-]+:(?!/)\S*@""", "", text)
    setting = r"(?:(?:pas|pw|token|key|secret|auth|sig|cred)[\w-]{0,20}|[?&]p)\s?=\s?"
    return re.sub(rf"""(?i)({setting})("[^"]*"|'[^']*'|[^&\s]+)""", r"\1***", text)
