"""One life of the sidecar process, as its parent sees it. `worker` is the other end."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from typing import Any

import psutil

from acclimate.errors import SidecarError

# Not multiprocessing, which would run the user's script again. The path is the parent's own.
_START = "import sys; sys.path[:] = sys.argv[1:]; from acclimate.adapt.worker import main; main()"

# glibc's caches of small blocks pin the gaps between freed tensors, and add 40% to the peak.
# Huge pages save page faults. PyTorch's own switch for them aligns tensors, and widens the gaps.
_ALLOCATOR_SETTINGS = {
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
}

# With a request to answer, and no CPU time used.
MOST_IDLE_SECONDS = 20


class SidecarProcess:
    """On Linux it dies with the thread that made it."""

    def __init__(self) -> None:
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

    def exchange(self, request: object, most_seconds: float) -> Any:
        """Its reply. If this raises SidecarError, the process is of no more use."""
        assert self._child.stdin and self._child.stdout
        answered = threading.Event()
        threading.Thread(target=self._watch, args=[answered, most_seconds], daemon=True).start()
        try:
            # If it has died, the read says why.
            with contextlib.suppress(BrokenPipeError):
                pickle.dump(request, self._child.stdin, protocol=5)
                self._child.stdin.flush()
            reply = pickle.load(self._child.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise self._death() from None
        finally:
            answered.set()
        if isinstance(reply, SidecarError):
            self.failed_by_itself = True
            raise reply
        return reply

    def check_alive(self) -> None:
        if self._child.poll() is not None:
            raise self._death()

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._child:  # closes the pipes, and waits
            self.kill()

    def _death(self) -> SidecarError:
        if (code := self._child.wait()) >= 0:
            self.failed_by_itself = True
            return SidecarError(f"the sidecar ended with status {code}")
        hint = ", perhaps for lack of memory" if code == -9 else ""
        return SidecarError(f"the sidecar {self._hang or f'was killed by signal {-code}{hint}'}")

    def _watch(self, answered: threading.Event, most_seconds: float) -> None:
        """It counts ticks, so that time for which the parent was suspended doesn't count."""
        seconds = idle = used = 0
        with contextlib.suppress(psutil.Error):
            while not (self._hang or answered.wait(1)):
                used, before = sum(psutil.Process(self.pid).cpu_times()[:2]), used
                seconds, idle = seconds + 1, idle + 1 if used == before else 0
                self.timed_out = seconds > most_seconds
                if self.timed_out or idle >= MOST_IDLE_SECONDS:
                    self._hang = f"hung: it gave no answer in {seconds} s"
                    self.kill()
