"""The sidecar process. Messages come on standard input and go back on standard output."""

import contextlib
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

import numpy as np

from acclimate.adapt.messages import Lesson
from acclimate.adapt.sidecar import Request, Setup
from acclimate.bundle.folder import Bundle
from acclimate.errors import BundleError, SidecarError, first_line

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def main() -> None:
    # Keep the pipe for replies, so that a library's print can't land in it.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=[inbox], daemon=True).start()

    def reply(message: object) -> None:
        pickle.dump(message, replies)
        replies.flush()

    try:
        _serve(inbox, reply)
    except Exception as error:
        reply(SidecarError(f"the sidecar failed: {first_line(error)}"))
    os._exit(1)


def _listen(inbox: queue.SimpleQueue[Any]) -> None:
    """The pipe closes when the parent ends, however it ends, and then so does this process."""
    with contextlib.suppress(EOFError):
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    os._exit(0)


def _serve(inbox: queue.SimpleQueue[Any], reply: Callable[[object], None]) -> None:
    setup: Setup = inbox.get()
    # The memory is the parent's. Before Python 3.13 attaching would also claim its removal.
    resource_tracker.register = lambda *_: None
    memory = SharedMemory(setup.memory)
    frames = np.ndarray(setup.shape, np.uint8, memory.buf)
    bundle = Bundle(setup.bundle)
    if bundle.fingerprint != setup.fingerprint:
        raise BundleError(f"{setup.bundle} was replaced while the run was starting")
    if _HUGE_PAGES.exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch's own switch for them
    # Imported this late so that a parent which ends meanwhile is noticed.
    from acclimate.adapt.hardware import learner_for_this_machine

    learner = learner_for_this_machine(bundle, setup.recipe, setup.settings)
    del bundle
    reply(True)

    def with_frames(lesson: Lesson) -> Lesson:
        return replace(lesson, frames=frames[lesson.frames])

    while True:
        request: Request = inbox.get()
        match request:
            case np.ndarray():
                reply(learner.survey(frames[request]))
            case "reset":
                learner.reset()
            case "undo":
                learner.undo()
            case lessons, trial:
                reply(learner.update([*map(with_frames, lessons)], trial and with_frames(trial)))
