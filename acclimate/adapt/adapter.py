"""Takes served frames to the sidecar, on a thread of its own.

It runs in rounds. A round looks at some frames, then waits for the update. In lock-step
the stream waits with it. In the background the stream goes on, and the next round begins with the
first frame that the new state serves. So the background learns exactly as lock-step would from the
frames that it looks at, and the gate's work grows with the updates, not with the frame rate.
"""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from acclimate.adapt.auto import AutoRounds
from acclimate.adapt.budget import Budget
from acclimate.adapt.gates import ServedBatch
from acclimate.adapt.guard import Verdict
from acclimate.adapt.methods import Recipe
from acclimate.adapt.publisher import Decision, Publisher
from acclimate.adapt.rounds import FixedRounds, Parts, Rounds
from acclimate.adapt.sidecar import Sidecar
from acclimate.bundle.folder import Bundle
from acclimate.graph.structure import Array
from acclimate.runtime.engines.base import Engine
from acclimate.runtime.swap import SwappingEngine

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


@dataclass
class _Stream:
    """What a reset forgets."""

    rounds: Rounds
    room: int  # frames that this round has yet to look at
    next_round_at: float = 0.0


class Adapter:
    def __init__(
        self,
        bundle: Bundle,
        recipe: Recipe,
        engine: SwappingEngine,
        odp_engine: Engine | None,
        sidecar: Sidecar,
        *,
        lockstep: bool,
        seed: int,
        on_decision: Callable[[Decision], None] | None = None,
        on_gate: Callable[[Gated], None] | None = None,
    ) -> None:
        """The two functions are called on the adapter's thread."""
        self._bundle, self._recipe, self._engine = bundle, recipe, engine
        self._lockstep, self._seed = lockstep, seed
        self._on_decision = on_decision or (lambda _: None)
        self._on_gate = on_gate or (lambda _: None)
        self.admitted = self._frames = 0
        self.verdicts: Counter[Verdict] = Counter()
        self._odp_engine, self.sidecar = odp_engine, sidecar
        self._thread = ThreadPoolExecutor(1, "acclimate-adapt")
        self._failure: BaseException | None = None
        self._stream = self._new_stream()

    def batch_limit(self) -> int | None:
        """Lock-step ends a batch where its round ends, so the batch size changes no result."""
        return self._stream.room if self._lockstep else None

    def observe(self, batch: ServedBatch, version: int) -> None:
        stream = self._stream
        self._frames += len(batch)
        if stream.room and version == self._engine.version and self._round_is_open(stream):
            batch = batch.take(np.arange(min(stream.room, len(batch))))
            stream.room -= len(batch)
            work = self._thread.submit(self._learn, stream, batch, version, not stream.room)
            if self._lockstep:
                work.result()
        if self._failure:
            raise self._failure

    def wait_until_ready(self) -> None:
        self._thread.submit(self.sidecar.wait_until_ready).result()

    def reset(self) -> None:
        """Serve the source model again. An update in progress is dropped when it arrives."""
        retired, self._stream = self._stream, self._new_stream()
        self._thread.submit(self.sidecar.reset)
        retired.rounds.publisher.retire()

    def close(self) -> None:
        self.sidecar.stop()
        self._thread.shutdown(cancel_futures=True)

    def _new_stream(self) -> _Stream:
        bundle, recipe, sidecar = self._bundle, self._recipe, self.sidecar
        publisher = Publisher(
            bundle.source_state, self._engine, sidecar, self._on_decision, self.verdicts
        )
        parts = Parts(bundle.manifest, recipe, sidecar, publisher)
        rounds: Rounds
        if recipe.budget is None:
            rounds = FixedRounds(parts, self._odp_engine, self._seed)
        else:
            clock = self._counted_seconds if self._lockstep else time.monotonic
            rounds = AutoRounds(parts, Budget(recipe.budget, clock))
        return _Stream(rounds, rounds.length)

    def _counted_seconds(self) -> float:
        swaps = self.verdicts.total() - self.verdicts["hold"]
        passes = self._frames + self.sidecar.passes + _PASSES_FOR_A_SWAP * swaps
        return _LOCKSTEP_SECONDS_FOR_A_PASS * passes

    def _round_is_open(self, stream: _Stream) -> bool:
        if self._lockstep or stream.room < stream.rounds.length:
            return True
        if time.monotonic() < stream.next_round_at:
            return False
        stream.next_round_at = time.monotonic() + _SHORTEST_BACKGROUND_ROUND_SECONDS
        return True

    def _learn(self, stream: _Stream, batch: ServedBatch, version: int, ends_round: bool) -> None:
        if stream is not self._stream:
            return
        try:
            admitted = stream.rounds.look(batch, version)
            self.admitted += int(admitted.sum())
            self._on_gate(Gated(batch.frame_numbers, batch.confidence, batch.entropy, admitted))
            if ends_round:
                stream.rounds.publisher.frame = int(batch.frame_numbers[-1])
                stream.rounds.conclude()
                stream.room = stream.rounds.length
        except Exception as error:
            self._failure = error
