"""The sidecar process. Messages come on standard input and go back on standard output."""

import contextlib
import ctypes
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.adapt.messages import Request, Setup, Update
from acclimate.errors import SidecarError, first_line

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # Keep the pipe for replies, so that a library's print can't land in it.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform == "linux":
        _die_first()
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[inbox], daemon=True).start()

    def reply(message: object) -> None:
        pickle.dump(message, replies, protocol=5)
        replies.flush()

    try:
        _serve(inbox, reply)
    except Exception as error:
        with contextlib.suppress(BrokenPipeError):
            reply(SidecarError(f"the sidecar failed: {first_line(error)}"))
    os._exit(1)


def _die_first() -> None:
    """With its parent, even when it hangs; and before it, when memory runs out."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _listen(inbox: queue.SimpleQueue[Any]) -> None:
    """The pipe closes when the parent ends, however it ends, and then so does this process."""
    try:
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(1)


def _serve(inbox: queue.SimpleQueue[Any], reply: Callable[[object], None]) -> None:
    setup: Setup = inbox.get()
    # Imported this late so that a parent which ends meanwhile is noticed.
    from acclimate.adapt.hardware import learner_for_this_machine

    learner = learner_for_this_machine(setup)
    del setup
    reply(None)
    while True:
        request: Request = inbox.get()
        match request:
            case None:
                reply(None)
            case np.ndarray():
                reply(learner.survey(request))
            case Update(progress, lessons, trial):
                learner.resume(progress)
                reply(learner.update(lessons, trial))
