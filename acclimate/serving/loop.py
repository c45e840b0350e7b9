"""The serving loop: many sources on one thread. Live ones take turns, and files go in a row."""

import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from acclimate.adapt.evidence.batch import WHOLE_FRAME
from acclimate.errors import InputError
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.results import FrameResult, Prediction
from acclimate.runtime.sources.files import PendingFrame
from acclimate.runtime.sources.prefetch import Decoded, decode, decoded_batches
from acclimate.runtime.sources.streams import Stream
from acclimate.serving.batcher import Request
from acclimate.serving.camera_state import CameraState
from acclimate.serving.cameras import Cameras

if TYPE_CHECKING:
    from acclimate.runtime.sources.live import LiveFeed

# A live batch takes no more frames than the engine serves in this time.
LONGEST_BATCH_SECONDS = 0.1
_LONGEST_IDLE_SECONDS = 0.1

RegionNames = tuple[str | None, ...]  # None for the whole frame


class _Frames(NamedTuple):
    """One camera's part of a step."""

    camera: CameraState
    regions: RegionNames
    decoded: list[Decoded]


class ServingLoop:
    """It opens a camera for each source, and closes it when the source ends."""

    def __init__(self, cameras: Cameras) -> None:
        self._cameras, self._batcher = cameras, cameras.batcher
        self._live: deque[tuple[CameraState, RegionNames, LiveFeed]] = deque()
        self._files: deque[Generator[_Frames, None, None]] = deque()
        self._arrived = threading.Event()
        self._resources = ExitStack()
        self._converters = self._resources.enter_context(
            ThreadPoolExecutor(usable_cores(), "acclimate-convert")
        )

    def step(self) -> list[FrameResult]:
        """Serves the newest frames of some live cameras, and the current file's next ones."""
        self._cameras.check_usable()
        batch = self._next_live_frames() + self._next_file_frames()
        requests = [_request(frames) for frames in batch]
        self._batcher.serve(requests)
        return [result for pair in zip(batch, requests, strict=True) for result in _results(*pair)]

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    @property
    def is_finished(self) -> bool:
        return not (self._live or self._files)

    def add(self, stream: Stream) -> None:
        regions = stream.regions.names if stream.regions else (None,)
        if not stream.is_live:
            self._files.append(self._read_files(stream, regions))
            return
        # FFmpeg takes a while to import, and stills don't need it.
        from acclimate.runtime.sources.live import LiveFeed

        camera = self._open(stream, self._resources)
        feed = LiveFeed(stream, self._cameras.preprocessing, self._arrived)
        self._live.append((camera, regions, self._resources.enter_context(closing(feed))))

    def close(self) -> None:
        with self._resources:
            for frames in self._files:
                frames.close()

    def _open(self, stream: Stream, stack: ExitStack) -> CameraState:
        camera = self._cameras.open(stream.name)
        stack.callback(self._cameras.close, camera)
        camera.start_clock()
        return camera

    def _next_live_frames(self) -> list[_Frames]:
        """Taken only now, so that no frame grows old in a queue."""
        if not self._files:
            self._arrived.wait(_LONGEST_IDLE_SECONDS)
        self._arrived.clear()
        seconds = max(self._batcher.seconds_per_crop, 1e-9)
        room = min(self._batcher.batch_size, LONGEST_BATCH_SECONDS / seconds)
        taken: list[tuple[CameraState, RegionNames, PendingFrame]] = []
        for camera, regions, feed in list(self._live):
            if taken and room < len(regions):
                self._arrived.set()  # the others are first at the next step
                break
            self._live.rotate(-1)
            if frame := feed.take():
                taken.append((camera, regions, frame))
                room -= len(regions)
        decoded = (self._converters.map if taken[1:] else map)(decode, [t[2] for t in taken])
        return [_Frames(*each[:2], [frame]) for each, frame in zip(taken, decoded, strict=True)]

    def _next_file_frames(self) -> list[_Frames]:
        if self._files and (frames := next(self._files[0], None)):
            return [frames]
        if self._files:
            self._files.popleft()
        return []

    def _read_files(self, stream: Stream, regions: RegionNames) -> Generator[_Frames, None, None]:
        # A whole batch would keep the live cameras waiting.
        size = 1 if self._live else max(1, self._batcher.batch_size // len(regions))
        with ExitStack() as stack:
            camera = self._open(stream, stack)
            batches = decoded_batches(stream.frames(self._cameras.preprocessing), size)
            for decoded in stack.enter_context(closing(batches)):
                yield _Frames(camera, regions, decoded)


def _request(frames: _Frames) -> Request:
    arrays = [crops for _, crops in frames.decoded if not isinstance(crops, InputError)]
    parts = [crops.reshape(-1, *crops.shape[-3:]) for crops in arrays] or [np.empty(0)]
    crops = np.concatenate(parts) if parts[1:] else parts[0]
    regions = [number if name else WHOLE_FRAME for number, name in enumerate(frames.regions, 1)]
    return Request(frames.camera, crops, regions)


def _results(frames: _Frames, request: Request) -> list[FrameResult]:
    """One for each region of each frame, even of a frame that couldn't be read."""
    camera, outcomes, results = frames.camera, iter(request.outcomes), []
    for place, crops in frames.decoded:
        fields = dict(vars(place))
        camera.counters.dropped += place.dropped or 0
        for region in frames.regions:
            camera.note(outcome := crops if isinstance(crops, InputError) else next(outcomes))
            prediction = outcome if isinstance(outcome, Prediction) else None
            results.append(
                FrameResult(**fields, prediction=prediction, error=camera.error, region=region)
            )
            fields["dropped"] = place.dropped and 0
    return results
