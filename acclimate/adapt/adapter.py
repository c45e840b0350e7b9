"""Takes one camera's served frames to the sidecar, on a thread that all cameras share.

It runs in rounds. A round looks at some frames, then waits for the update. In lock-step
the stream waits with it. In the background the stream goes on, and the next round begins with the
first frame that the new state serves. So the background learns exactly as lock-step would from the
frames that it looks at, and the gate's work grows with the updates, not with the frame rate.
A camera has one round in the queue at most, so the cameras take turns.
"""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from acclimate.adapt.auto import AutoRounds
from acclimate.adapt.budget import Budget
from acclimate.adapt.gates import ServedBatch
from acclimate.adapt.messages import Progress
from acclimate.adapt.methods import Recipe
from acclimate.adapt.publisher import Decision, Publisher
from acclimate.adapt.remote import RemoteLearner
from acclimate.adapt.rounds import FixedRounds, Parts, Rounds
from acclimate.adapt.sidecar import Sidecar, SidecarLost
from acclimate.bundle.folder import Bundle
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine
from acclimate.runtime.engines.swap import SwappingEngine

# Looking holds the GIL, and a GPU could keep this thread looking all the time.
_SHORTEST_BACKGROUND_ROUND_SECONDS = 0.1
# Lock-step must be reproducible, so its budget counts forward passes and not real seconds.
_LOCKSTEP_SECONDS_FOR_A_PASS, _PASSES_FOR_A_SWAP = 0.02, 8


@dataclass(frozen=True)
class Gated:
    """The gate has looked at some frames."""

    frame_numbers: Array
    confidence: Array
    entropy: Array
    admitted: Array


class Learning:
    """What the cameras of one classifier share."""

    def __init__(
        self,
        bundle: Bundle,
        recipe: Recipe,
        sidecar: Sidecar,
        odp_engine: Engine | None,
        *,
        lockstep: bool,
        seed: int,
    ) -> None:
        self.bundle, self.recipe, self.sidecar = bundle, recipe, sidecar
        self.odp_engine, self.lockstep, self.seed = odp_engine, lockstep, seed
        self.budget = None if recipe.budget is None else Budget(recipe.budget, time.monotonic)
        self.thread = ThreadPoolExecutor(1, "acclimate-adapt")

    def close(self) -> None:
        self.sidecar.close()
        self.thread.shutdown(cancel_futures=True)


@dataclass
class _Stream:
    """What a reset forgets."""

    rounds: Rounds
    room: int  # frames that this round has yet to look at
    next_round_at: float = 0.0


class Adapter:
    def __init__(
        self,
        learning: Learning,
        camera: str,
        engine: SwappingEngine,
        on_decision: Callable[[Decision], None],
        on_gate: Callable[[Gated], None],
    ) -> None:
        """It goes on from the state that `engine` serves. The functions run on the thread."""
        self._learning, self._camera, self._engine = learning, camera, engine
        self._on_decision, self._on_gate = on_decision, on_gate
        self._account = learning.budget and learning.budget.open()
        self._failure: BaseException | None = None
        self._controls = threading.Lock()
        self._frames = 0
        self._stream = self._new_stream(paused=False)

    @property
    def paused(self) -> bool:
        return self._stream.rounds.publisher.paused

    def batch_limit(self) -> int | None:
        """Lock-step ends a batch where its round ends, so the batch size changes no result."""
        return self._stream.room if self._learning.lockstep else None

    def observe(self, batch: ServedBatch, version: int) -> None:
        stream = self._stream
        self._frames += len(batch)
        if stream.room and version == self._engine.version and self._round_is_open(stream):
            batch = batch.take(np.arange(min(stream.room, len(batch))))
            stream.room -= len(batch)
            work = self._learning.thread.submit(
                self._learn, stream, batch, version, not stream.room
            )
            if self._learning.lockstep:
                work.result()
        if self._failure:
            raise self._failure

    def pause(self, paused: bool) -> None:
        with self._controls:
            self._stream.rounds.publisher.pause(paused)

    def reset(self) -> None:
        """Serve the source model again. An update in progress is dropped when it arrives."""
        with self._controls:
            self._stream.rounds.publisher.retire()
            self._engine.swap(self._learning.bundle.source_state)
            self._stream = self._new_stream(paused=self.paused)

    def close(self) -> None:
        with self._controls:
            self._stream.rounds.publisher.retire()
            if self._account:
                self._account.close()

    def _new_stream(self, *, paused: bool) -> _Stream:
        learning, state = self._learning, self._engine.state
        progress = Progress(dict(state.tensors)) if state.version else None
        learner = RemoteLearner(learning.sidecar, progress, lockstep=learning.lockstep)
        publisher = Publisher(
            self._camera, learning.bundle.source_state, self._engine, learner, self._on_decision
        )
        publisher.pause(paused)
        parts = Parts(learning.bundle.manifest, learning.recipe, learner, publisher)

        def counted_seconds() -> float:
            passes = self._frames + learner.passes + _PASSES_FOR_A_SWAP * publisher.swaps
            return _LOCKSTEP_SECONDS_FOR_A_PASS * passes

        rounds: Rounds
        if learning.recipe.budget and self._account:
            account = self._account
            if learning.lockstep:  # one camera's results mustn't depend on the others
                account = Budget(learning.recipe.budget, counted_seconds).open()
            rounds = AutoRounds(parts, account)
        else:
            rounds = FixedRounds(parts, learning.odp_engine, learning.seed)
        return _Stream(rounds, rounds.length)

    def _round_is_open(self, stream: _Stream) -> bool:
        if self.paused:
            return False
        if self._learning.lockstep or stream.room < stream.rounds.length:
            return True
        if time.monotonic() < stream.next_round_at:
            return False
        stream.next_round_at = time.monotonic() + _SHORTEST_BACKGROUND_ROUND_SECONDS
        return True

    def _learn(self, stream: _Stream, batch: ServedBatch, version: int, ends_round: bool) -> None:
        publisher = stream.rounds.publisher
        if publisher.retired:
            return
        try:
            admitted = stream.rounds.look(batch, version)
            self._on_gate(Gated(batch.frame_numbers, batch.confidence, batch.entropy, admitted))
            if ends_round:
                publisher.frame = int(batch.frame_numbers[-1])
                # The last good state serves on, and the next round asks the next process.
                with contextlib.suppress(SidecarLost):
                    stream.rounds.conclude()
                stream.room = stream.rounds.length
        except Exception as error:
            self._failure = error
