"""The demo's page."""

import math
import time

import msgspec
from aiohttp import web

from acclimate.demo.comparison import WINDOW_FRAMES, Comparison
from acclimate.demo.weather import FORECAST, WEATHERS
from acclimate.view.server import PageServer, data_url, json_body, json_response

# A browser lets a tab in the background ask once a minute.
_SECONDS_UNTIL_CLOSED = 70


class _Choice(msgspec.Struct):
    weather: str | None


class DemoPage(PageServer):
    def __init__(self, comparison: Comparison, address: int | str, *, slides: bool) -> None:
        """With `slides`, one frame has nothing to do with the next, and the page shows few."""
        self._comparison, self._slides, self._asked_at = comparison, slides, -math.inf
        routes = [web.get("/api/state", self._state), web.post("/api/weather", self._choose)]
        super().__init__("demo.html", routes, address, None)

    @property
    def is_open(self) -> bool:
        return time.monotonic() - self._asked_at < _SECONDS_UNTIL_CLOSED

    async def _state(self, _: web.Request) -> web.Response:
        self._asked_at, comparison = time.monotonic(), self._comparison
        status, frame = comparison.adapting.status(), comparison.newest
        return json_response(
            {
                "model": status.model,
                "engine": status.engine,
                "slides": self._slides,
                "weathers": list(WEATHERS),
                "weather": comparison.weather,
                "chosen": comparison.chosen,
                "rate": comparison.rate,
                "window": WINDOW_FRAMES,
                "span": len(FORECAST),
                "points": [point._asdict() for point in list(comparison.points)],
                "decisions": [d for camera in status.cameras for d in camera.decisions],
                "frame": frame
                and {
                    "clear": data_url(frame.clear),
                    "weathered": data_url(frame.weathered),
                    "answers": frame.answers,
                },
            }
        )

    async def _choose(self, request: web.Request) -> web.Response:
        weather = (await json_body(request, _Choice)).weather
        if weather is not None and weather not in WEATHERS:
            raise web.HTTPBadRequest(text=f"The weather is one of {', '.join(WEATHERS)}.\n")
        self._comparison.chosen = weather
        return json_response({})
