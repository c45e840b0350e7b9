"""`LiveView`: the page, the metrics and the health check of a run."""

import asyncio
import math
import time
from dataclasses import asdict
from typing import Any, Literal

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from acclimate.errors import AcclimateError
from acclimate.serving.status import CameraStatus, Watched
from acclimate.view.history import SECONDS_KEPT, History
from acclimate.view.metrics import health, registry_for
from acclimate.view.server import PageServer, data_url, json_body, json_response, printable

_CAMERAS_ON_A_PAGE = 12


class _Control(msgspec.Struct):
    camera: str
    action: Literal["pause", "resume", "reset"]


class LiveView(PageServer):
    """Serves from the moment it is made until it is closed.

    `address` is a port on loopback, or HOST:PORT. Any host but loopback needs a `token`, which
    is otherwise taken from $ACCLIMATE_TOKEN.
    """

    def __init__(
        self, classifier: Watched, address: int | str, *, token: str | None = None
    ) -> None:
        self._watched, self._history = classifier, History()
        self._registry = registry_for(classifier.status)
        self._sampling: asyncio.Task[None] | None = None
        routes = [
            web.get("/api/state", self._state),
            web.post("/api/control", self._control),
            web.get("/metrics", self._metrics),
            web.get("/health", self._health),
        ]
        super().__init__("live.html", routes, address, token)

    async def _start(self) -> None:
        await super()._start()
        self._sampling = asyncio.create_task(self._sample())

    async def _stop(self) -> None:
        if self._sampling:
            self._sampling.cancel()
        await super()._stop()

    async def _sample(self) -> None:
        while True:
            self._history.sample(self._watched.status().cameras, time.monotonic())
            await asyncio.sleep(1)

    async def _state(self, request: web.Request) -> web.Response:
        status = self._watched.status()
        pages = max(1, math.ceil(len(status.cameras) / _CAMERAS_ON_A_PAGE))
        asked = request.query.get("page", "")[:6]
        page = min(int(asked) if asked.isdecimal() else 0, pages - 1)
        shown = status.cameras[page * _CAMERAS_ON_A_PAGE :][:_CAMERAS_ON_A_PAGE]
        return json_response(
            {
                "model": status.model,
                "method": status.method,
                "engine": status.engine,
                "health": health(status),
                "now": time.monotonic(),
                "span": SECONDS_KEPT,
                "page": page,
                "pages": pages,
                "cameras": [self._describe(camera) for camera in shown],
            }
        )

    def _describe(self, camera: CameraStatus) -> dict[str, Any]:
        return {
            "name": printable(camera.name),
            "up": camera.is_up,
            "error": camera.error and printable(camera.error),
            "paused": camera.paused,
            "version": camera.version,
            "picture": None if camera.picture is None else data_url(camera.picture),
            "prediction": camera.prediction,
            "admitted": camera.admitted,
            "summary": camera.counters.summary(),
            "decisions": [asdict(decision) | {"camera": None} for decision in camera.decisions],
            "history": [point._asdict() for point in self._history.points(camera.name)],
        }

    async def _control(self, request: web.Request) -> web.Response:
        control = await json_body(request, _Control)
        names = {printable(c.name): c.name for c in self._watched.status().cameras}
        if (name := names.get(control.camera)) is None:
            raise web.HTTPNotFound(text="There is no such camera.\n")
        # Both may wait for a swap.
        try:
            if control.action == "reset":
                await asyncio.to_thread(self._watched.reset, name)
            else:
                await asyncio.to_thread(
                    self._watched.pause_learning, name, control.action == "pause"
                )
        except AcclimateError as error:
            raise web.HTTPConflict(text=f"{error}\n") from error
        return json_response({})

    async def _metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _health(self, _: web.Request) -> web.Response:
        report = health(self._watched.status())
        return json_response(report, 503 if report["status"] == "down" else 200)
