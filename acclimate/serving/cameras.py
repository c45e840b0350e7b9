"""The open cameras of one process."""

import os
import threading

from acclimate.errors import InputError
from acclimate.serving.batcher import Batcher
from acclimate.serving.camera_state import CameraState, ServingContext
from acclimate.serving.status import CameraStatus, Counters, total

MAX_CAMERAS = 256


class Cameras:
    def __init__(self, context: ServingContext, batch_size: int, *, on_gpu: bool) -> None:
        self.context, self.batcher = context, Batcher(context, batch_size)
        self.preprocessing = context.pool.bundle.manifest.preprocessing
        # A GPU's engines are slow to build, and may not fit. A CPU's can wait for the first swap.
        self._reserves_engines = on_gpu and context.adaptation is not None
        self._open: dict[str, CameraState] = {}
        self._closed_counters, self._is_closed = Counters(), False
        self._pid = os.getpid()
        # Opening a camera may load its state, which must not hold up the others.
        self._lock, self._opening = threading.Lock(), threading.Lock()

    @property
    def names(self) -> list[str]:
        return list(self._open)

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise InputError(
                "the classifier belongs to another process, and its threads don't survive a fork. "
                "Make one in each process, after the fork"
            )
        if self._is_closed:
            raise InputError("the classifier is closed; use it inside its `with` block")

    def open(self, name: str) -> CameraState:
        """The one of that name, which is opened on first use."""
        self.check_usable()
        if not isinstance(name, str):
            raise InputError(f"a camera's name must be text, not {name!r}")
        if camera := self._open.get(name):
            return camera
        with self._opening:
            if name not in self._open:
                if len(self._open) == MAX_CAMERAS:
                    raise InputError(f"one process serves up to {MAX_CAMERAS} cameras at a time")
                if self._reserves_engines:
                    self.context.pool.reserve(len(self._open) + 1)
                self._open[name] = CameraState(name, self.context)
            return self._open[name]

    def close(self, camera: CameraState) -> None:
        with self._opening:
            if not camera.is_closed:
                camera.close()
                with self._lock:
                    del self._open[camera.name]
                    self._closed_counters = total([self._closed_counters, camera.counters])

    def close_all(self) -> None:
        self._is_closed = True
        for camera in list(self._open.values()):
            self.close(camera)

    def counters(self) -> Counters:
        """Over all cameras, open or closed."""
        with self._lock:
            return total(
                [self._closed_counters, *(each.counters for each in list(self._open.values()))]
            )

    def statuses(self) -> list[CameraStatus]:
        return [camera.status() for camera in list(self._open.values())]
