"""Packs the crops of many cameras into the engine's batches.

Nothing waits for a batch to fill. What comes while one is running, from any thread, joins the next.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from acclimate.graph.structure import Array
from acclimate.runtime.engines.swap import Answers
from acclimate.serving.camera_state import CameraState, Outcome, ServingContext


class Request:
    """One camera's crops, frame after frame, and what became of them."""

    def __init__(self, camera: CameraState, crops: Array, regions: Sequence[int]) -> None:
        """`regions` are those of one frame's crops."""
        frames = len(crops) // len(regions)
        self.camera, self.crops, self.regions = camera, crops, np.tile(regions, frames)
        self.frame_numbers = camera.number_frames(frames).repeat(len(regions))
        self.outcomes: list[Outcome] = []


class _Call(NamedTuple):
    """One thread's part of a batch."""

    parts: list[tuple[CameraState, Array]]
    reply: Future[list[Answers]]

    @property
    def size(self) -> int:
        return sum(len(crops) for _, crops in self.parts)


class Batcher:
    def __init__(self, context: ServingContext, batch_size: int) -> None:
        self._pool, self._output_names = context.pool, context.output_names
        self.batch_size = batch_size
        self.seconds_per_crop = 0.0  # in the last batch
        self._waiting: deque[_Call] = deque()
        self._turn, self._is_running = threading.Condition(), False

    def serve(self, requests: Sequence[Request]) -> None:
        """Fills in their outcomes. Each is from another camera."""
        while spans := self._next_batch(requests):
            began = time.perf_counter()
            answers = self._run([(request.camera, request.crops[span]) for request, span in spans])
            seconds = time.perf_counter() - began
            for (request, span), own in zip(spans, answers, strict=True):
                rows = request.crops[span], request.regions[span], request.frame_numbers[span]
                request.outcomes += request.camera.record(*rows, own, seconds)

    def _next_batch(self, requests: Sequence[Request]) -> list[tuple[Request, slice]]:
        spans, room = [], self.batch_size
        for request in requests:
            done = len(request.outcomes)
            if count := min(len(request.crops) - done, request.camera.batch_limit() or room, room):
                spans.append((request, slice(done, done + count)))
                room -= count
        return spans

    def _run(self, parts: list[tuple[CameraState, Array]]) -> list[Answers]:
        """The thread that finds the engine free runs it for all who are waiting."""
        own = _Call(parts, Future())
        self._waiting.append(own)
        while True:
            with self._turn:
                self._turn.wait_for(lambda: own.reply.done() or not self._is_running)
                if own.reply.done():
                    return own.reply.result()
                self._is_running = True
            try:
                self._run_waiting(own)
            finally:
                with self._turn:
                    self._is_running = False
                    self._turn.notify_all()

    def _run_waiting(self, own: _Call) -> None:
        calls = [self._waiting.popleft()]
        size = calls[0].size
        while self._waiting and size + self._waiting[0].size <= self.batch_size:
            calls.append(self._waiting.popleft())
            size += calls[-1].size
        batch = [(camera.engine, crops) for call in calls for camera, crops in call.parts]
        began = time.perf_counter()
        try:
            answers = iter(self._pool.run(batch, self._output_names))
        except Exception as error:
            for call in calls:
                call.reply.set_exception(error)
        except BaseException:  # Ctrl-C is for this thread alone
            self._waiting.extendleft(call for call in reversed(calls) if call is not own)
            raise
        else:
            self.seconds_per_crop = (time.perf_counter() - began) / size
            for call in calls:
                call.reply.set_result([next(answers) for _ in call.parts])
