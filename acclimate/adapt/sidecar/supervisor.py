"""Keeps one learning process running for all cameras, and replaces it when it fails."""

import logging
import threading
from collections.abc import Hashable
from concurrent.futures import Future

from acclimate.adapt.policy.base import Policy
from acclimate.adapt.sidecar.messages import Reply, Request, Setup, SidecarSettings
from acclimate.adapt.sidecar.process import SidecarProcess
from acclimate.bundle.folder import Bundle
from acclimate.errors import SidecarError, first_line
from acclimate.runtime.backoff import Backoff

_LONGEST_BACKOFF_SECONDS = 60
# For a process that is busy and never answers. It doubles each time that it runs out.
FIRST_TIMEOUT_SECONDS = 300
# For a caller that can't go on without the sidecar.
_ATTEMPTS = 3

_log = logging.getLogger(__name__)

_Job = tuple[Request, "Future[Reply | None]"]


class Sidecar:
    """It starts at once, loads PyTorch in the background, and answers the cameras in turn.

    The process keeps nothing from one request to the next, so a new one goes on where it left off.
    """

    def __init__(self, bundle: Bundle, policy: Policy, settings: SidecarSettings) -> None:
        self._bundle, self._policy, self._settings = bundle, policy, settings
        self._changed = threading.Condition()
        self._queue: dict[Hashable, _Job] = {}  # one for each camera, oldest first
        self._current: _Job | None = None
        self._process: SidecarProcess | None = None
        self._is_ready = self._has_worked = self._is_stopped = False
        self._timeout, self._failed_attempts = FIRST_TIMEOUT_SECONDS, 0
        self.failure: SidecarError | None = None  # why it is down, until the next one is ready
        self.restarts = 0
        self._thread = threading.Thread(None, self._supervise, "acclimate-sidecar", daemon=True)
        self._thread.start()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def is_busy(self) -> bool:
        """Whether a new request would have to wait."""
        with self._changed:
            is_queued = any(not reply.cancelled() for _, reply in self._queue.values())
            return is_queued or bool(self._current) or not self._is_ready

    def wait_until_ready(self) -> None:
        with self._changed:
            limit = self.restarts + _ATTEMPTS
            self._changed.wait_for(
                lambda: self._is_ready or self._is_stopped or self.restarts >= limit
            )
            if self._is_stopped or not self._is_ready:
                raise self._error()

    def submit(self, camera: Hashable, request: Request) -> "Future[Reply | None]":
        """The result is None if the request was lost with its process. Lock-step loses none.

        Cancel a request to withdraw it. One that the camera sends in its place keeps its turn.
        """
        reply: Future[Reply | None] = Future()
        with self._changed:
            if self._is_stopped:
                reply.set_exception(self._error())
            else:
                self._queue[camera] = request, reply
                self._changed.notify_all()
        return reply

    def close(self) -> None:
        """Abandons the request in progress."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
            if self._process:
                self._process.kill()
        self._thread.join()

    def _supervise(self) -> None:
        backoff = Backoff(_LONGEST_BACKOFF_SECONDS)
        try:
            while (error := self._run_process()) and not self._is_stopped:
                self._note_loss(error)
                seconds = backoff.after_failure()
                _log.warning("Learning restarts in %g s, as %s", seconds, error)
                with self._changed:
                    self._changed.wait_for(lambda: self._is_stopped, seconds)
        except Exception as error:
            self.failure = SidecarError(first_line(error))
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        while self._take_job():
            self._finish_job().set_exception(self._error())

    def _run_process(self) -> SidecarError | None:
        """Why it ended, or None once closed. It raises if the next process would fail alike."""
        try:
            with self._changed:
                if self._is_stopped:
                    return None
                self._process = process = SidecarProcess(self._timeout, self._notify)
        except OSError as error:
            return SidecarError(f"the sidecar can't start: {first_line(error)}")
        try:
            # The graph and not its path, as the bundle's folder may have changed since.
            graph, norms = self._bundle.graph("trainable"), self._bundle.manifest.norms
            process.exchange(Setup(graph, norms, self._policy, self._settings))
            del graph
            self._is_ready, self._has_worked, self.failure = True, True, None
            self._notify()
            while True:
                self._answer_next(process)
        except SidecarError as error:
            if process.failed_by_itself and not self._has_worked:
                raise
            self._timeout *= 2 if process.timed_out else 1
            return error
        finally:
            self._is_ready = False
            process.close()

    def _answer_next(self, process: SidecarProcess) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: process.has_exited or self._is_stopped or self._take_job()
            )
        if not self._current:
            raise process.exit_error()
        reply = process.exchange(self._current[0])
        self._failed_attempts = 0
        self._finish_job().set_result(reply)

    def _note_loss(self, error: SidecarError) -> None:
        if self._settings.lockstep:  # its request stays current, for the next process
            self._failed_attempts += bool(self._current or self._queue)
            if self._failed_attempts == _ATTEMPTS:
                raise SidecarError(f"{error}, {_ATTEMPTS} times in a row")
        elif self._current:
            self._finish_job().set_result(None)
        self.failure, self.restarts = error, self.restarts + 1
        self._notify()

    def _take_job(self) -> bool:
        with self._changed:
            while self._queue and not self._current:
                job = self._queue.pop(next(iter(self._queue)))
                self._current = job if job[1].set_running_or_notify_cancel() else None
            return bool(self._current)

    def _finish_job(self) -> "Future[Reply | None]":
        assert self._current
        (_, reply), self._current = self._current, None
        return reply

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _error(self) -> SidecarError:
        return self.failure or SidecarError("the sidecar is closed")
