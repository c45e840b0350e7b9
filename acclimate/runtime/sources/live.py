"""Keeps a live camera connected, and holds its newest frame."""

import logging
import threading
import time
from functools import partial
from typing import NamedTuple

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError
from acclimate.runtime.backoff import Backoff
from acclimate.runtime.sources.capture import Capture
from acclimate.runtime.sources.files import PendingFrame, Place
from acclimate.runtime.sources.streams import Stream
from acclimate.runtime.sources.video_frames import DecodedFrame, prepare_frame

_LONGEST_BACKOFF_SECONDS = 10

_log = logging.getLogger(__name__)


class _Arrival(NamedTuple):
    number: int
    timestamp: float
    content: DecodedFrame | InputError


class LiveFeed:
    """Every frame is decoded, as the next needs it. Only those that are taken become RGB."""

    def __init__(
        self, stream: Stream, preprocessing: Preprocessing, arrived: threading.Event
    ) -> None:
        """It sets `arrived` whenever there is something to take."""
        (address,), self._regions = stream.addresses, stream.regions
        self._name, self._preprocessing, self._arrived = address.name, preprocessing, arrived
        self._capture = Capture(address)
        self._arrivals = self._taken = stream.done
        self._waiting: list[_Arrival] = []  # the newest frame and the newest outage, at most
        self._outage: str | None = None
        self._bug: Exception | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        # A daemon, as a connection attempt can't be interrupted.
        threading.Thread(target=self._run, name="acclimate-camera", daemon=True).start()

    def take(self) -> PendingFrame | None:
        """An outage takes a frame's place, as a damaged frame of a video does."""
        if self._bug:
            raise self._bug
        with self._lock:
            if not self._waiting:
                return None
            index, timestamp, content = self._waiting.pop(0)
            if self._waiting:
                self._arrived.set()
        dropped, self._taken = index - self._taken, index + 1
        place = Place(self._name, index, None, None, timestamp, dropped)
        load = partial(prepare_frame, content, self._preprocessing, self._regions)
        return PendingFrame(place, load, self._regions)

    def close(self) -> None:
        self._closed.set()
        self._capture.stop()

    def _run(self) -> None:
        try:
            self._stay_connected()
        except Exception as error:  # no outage, so trying again won't help: `take` raises it
            self._bug = error
            self._arrived.set()

    def _stay_connected(self) -> None:
        backoff = Backoff(_LONGEST_BACKOFF_SECONDS)
        while not self._closed.is_set():
            cause = self._capture.connect(self._deliver_frame)
            if cause != self._outage and not self._closed.is_set():
                self._outage = cause
                _log.warning("%s is down, and will be tried again: %s", self._name, cause)
                self._deliver(InputError(f"the camera is down: {cause}"))
            self._closed.wait(backoff.after_failure())

    def _deliver_frame(self, decoded: DecodedFrame) -> None:
        if self._outage:
            self._outage = None
            frame = decoded.frame
            _log.info("%s is up, at %d x %d", self._name, frame.width, frame.height)
        self._deliver(decoded)

    def _deliver(self, content: DecodedFrame | InputError) -> None:
        with self._lock:
            others = [a for a in self._waiting if not isinstance(a.content, type(content))]
            self._waiting = [*others, _Arrival(self._arrivals, time.time(), content)]
            self._arrivals += 1
        self._arrived.set()
