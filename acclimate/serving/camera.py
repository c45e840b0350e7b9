"""`Camera`: one stream of frames, with a norm state of its own."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from acclimate.adapt.adapter import Adapter, Gated, Learning
from acclimate.adapt.gates import ServedBatch
from acclimate.adapt.publisher import Decision
from acclimate.bundle.manifest import CLASS_INDEX, CONFIDENCE, ENTROPY, LOGITS
from acclimate.errors import EngineError, InputError
from acclimate.graph.structure import Array
from acclimate.runtime.engines.choice import EngineChoice
from acclimate.runtime.engines.swap import EnginePool
from acclimate.runtime.results import FrameResult, Prediction, Summary
from acclimate.runtime.scoring import familiarity, tempered_confidence
from acclimate.runtime.sources.pictures import Picture, prepare
from acclimate.runtime.sources.prefetch import Decoded
from acclimate.serving.states import States
from acclimate.serving.status import CameraStatus, Tally, total

_DECISIONS_KEPT = 8


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What a classifier lends to each of its cameras."""

    choice: EngineChoice
    pool: EnginePool
    learning: Learning | None
    states: States
    unknown_below: float | None
    on_decision: Callable[[Decision], None]
    on_gate: Callable[[Gated], None]
    on_close: Callable[["Camera"], None]


class Camera:
    """Give it frames from one thread at a time. Any thread may pause it or reset it."""

    def __init__(self, name: str, shared: Shared) -> None:
        self.name, self._shared, self._manifest = name, shared, shared.pool.bundle.manifest
        self.tally = Tally()
        self._decisions: deque[Decision] = deque(maxlen=_DECISIONS_KEPT)
        self._newest: tuple[int, Array, Prediction] | None = None
        self._gated: Gated | None = None
        self._error: str | None = None
        self._closed = False
        self._engine = shared.pool.add(name, shared.states.claim(name))
        self._kept = self._engine.state
        self._adapter = shared.learning and Adapter(
            shared.learning, name, self._engine, self._on_decision, self._on_gate
        )

    def predict(self, frame_rgb: Picture) -> Prediction:
        """For a Pillow image, or a uint8 array shaped (height, width, 3), of any size."""
        return self.predict_batch([frame_rgb])[0]

    def predict_batch(self, frames_rgb: Iterable[Picture]) -> list[Prediction]:
        self.begin()
        prepared = (prepare(frame, self._manifest.preprocessing) for frame in frames_rgb)
        predictions = []
        while batch := list(islice(prepared, self._shared.choice.batch_size)):
            predictions += self.predict_prepared(np.stack(batch))
        return predictions

    def predict_prepared(self, frames_rgb: Array) -> list[Prediction]:
        """For uint8 frames that are already resized and cropped: (count, *size_hw, 3)."""
        self.begin()
        shape, most = (*self._manifest.preprocessing.size_hw, 3), self._shared.choice.batch_size
        if frames_rgb.dtype != np.uint8 or frames_rgb.shape[1:] != shape:
            raise InputError(
                f"prepared frames must be uint8, each shaped {shape}; "
                f"got {frames_rgb.dtype} shaped {frames_rgb.shape}"
            )
        predictions: list[Prediction] = []
        while len(remaining := frames_rgb[len(predictions) :]):
            limit = (self._adapter and self._adapter.batch_limit()) or most
            predictions += self._serve(remaining[: min(limit, most)])
        return predictions

    def results_for(self, batch: list[Decoded]) -> list[FrameResult]:
        """For a source's frames, of which some may be errors."""
        readable = [frame for _, frame in batch if isinstance(frame, np.ndarray)]
        predictions = iter(self.predict_prepared(np.stack(readable)) if readable else ())
        results = []
        for place, frame in batch:
            self._error = str(frame) if isinstance(frame, InputError) else None
            self.tally.unreadable += self._error is not None
            self.tally.dropped += place.dropped or 0
            prediction = None if self._error else next(predictions)
            results.append(FrameResult(**vars(place), prediction=prediction, error=self._error))
        return results

    def pause_learning(self, paused: bool = True) -> None:
        """The state that serves stays as it is, until this is called with False."""
        if self._adapter:
            self._adapter.pause(paused)

    def reset(self) -> None:
        """Forget all adaptation, and serve version 0 again."""
        self.begin()
        if self._adapter:
            self._adapter.reset()
        else:
            self._engine.swap(self._shared.pool.bundle.source_state)
        self._keep_state()

    def summary(self) -> Summary:
        return self.tally.summary()

    def status(self) -> CameraStatus:
        number, picture, prediction = self._newest or (-1, None, None)
        gated = self._gated
        return CameraStatus(
            name=self.name,
            tally=total([self.tally]),
            version=self._engine.version,
            paused=bool(self._adapter and self._adapter.paused),
            error=self._error,
            idle_seconds=time.perf_counter() - self.tally.finished,
            decisions=tuple(self._decisions),
            picture=picture,
            prediction=prediction,
            admitted=bool(gated.admitted[-1])
            if gated and gated.frame_numbers[-1] == number
            else None,
        )

    def begin(self) -> None:
        """The summary's time runs from the first call."""
        if self._closed:
            raise InputError(f"the camera {self.name} is closed; use it inside its `with` block")
        self.tally.started = min(self.tally.started, time.perf_counter())

    def close(self) -> None:
        """Gives up its engine and its part of the budget."""
        if self._closed:
            return
        self._closed = True
        if self._adapter:
            self._adapter.close()
        self._keep_state()
        self._engine.close()
        self._shared.on_close(self)

    def _serve(self, frames: Array) -> list[Prediction]:
        began, tally, limit = time.perf_counter(), self.tally, self._shared.unknown_below
        calibration, outputs = self._manifest.calibration, [CLASS_INDEX, CONFIDENCE, ENTROPY]
        names = [*outputs, LOGITS] if calibration else outputs
        ((version, results, _),) = self._shared.pool.run([(self._engine, frames)], names)
        tally.latencies.add(time.perf_counter() - began, len(frames))
        class_index, confidence, entropy, *logits = results.values()
        if not np.isfinite(confidence).all():
            raise EngineError(f"{self._shared.choice} overflowed on a frame, at version {version}")
        reported = familiar = confidence
        if calibration:
            reported = tempered_confidence(logits[0], calibration.temperature)
            familiar = familiarity(logits[0], confidence, calibration.gates.score)
        if self._adapter:
            numbers = tally.frames + np.arange(len(frames))
            batch = ServedBatch(numbers, frames, class_index, confidence, entropy, familiar)
            self._adapter.observe(batch, version)
        self._shared.states.check()
        labels = self._manifest.class_names
        predictions = [
            Prediction(
                index, labels[index], sure, version, None if limit is None else score < limit
            )
            for index, sure, score in zip(
                class_index.tolist(), reported.tolist(), familiar.tolist(), strict=True
            )
        ]
        tally.frames += len(frames)
        tally.confidence += float(reported.sum())
        tally.finished = time.perf_counter()
        self._newest = tally.frames - 1, frames[-1].copy(), predictions[-1]
        return predictions

    def _keep_state(self) -> None:
        if (state := self._engine.state) is not self._kept:
            self._kept = state
            self._shared.states.keep(self.name, state)

    def _on_decision(self, decision: Decision) -> None:
        self.tally.verdicts[decision.verdict] += 1
        self._decisions.append(decision)
        self._keep_state()
        self._shared.on_decision(decision)

    def _on_gate(self, gated: Gated) -> None:
        self.tally.admitted += int(gated.admitted.sum())
        self._gated = gated
        self._shared.on_gate(gated)
