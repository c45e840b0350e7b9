"""Keeps one learning process running for all cameras, and replaces it when it fails."""

import contextlib
import logging
import math
import queue
import threading
from concurrent.futures import Future
from typing import Any, get_args

from acclimate.adapt.messages import Request, Setup, SidecarSettings
from acclimate.adapt.methods import Recipe
from acclimate.adapt.process import SidecarProcess
from acclimate.bundle.folder import Bundle
from acclimate.errors import InputError, SidecarError, first_line
from acclimate.runtime.backoff import Backoff
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.engines.base import Device

_LONGEST_BACKOFF_SECONDS = 60
# For a process that is busy and never answers. It doubles each time that it runs out.
_PATIENCE_SECONDS = 300

_log = logging.getLogger(__name__)


class SidecarLost(SidecarError):
    """A request was lost with its process. Another process is on its way."""


def sidecar_settings(
    device: str, precision: str, memory_gb: float | None, *, lockstep: bool
) -> SidecarSettings:
    if device not in get_args(Device):
        raise InputError(f"the sidecar's device must be cpu or cuda, not '{device}'")
    if precision not in ("mixed", "fp32"):
        raise InputError(f"the sidecar's precision must be mixed or fp32, not '{precision}'")
    if memory_gb is not None and not 0 < memory_gb < math.inf:
        raise InputError(f"the sidecar's memory must be a positive number of GB, not {memory_gb}")
    # In the background it shares the cores with serving.
    threads = usable_cores() if lockstep else max(1, usable_cores() // 2)
    return SidecarSettings(
        device=device,
        threads=threads,
        mixed_precision=precision == "mixed",
        memory_gb=memory_gb,
    )


class Sidecar:
    """It starts at once, and loads PyTorch in the background.

    The process keeps nothing from one request to the next, so a new one goes on where it left off.
    """

    def __init__(self, bundle: Bundle, recipe: Recipe, settings: SidecarSettings) -> None:
        self._bundle, self._recipe, self._settings = bundle, recipe, settings
        self._requests: queue.SimpleQueue[tuple[Request, Future[Any]] | None] = queue.SimpleQueue()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._process: SidecarProcess | None = None
        self._patience, self._has_worked = _PATIENCE_SECONDS, False
        self.failure: SidecarError | None = None  # why it is down, until the next one is ready
        self.restarts = 0
        self._thread = threading.Thread(
            target=self._supervise, name="acclimate-sidecar", daemon=True
        )
        self._thread.start()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def ask(self, request: Request) -> Any:
        """Raises SidecarLost if asking again may help, and a plain SidecarError if not."""
        reply: Future[Any] = Future()
        with self._lock:
            if self._stopped.is_set():
                raise self.failure or SidecarError("the sidecar is closed")
            self._requests.put((request, reply))
        return reply.result()

    def close(self) -> None:
        """Abandons the request in progress, which wakes the thread that waits for it."""
        with self._lock:
            self._stopped.set()
            self._requests.put(None)
            if self._process:
                self._process.kill()
        self._thread.join()

    def _supervise(self) -> None:
        backoff = Backoff(_LONGEST_BACKOFF_SECONDS)
        try:
            while not self._stopped.is_set():
                try:
                    self._live()
                except SidecarLost as error:
                    self.failure = error
                    self._refuse_waiting()
                    if not self._stopped.is_set():
                        seconds = backoff.after_failure()
                        _log.warning("Learning restarts in %g s, as %s", seconds, error)
                        self.restarts += 1
                        self._stopped.wait(seconds)
        except Exception as error:
            self.failure = SidecarError(first_line(error))
        with self._lock:
            self._stopped.set()
        self._refuse_waiting()

    def _live(self) -> None:
        """Returns once it is closed."""
        try:
            with self._lock:
                if self._stopped.is_set():
                    return
                self._process = process = SidecarProcess()
        except OSError as error:
            raise SidecarLost(f"the sidecar can't start: {first_line(error)}") from error
        reply: Future[Any] = Future()
        try:
            # The graph and not its path, as the bundle's folder may have changed since.
            graph, norms = self._bundle.graph("trainable"), self._bundle.manifest.norms
            process.exchange(Setup(graph, norms, self._recipe, self._settings), self._patience)
            del graph
            self._has_worked, self.failure = True, None
            while waiting := self._next_request(process):
                request, reply = waiting
                reply.set_result(process.exchange(request, self._patience))
        except SidecarError as error:
            if process.failed_by_itself and not self._has_worked:
                raise  # its settings are at fault, and the next would fail alike
            self._patience *= 2 if process.timed_out else 1
            self.failure = SidecarLost(error)
            raise self.failure from None
        finally:
            if not reply.done():
                reply.set_exception(self.failure or SidecarError("the sidecar is closed"))
            process.close()

    def _next_request(self, process: SidecarProcess) -> tuple[Request, Future[Any]] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._requests.get(timeout=1)
            process.check_alive()

    def _refuse_waiting(self) -> None:
        while not self._requests.empty():
            if waiting := self._requests.get():
                waiting[1].set_exception(self.failure or SidecarError("the sidecar is closed"))
