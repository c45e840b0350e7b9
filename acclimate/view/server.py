"""Serves one page, its files and its routes from a thread of its own."""

import asyncio
import base64
import io
import mimetypes
import os
import threading
from collections.abc import Iterable
from importlib import resources
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from PIL import Image

from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array
from acclimate.view.access import HEADERS, TOKEN_VARIABLE, parse_access

_MAX_REQUEST_BYTES = 1 << 16
_Body = TypeVar("_Body")
_Server = TypeVar("_Server", bound="PageServer")


class PageServer:
    def __init__(
        self, page: str, routes: Iterable[web.RouteDef], address: int | str, token: str | None
    ) -> None:
        """Port 0 takes any free one. `url` says which."""
        self._access = parse_access(address, token or os.environ.get(TOKEN_VARIABLE) or None)
        app = web.Application(middlewares=[self._guard], client_max_size=_MAX_REQUEST_BYTES)
        app.add_routes(routes)
        for file in (resources.files("acclimate.view") / "static").iterdir():
            if file.name == page or not file.name.endswith(".html"):
                path = "/" if file.name == page else f"/{file.name}"
                app.router.add_get(path, _constant(file.read_bytes(), file.name))
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="acclimate-view", daemon=True
        )
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        except OSError as error:
            self.close()
            raise InputError(f"can't serve the view at {address}: {first_line(error)}") from error
        host, port = self._runner.addresses[0][:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"

    def close(self) -> None:
        if self._loop.is_closed():
            return
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self: _Server) -> _Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _start(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, self._access.host, self._access.port).start()

    async def _stop(self) -> None:
        await self._runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._access.check(request)
        response = await handler(request)
        response.headers.update(HEADERS)
        return response


def json_response(content: Any, status: int = 200) -> web.Response:
    # Unlike the standard library's, it writes what isn't finite as null.
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


async def json_body(request: web.Request, kind: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(await request.read(), type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise web.HTTPBadRequest(text=f"{error}\n") from error


def data_url(picture: Array) -> str:
    """Inside the answer that describes it, so that the two always belong together."""
    Image.fromarray(picture).save(file := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def printable(name: str) -> str:
    """A file's name need not be UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _constant(content: bytes, name: str) -> Handler:
    kind = "text/javascript" if name.endswith(".js") else mimetypes.guess_type(name)[0]

    async def handle(_: web.Request) -> web.Response:
        return web.Response(body=content, content_type=kind, charset="utf-8")

    return handle
