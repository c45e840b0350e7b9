"""The serving process's handle on the learning process. `worker` is the other end."""

import contextlib
import math
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any, Literal, cast, get_args

import numpy as np

from acclimate.adapt.messages import Candidate, Lesson, Survey
from acclimate.adapt.methods import Recipe
from acclimate.bundle.folder import Bundle
from acclimate.errors import InputError, SidecarError
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Device
from acclimate.runtime.prefetch import usable_cores

# Not multiprocessing, which would run the user's script again. The path is the parent's own.
_START = "import sys; sys.path[:] = sys.argv[1:]; from acclimate.adapt.worker import main; main()"

# glibc's caches of small blocks pin the gaps between freed tensors, and add 40% to the peak.
_ALLOCATOR_SETTINGS = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


@dataclass(frozen=True, kw_only=True)
class SidecarSettings:
    device: Device
    threads: int
    mixed_precision: bool
    memory_gb: float | None = None  # None for a share of the device's memory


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
        device=cast(Device, device),
        threads=threads,
        mixed_precision=precision == "mixed",
        memory_gb=memory_gb,
    )


@dataclass(frozen=True)
class Setup:
    bundle: Path
    fingerprint: str
    recipe: Recipe
    memory: str
    shape: tuple[int, ...]
    settings: SidecarSettings


# The slots to survey, an update's lessons and trial, or what to forget.
Request = Array | tuple[Sequence[Lesson], Lesson | None] | Literal["reset", "undo"]

# A forward and a backward pass, counted in forward passes.
_PASSES_FOR_A_STEP = 3


class Sidecar:
    """Starts at once and loads PyTorch in the background. Frames reach it through `frames`."""

    def __init__(self, bundle: Bundle, recipe: Recipe, settings: SidecarSettings) -> None:
        shape = (recipe.scene_slots.stop, *bundle.manifest.preprocessing.size_hw, 3)
        self._memory = SharedMemory(create=True, size=math.prod(shape))
        self.frames: Array = np.ndarray(shape, np.uint8, self._memory.buf)
        # In a session of its own, Ctrl-C reaches only the parent, which then closes it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=_ALLOCATOR_SETTINGS | os.environ,
        )
        self._send(
            Setup(bundle.path, bundle.fingerprint, recipe, self._memory.name, shape, settings)
        )
        self._ready = False
        self.passes = 0  # of one frame, so far

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_ready(self) -> None:
        self._ready = self._ready or self._receive()

    def survey(self, slots: Array) -> Survey:
        self.passes += len(slots)
        return cast(Survey, self._ask(slots))

    def update(self, lessons: Sequence[Lesson], trial: Lesson | None = None) -> Candidate | None:
        """As `Learner.update`, with slots of `frames` in the place of frames."""
        self.passes += _PASSES_FOR_A_STEP * sum(len(lesson.frames) for lesson in lessons)
        self.passes += len(trial.frames) if trial else 0
        return cast(Candidate | None, self._ask((lessons, trial)))

    def reset(self) -> None:
        self._send("reset")

    def undo(self) -> None:
        self._send("undo")

    def stop(self) -> None:
        """Abandon the update in progress, which wakes the thread that waits for it."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Nothing may touch `frames` afterwards."""
        self.stop()
        with contextlib.suppress(BrokenPipeError), self._process:  # closes the pipes
            self._memory.close()
            self._memory.unlink()

    def _ask(self, request: Request) -> Any:
        self.wait_until_ready()
        self._send(request)
        return self._receive()

    def _send(self, message: Setup | Request) -> None:
        assert self._process.stdin
        # If it has died, the next read says why.
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def _receive(self) -> Any:
        assert self._process.stdout
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            code = self._process.wait()
            hint = ", perhaps for lack of memory: try a smaller buffer" if code == -9 else ""
            how = f"was killed by signal {-code}{hint}" if code < 0 else f"ended with status {code}"
            raise SidecarError(f"the sidecar {how}") from None
        if isinstance(reply, SidecarError):
            raise reply
        return reply
