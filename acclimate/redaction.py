"""Shows only what is known to be harmless of a camera's address, or of a message that quotes one.

A secret can be anywhere else: in a login, a path, a query or a pipeline's properties.
"""

import re

HIDDEN = "***"

_DOTTED_HOST = r"(?:[\w-]+(?:\.[\w-]+)+|localhost)"
_HARMLESS_WORDS = re.compile(
    rf"""\s*(?:(?:
        # GStreamer's names. A piece of an unquoted password is reported as an element too.
        property\ "[a-z-]+"
        | element\ "[a-z0-9_]*(?:src|sink|bin|dec|decoder|conv|convert|parse|pay|mux)[0-9]?"
        | /GstPipeline:[\w:/.-]+
        # A word or a file's path, and not a URL that was typed in a hurry.
        | (?!\S*//|['(]*(?:{_DOTTED_HOST}|rtsps?|https?)/)[\w./,'()\[\]*+~-]+[:?]?
    )(?:\s+|\Z))*""",
    re.VERBOSE,
)
_SCHEME = re.compile(r"""['"(]?(?:[a-zA-Z][\w+.-]*://?)?""")
# With an @ further on, what looks like a host may be a piece of a password.
_HOST = re.compile(
    r"(?P<login>[^/?#]*@)?(?P<host>(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]{1,5})?)"
    r"(?P<rest>[/?#][^@]*)?"
)
# A Path made of a URL has one slash.
_ADDRESS = re.compile(rf"\w\w:/| ! |^[\w.-]+:[^/]*@|\?\w+=|^{_DOTTED_HOST}:[0-9]+/")


def redacted(text: str) -> str:
    """Its plain words up to the first that isn't one, and that one's scheme, host and port."""
    words = _start(_HARMLESS_WORDS, text)
    if not (rest := text.removeprefix(words)):
        return text
    scheme = _start(_SCHEME, rest)
    url = _HOST.fullmatch(rest.removeprefix(scheme))
    if url and ("/" in scheme or url["login"] or re.match(_DOTTED_HOST, url["host"])):
        return words + scheme + url["host"] + (f"/{HIDDEN}" if url["rest"] else "")
    return words + scheme + HIDDEN


def looks_like_an_address(text: str) -> bool:
    """For text that should name a file or a setting."""
    return bool(_ADDRESS.search(text))


def _start(pattern: re.Pattern[str], text: str) -> str:
    return found[0] if (found := pattern.match(text)) else ""
