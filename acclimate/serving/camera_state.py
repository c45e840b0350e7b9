"""What is kept for one open camera: its norm state, its adapter and its counters."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from acclimate.adapt.adapter import Adapter
from acclimate.adapt.context import AdaptationContext
from acclimate.adapt.events import Decision, GateEvent
from acclimate.adapt.evidence.batch import ServedBatch
from acclimate.bundle.manifest import CLASS_INDEX, CONFIDENCE, ENTROPY, LOGITS
from acclimate.errors import InputError
from acclimate.graph.structure import Array
from acclimate.runtime.engines.swap import Answers, EnginePool
from acclimate.runtime.results import Prediction
from acclimate.runtime.scoring import familiarity, tempered_confidence
from acclimate.serving.states import States
from acclimate.serving.status import CameraStatus, Counters, total

Outcome = Prediction | InputError

_DECISIONS_KEPT = 8


@dataclass(frozen=True, kw_only=True)
class ServingContext:
    """What all cameras share."""

    pool: EnginePool
    adaptation: AdaptationContext | None
    states: States
    unknown_below: float | None
    on_decision: Callable[[Decision], None] | None
    on_gate: Callable[[GateEvent], None] | None

    @property
    def output_names(self) -> list[str]:
        """A thousand logits for each frame are worth copying only if a calibration reads them."""
        is_calibrated = self.pool.bundle.manifest.calibration is not None
        return [CLASS_INDEX, CONFIDENCE, ENTROPY, *[LOGITS] * is_calibrated]


class CameraState:
    def __init__(self, name: str, context: ServingContext) -> None:
        self.name, self._context, self._manifest = name, context, context.pool.bundle.manifest
        self.counters, self.is_closed = Counters(), False
        self.error: str | None = None  # why the newest frame has no answer
        self._frames_numbered = 0
        self._decisions: deque[Decision] = deque(maxlen=_DECISIONS_KEPT)
        self._newest: tuple[int, Array, Prediction] | None = None
        self._gated: GateEvent | None = None
        self.engine = context.pool.add(name, context.states.claim(name))
        self._saved = self.engine.state
        self._adapter = context.adaptation and Adapter(
            context.adaptation, name, self.engine, self._on_decision, self._on_gate
        )

    def start_clock(self) -> None:
        """The summary's time runs from the first call."""
        self.counters.started = min(self.counters.started, time.perf_counter())

    def number_frames(self, count: int) -> Array:
        self._frames_numbered += count
        return np.arange(self._frames_numbered - count, self._frames_numbered)

    def batch_limit(self) -> int | None:
        """In lock-step, the crops that it may serve before its next update."""
        return self._adapter.batch_limit() if self._adapter else None

    def record(
        self, crops: Array, regions: Array, numbers: Array, answers: Answers, seconds: float
    ) -> list[Outcome]:
        """Turns the engine's answers into predictions, and shows them to the adapter."""
        outputs, calibration = answers.outputs, self._manifest.calibration
        confidence = familiar = outputs[CONFIDENCE]
        is_finite = np.isfinite(confidence)
        if calibration:
            with np.errstate(all="ignore"):
                familiar = familiarity(outputs[LOGITS], confidence, calibration.gates.score)
                confidence = tempered_confidence(outputs[LOGITS], calibration.temperature)
        counters = self.counters
        if self._adapter and is_finite.any():
            scores = outputs[CLASS_INDEX], outputs[CONFIDENCE], outputs[ENTROPY]
            batch = ServedBatch(numbers, crops, *scores, familiar, regions)
            batch = batch if is_finite.all() else batch.take(np.flatnonzero(is_finite))
            self._adapter.observe(batch, answers.version)
        self._context.states.check()
        outcomes = self._outcomes(answers, confidence, familiar, is_finite)
        counters.frames += (served := int(is_finite.sum()))
        counters.float_frames += answers.float_frames
        counters.confidence += float(confidence[is_finite].sum())
        counters.latencies.add(seconds, served)
        counters.finished = time.perf_counter()
        if isinstance(last := outcomes[-1], Prediction):
            self._newest = int(numbers[-1]), crops[-1].copy(), last
        return outcomes

    def note(self, outcome: Outcome) -> None:
        """Counts a frame that has no answer, and remembers whether the newest has one."""
        self.error = None if isinstance(outcome, Prediction) else str(outcome)
        self.counters.unreadable += self.error is not None

    def pause_learning(self, paused: bool) -> None:
        if self._adapter:
            self._adapter.pause(paused)

    def reset(self) -> None:
        if self._adapter:
            self._adapter.reset()
        else:
            self.engine.swap(self._context.pool.bundle.source_state)
        self._save()

    def status(self) -> CameraStatus:
        number, picture, prediction = self._newest or (-1, None, None)
        gated = self._gated if self._gated and self._gated.frame_numbers[-1] == number else None
        return CameraStatus(
            name=self.name,
            counters=total([self.counters]),
            version=self.engine.version,
            paused=bool(self._adapter and self._adapter.paused),
            error=self.error,
            idle_seconds=time.perf_counter() - self.counters.finished,
            decisions=tuple(self._decisions),
            picture=picture,
            prediction=prediction,
            admitted=bool(gated.admitted[-1]) if gated else None,
        )

    def close(self) -> None:
        self.is_closed = True
        if self._adapter:
            self._adapter.close()
        self._save()
        self.engine.close()

    def _outcomes(
        self, answers: Answers, confidence: Array, familiar: Array, is_finite: Array
    ) -> list[Outcome]:
        labels, limit = self._manifest.class_names, self._context.unknown_below
        unknown = [None] * len(familiar) if limit is None else (familiar < limit).tolist()
        classes, version = answers.outputs[CLASS_INDEX].tolist(), answers.version
        return [
            Prediction(index, labels[index], probability, version, is_unknown)
            if finite
            else InputError(
                f"the model's output is not finite for this frame, at version {version}"
            )
            for index, probability, is_unknown, finite in zip(
                classes, confidence.tolist(), unknown, is_finite.tolist(), strict=True
            )
        ]

    def _save(self) -> None:
        if (state := self.engine.state) is not self._saved:
            self._saved = state
            self._context.states.keep(self.name, state)

    def _on_decision(self, decision: Decision) -> None:
        self.counters.verdicts[decision.verdict] += 1
        self._decisions.append(decision)
        self._save()
        if self._context.on_decision:
            self._context.on_decision(decision)

    def _on_gate(self, gated: GateEvent) -> None:
        self.counters.admitted += int(gated.admitted.sum())
        self._gated = gated
        if self._context.on_gate:
            self._context.on_gate(gated)
