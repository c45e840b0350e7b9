"""One camera's adaptation loop: look at a round of frames, decide, ask the sidecar, swap.

In lock-step the stream waits at each stage. In the background it goes on, and there are at most
ten rounds a second, so the work doesn't grow with the frame rate.
Only `observe` runs on the serving thread, and only `_swap` on a swap thread.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import replace

from acclimate.adapt.context import AdaptationContext
from acclimate.adapt.events import GateEvent, notify
from acclimate.adapt.evidence.batch import RegionSampler, ServedBatch
from acclimate.adapt.evidence.summary import Evidence
from acclimate.adapt.policy.base import Check, History
from acclimate.adapt.policy.budget import Budget
from acclimate.adapt.policy.guard import Action
from acclimate.adapt.served_state import ServedState
from acclimate.adapt.sidecar.messages import Reply, Request

# Looking holds the GIL, and a GPU could keep the policy thread looking all the time.
_SHORTEST_BACKGROUND_ROUND_SECONDS = 0.1
# Lock-step must be reproducible, so its clock counts forward passes and not real seconds.
_LOCKSTEP_SECONDS_FOR_A_PASS, _PASSES_FOR_A_SWAP = 0.02, 8


class AdaptationLoop:
    def __init__(
        self, context: AdaptationContext, served: ServedState, on_gate: Callable[[GateEvent], None]
    ) -> None:
        self._context, self._policy, self.served = context, context.policy, served
        self._on_gate = on_gate
        self._sampler, self._collector = RegionSampler(), context.new_collector()
        self._history = History(resuming=served.version > 0)
        # In lock-step, one camera's results must not depend on the others.
        self._budget = Budget(self._policy.recipe.budget, 0) if context.lockstep else context.budget
        self._passes = self._frame = 0
        self._shift: float | None = None
        self._next_round_at = 0.0
        self._pending: Future[Reply | None] | None = None  # from a check until it is judged
        self._is_swapping = False
        self._failure: Exception | None = None
        self._caught_up = threading.Event()
        self._start_round()
        context.policy_thread.submit(self._budget.join, self, self._now())

    def observe(self, batch: ServedBatch, version: int) -> None:
        self._passes += len(batch)
        is_wanted = self.room and version == self.served.version and self._is_looking()
        rows = self._sampler.select(batch, self.room if is_wanted else 0)
        if len(rows):
            if self.room == self._round_length:
                self._next_round_at = time.monotonic() + _SHORTEST_BACKGROUND_ROUND_SECONDS
            self.room -= len(rows)
            chosen, ends_round = batch.take(rows), not self.room
            self._caught_up.clear()
            is_posted = self._post(lambda: self._look(chosen, version, ends_round))
            if self._context.lockstep and is_posted and not self.served.is_closed:
                self._caught_up.wait()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        """Call it with `served.lock` held."""
        self.served.is_closed = True
        self._caught_up.set()
        with contextlib.suppress(RuntimeError):  # the context has closed first
            self._context.policy_thread.submit(self._withdraw)

    def _is_looking(self) -> bool:
        if self.served.is_paused or self._failure:
            return False
        has_begun = self.room < self._round_length
        return self._context.lockstep or has_begun or time.monotonic() >= self._next_round_at

    def _start_round(self) -> None:
        self._round_has_ended = False
        self._round_length = self._policy.round_length(self.served.version, self._history)
        self.room = self._round_length  # the rows that this round has yet to look at
        self._caught_up.set()

    def _look(self, batch: ServedBatch, version: int, ends_round: bool) -> None:
        admitted = self._collector.add(batch, version)
        event = GateEvent(batch.frame_numbers, batch.confidence, batch.entropy, admitted)
        notify(self._on_gate, event)
        if not ends_round:
            self._caught_up.set()
            return
        self._round_has_ended = True
        if self._is_swapping:
            return
        evidence = self._evidence()
        # A queued check is withdrawn, and decided again on the newer frames. One that is being
        # made goes on, unless it is for a picture that has gone.
        if self._pending and not self._pending.cancel() and not evidence.conditions_changed:
            self._start_round()
        else:
            self._pending, self._frame = None, int(batch.frame_numbers[-1])
            self._decide(evidence)

    def _evidence(self) -> Evidence:
        checkpoint, in_background = self.served.checkpoint, not self._context.lockstep
        return replace(
            self._collector.end_round(self._round_length),
            version=self.served.version,
            blended_frames=checkpoint.blended_frames if checkpoint else 0,
            budget_level=self._budget.level(self, self._now()),
            in_background=in_background,
            sidecar_is_busy=in_background and self._context.sidecar.is_busy,
        )

    def _decide(self, evidence: Evidence) -> None:
        step, self._history = self._policy.schedule(evidence, self._history)
        if isinstance(step, Check):
            self._ask(step)
        elif step:
            self._act(step, None)
        else:
            self._start_round()

    def _ask(self, check: Check) -> None:
        probes = self._collector.memory.frames(scene.number for scene in check.probes)
        batches = [self._collector.training_frames(numbers) for numbers in check.batches]
        request = Request(check, probes, batches, self.served.checkpoint)
        self._pending = pending = self._context.sidecar.submit(self, request)
        pending.add_done_callback(lambda done: self._post(lambda: self._judge(check, done)))
        if check.evidence.in_background and self._policy.looks_while_waiting:
            self._start_round()

    def _judge(self, check: Check, pending: "Future[Reply | None]") -> None:
        if pending.cancelled():
            return
        reply = pending.result()
        if pending is not self._pending:  # the picture has changed since
            self._budget.spend(self, reply.seconds if reply else 0)
            return
        self._pending = None
        if reply is None:  # the last good state serves on
            self._finish(0)
            return
        plan, candidate = reply.plan, reply.candidate
        action, self._history = self._policy.judge(
            check, plan, candidate.scores if candidate else None
        )
        self._collector.after_check([s.number for s in check.probes], is_shifted=plan.is_shifted)
        self._shift = plan.guard.shift if plan.guard else None
        self._act(action, reply)

    def _act(self, action: Action | None, reply: Reply | None) -> None:
        self._is_swapping = True
        self._post(lambda: self._swap(action, reply), self._context.swap_threads)

    def _swap(self, action: Action | None, reply: Reply | None) -> None:
        checkpoint = reply.candidate.checkpoint if reply and reply.candidate else None
        began = time.monotonic()
        swapped = bool(action and self.served.apply(action, checkpoint, self._frame, self._shift))
        passes = (reply.passes if reply else 0) + _PASSES_FOR_A_SWAP * swapped
        seconds = time.monotonic() - began + (reply.seconds if reply else 0)
        if self._context.lockstep:
            self._passes, seconds = self._passes + passes, _LOCKSTEP_SECONDS_FOR_A_PASS * passes
        self._post(lambda: self._finish(seconds if reply else 0))

    def _finish(self, seconds: float) -> None:
        self._budget.spend(self, seconds)
        self._is_swapping = False
        if self._round_has_ended:
            self._start_round()

    def _withdraw(self) -> None:
        if self._pending:
            self._pending.cancel()
        self._budget.leave(self, self._now())

    def _now(self) -> float:
        lockstep = self._context.lockstep
        return _LOCKSTEP_SECONDS_FOR_A_PASS * self._passes if lockstep else time.monotonic()

    def _post(self, task: Callable[[], None], threads: Executor | None = None) -> bool:
        """Runs it on the policy thread, or on `threads`. `observe` raises what it raises."""

        def run() -> None:
            try:
                if not self.served.is_closed:
                    task()
            except Exception as error:
                self._failure = error
                self._caught_up.set()

        try:
            (threads or self._context.policy_thread).submit(run)
        except RuntimeError:  # the context is closed
            return False
        return True
