"""One life of the sidecar process, as its parent sees it. `learning.worker` is the other end."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import psutil

from acclimate.errors import SidecarError

# Not multiprocessing, which would run the user's script again. The path is the parent's own.
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from acclimate.adapt.learning.worker import main; main()"
)

# glibc's caches of small blocks pin the gaps between freed tensors, and add 40% to the peak.
# Huge pages save page faults. PyTorch's own switch for them aligns tensors, and widens the gaps.
_ALLOCATOR_SETTINGS = {
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
}

# With a request to answer, and no CPU time used.
MOST_IDLE_SECONDS = 20


class SidecarProcess:
    """On Linux it dies with the thread that made it."""

    def __init__(self, timeout_seconds: float, on_exit: Callable[[], None]) -> None:
        # In a session of its own, Ctrl-C reaches only the parent, which then closes it.
        self._child = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=_ALLOCATOR_SETTINGS | os.environ,
        )
        self.pid = self._child.pid
        self.timed_out = self.failed_by_itself = False
        self._hang: str | None = None
        self._seconds_waited: int | None = None  # None between requests
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(
            None, self._watch, "acclimate-watchdog", [timeout_seconds, on_exit], daemon=True
        ).start()

    @property
    def has_exited(self) -> bool:
        return self._child.poll() is not None

    def exchange(self, request: object) -> Any:
        """Its reply. If this raises SidecarError, the process is of no more use."""
        assert self._child.stdin and self._child.stdout
        self._seconds_waited = 0
        try:
            # If it has died, the read says why.
            with contextlib.suppress(BrokenPipeError):
                pickle.dump(request, self._child.stdin, protocol=5)
                self._child.stdin.flush()
            reply = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self.exit_error() from None
        finally:
            with self._lock:
                self._seconds_waited = None
        if isinstance(reply, SidecarError):
            self.failed_by_itself = True
            raise reply
        return reply

    def exit_error(self) -> SidecarError:
        if (code := self._child.wait()) >= 0:
            self.failed_by_itself = True
            return SidecarError(f"the sidecar ended with status {code}")
        hint = ", perhaps for lack of memory" if code == -9 else ""
        return SidecarError(f"the sidecar {self._hang or f'was killed by signal {-code}{hint}'}")

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(BrokenPipeError), self._child:  # closes the pipes, and waits
            self.kill()

    def _watch(self, timeout_seconds: float, on_exit: Callable[[], None]) -> None:
        """It counts ticks, so that time for which the parent was suspended doesn't count."""
        idle = used = 0
        while not (self._closed.wait(1) or self.has_exited):
            with self._lock, contextlib.suppress(psutil.Error):
                if self._seconds_waited is None or self._hang:
                    continue
                used, before = sum(psutil.Process(self.pid).cpu_times()[:2]), used
                idle = idle + 1 if used == before and self._seconds_waited else 0
                self._seconds_waited += 1
                self.timed_out = self._seconds_waited > timeout_seconds
                if self.timed_out or idle >= MOST_IDLE_SECONDS:
                    self._hang = f"hung: it gave no answer in {self._seconds_waited} s"
                    self.kill()
        on_exit()
