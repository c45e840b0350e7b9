"""Serves many sources from one thread. Live ones take turns, and files go one after another."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import islice
from typing import TYPE_CHECKING

from acclimate.bundle.manifest import Preprocessing
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.results import FrameResult
from acclimate.runtime.sources.prefetch import decode, decoded_batches
from acclimate.runtime.sources.streams import Stream
from acclimate.serving.camera import Camera

if TYPE_CHECKING:
    from acclimate.runtime.sources.live import LiveFeed

_LONGEST_WAIT_SECONDS = 0.1


class Rota:
    def __init__(
        self, open_camera: Callable[[str], Camera], preprocessing: Preprocessing, batch_size: int
    ) -> None:
        """It closes each camera when its source ends."""
        self._open_camera, self._preprocessing = open_camera, preprocessing
        self._batch_size = batch_size
        self._live: list[tuple[Camera, LiveFeed]] = []
        self._files: deque[Generator[list[FrameResult], None, None]] = deque()
        self._arrived = threading.Event()
        self._resources = ExitStack()
        self._converters = self._resources.enter_context(
            ThreadPoolExecutor(usable_cores(), "acclimate-convert")
        )

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    @property
    def is_finished(self) -> bool:
        return not (self._live or self._files)

    def add(self, stream: Stream) -> None:
        if not stream.is_live:
            self._files.append(self._file_batches(stream))
            return
        # FFmpeg takes a while to import, and stills don't need it.
        from acclimate.runtime.sources.live import LiveFeed

        camera = self._resources.enter_context(closing(self._open_camera(stream.name)))
        camera.begin()
        feed = LiveFeed(stream, self._preprocessing, self._arrived)
        self._live.append((camera, self._resources.enter_context(closing(feed))))

    def turn(self) -> Iterator[FrameResult]:
        """The newest frame of each live camera that has one, and a batch of the current file."""
        if not self._files:
            self._arrived.wait(_LONGEST_WAIT_SECONDS)
        self._arrived.clear()
        # Taken only as the last group is done, so that no frame grows old in a queue.
        ready = ((camera, frame) for camera, feed in self._live if (frame := feed.take()))
        while group := dict(islice(ready, max(1, usable_cores() // 2))):
            convert = self._converters.map if len(group) > 1 else map
            for camera, decoded in zip(group, convert(decode, group.values()), strict=True):
                yield from camera.results_for([decoded])
        if self._files:
            if batch := next(self._files[0], None):
                yield from batch
            else:
                self._files.popleft()

    def close(self) -> None:
        with self._resources:
            for batches in self._files:
                batches.close()

    def _file_batches(self, stream: Stream) -> Generator[list[FrameResult], None, None]:
        # A whole batch would keep the live cameras waiting.
        size = 1 if self._live else self._batch_size
        with (
            closing(self._open_camera(stream.name)) as camera,
            closing(decoded_batches(stream.frames(self._preprocessing), size)) as batches,
        ):
            camera.begin()
            yield from map(camera.results_for, batches)
