"""The sidecar's main loop. Requests come on standard input, and replies go to standard output."""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from acclimate.adapt.policy.base import Policy
from acclimate.adapt.sidecar.messages import Reply, Request, Setup, TrainingBatch
from acclimate.errors import SidecarError, first_line

if TYPE_CHECKING:
    from acclimate.adapt.learning.learner import Learner

_PR_SET_PDEATHSIG = 1
# A forward and a backward pass, counted in forward passes.
_PASSES_FOR_A_STEP = 3


def answer(request: Request, policy: Policy, learner: Learner) -> Reply:
    """Scores the source model, and trains only if the policy then wants a candidate."""
    began, passes, candidate = time.monotonic(), len(request.probes), None
    source = learner.score_source(np.array(request.probes)) if request.probes else None
    plan = policy.plan(request.check, source)
    if plan.blends:
        frames = map(np.array, [*request.batches, request.probes])
        *batches, probes = map(TrainingBatch, frames, plan.blends)
        learner.resume(None if plan.fallback else request.checkpoint)
        if candidate := learner.update(batches, probes if source else None):
            checkpoint = replace(candidate.checkpoint, blended_frames=plan.blended_frames)
            candidate = replace(candidate, checkpoint=checkpoint)
        passes += _PASSES_FOR_A_STEP * sum(map(len, request.batches)) + len(request.probes)
    return Reply(plan, candidate, time.monotonic() - began, passes)


def main() -> None:
    # Keep the pipe for replies, so that a library's print can't land in it.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if sys.platform == "linux":
        _die_first()

    def send(message: object) -> None:
        pickle.dump(message, replies, protocol=5)
        replies.flush()

    try:
        setup: Setup = pickle.load(sys.stdin.buffer)
        # Imported this late so that the process is tied to its parent while PyTorch loads.
        from acclimate.adapt.learning.hardware import learner_for_this_machine

        policy, learner = setup.policy, learner_for_this_machine(setup)
        del setup
        send(None)
        while True:  # until the pipe closes, which it does however the parent ends
            send(answer(pickle.load(sys.stdin.buffer), policy, learner))
    except Exception as error:
        with contextlib.suppress(BrokenPipeError):
            send(SidecarError(f"the sidecar failed: {first_line(error)}"))
    os._exit(1)


def _die_first() -> None:
    """With its parent, even when it hangs; and before it, when memory runs out."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
