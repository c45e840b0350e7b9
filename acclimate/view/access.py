"""Who may see the page and use its controls."""

import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from aiohttp import BasicAuth, web

from acclimate.errors import InputError

TOKEN_VARIABLE = "ACCLIMATE_TOKEN"
_SHORTEST_TOKEN = 16

# No other site may frame the page or embed an answer, and the page loads nothing from elsewhere.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Access:
    host: str
    port: int
    token: str | None = field(repr=False)

    def check(self, request: web.Request) -> None:
        """Raises the refusal."""
        if self.token:
            offered = _offered_token(request).encode(errors="replace")
            if not hmac.compare_digest(offered, self.token.encode()):
                raise web.HTTPUnauthorized(
                    text="Give the token as the password, with any user name.\n",
                    headers={"WWW-Authenticate": 'Basic realm="Acclimate"'},
                )
        # Another site can have its own name resolve to this machine.
        elif not _is_loopback(_host_of(request.host)):
            raise web.HTTPForbidden(text="Without a token, it answers only to localhost.\n")
        if request.method not in ("GET", "HEAD"):
            origin = request.headers.get("Origin")
            # A browser asks before it sends JSON to another site, and is never told yes.
            if request.content_type != "application/json" or (
                origin and origin.partition("://")[2] != request.host
            ):
                raise web.HTTPForbidden(text="The controls take JSON, from this page only.\n")


def parse_access(address: int | str, token: str | None) -> Access:
    """`address` is PORT or HOST:PORT."""
    host, _, port = str(address).rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 1 << 16):
        raise InputError("the view's address must be PORT or HOST:PORT")
    if token is not None and not (len(token) >= _SHORTEST_TOKEN and token.isascii()):
        raise InputError(f"{TOKEN_VARIABLE} must have {_SHORTEST_TOKEN} or more ASCII characters")
    if not (token or _is_loopback(host)):
        raise InputError(
            f"other machines could see the cameras at {host}: set {TOKEN_VARIABLE} to a secret, "
            "such as the output of `openssl rand -hex 16`"
        )
    return Access(host, int(port), token)


def _offered_token(request: web.Request) -> str:
    header = request.headers.get("Authorization", "")
    try:
        return str(BasicAuth.decode(header).password)
    except ValueError:
        return header.removeprefix("Bearer ")


def _host_of(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
