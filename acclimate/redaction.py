"""Takes the passwords out of camera addresses, and out of messages that quote one."""

import re

# Up to the last @, as people leave such characters unescaped in a password. A path made of a
# URL has one slash, and a URL typed in a hurry has no scheme.
_URL_LOGIN = re.compile(r"(\w\w:/+).*@", re.DOTALL)
_BARE_LOGIN = re.compile(r"""(?<![^\s'"=])[\w.-]+:(?!/)\S*@""")
# In a query, in the paths of some cameras, and among a GStreamer element's properties.
_SETTING = re.compile(
    r"""((?:(?:pas|pw|token|key|secret|auth|sig|cred)[\w-]{0,20}|[?&]p)\s?=\s?)"""
    r"""("[^"]*"|'[^']*'|[^&\s]+)""",
    re.IGNORECASE,
)


def redacted(text: str) -> str:
    return _SETTING.sub(r"\1***", _BARE_LOGIN.sub("", _URL_LOGIN.sub(r"\1", text)))
