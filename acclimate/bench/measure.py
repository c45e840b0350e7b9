"""Runs one cell through the same `Classifier` and decoding as `acclimate run`."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import psutil

from acclimate.adapt.events import Decision, GateEvent
from acclimate.adapt.methods import Recipe
from acclimate.bench import clocks
from acclimate.bench.cells import BASELINE, LOCKSTEP, Cell, Measurement, parse_clock
from acclimate.bench.metrics import auroc, calibration_error
from acclimate.bench.rendering import StreamFrame
from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import ODP_DEGREES
from acclimate.classifier import Classifier
from acclimate.errors import EngineError, InputError
from acclimate.graph.structure import Array
from acclimate.runtime.engines.choice import EngineChoice
from acclimate.runtime.results import Prediction
from acclimate.runtime.sources.files import PendingFrame, Place
from acclimate.runtime.sources.prefetch import decoded_batches

_MOST_TIME_BINS, _FEWEST_FRAMES_IN_A_BIN = 48, 64
_ODP_SAMPLE = 256


def measure(
    cell: Cell,
    bundle: Bundle,
    engine: EngineChoice,
    stream: list[StreamFrame],
    report_position: Callable[[int], None],
) -> Measurement:
    """Call it in a new process, or the memory figures include what ran before."""
    (name, options), recipe = cell.name_and_options, cell.recipe(bundle.manifest)
    engine = replace(engine, precision=cell.precision or engine.precision)
    rate, batch_size = parse_clock(cell.clock), engine.batch_size
    gated: list[GateEvent] = []
    decisions: list[Decision] = []
    predict: clocks.Predict
    with _PeakMemory() as memory, contextlib.ExitStack() as stack:
        if recipe and name == BASELINE:
            from acclimate.bench.baseline import EagerMotta, published_module

            method = EagerMotta(
                published_module(bundle), bundle.manifest, recipe, engine.device, cell.seed
            )
            predict, batch_size = method.predict_prepared, recipe.update_every
            gated, decisions = method.gated, method.decisions
        else:
            classifier = Classifier(
                bundle,
                method=name,
                options=options,
                engine=engine.name,
                precision=engine.precision,
                batch_size=batch_size,
                lockstep=cell.clock == LOCKSTEP,
                seed=cell.seed,
                on_decision=decisions.append,
                on_gate=gated.append,
            )
            stack.enter_context(classifier).wait_until_ready()
            predict = partial(_predict_all, classifier)
        batches = _decoded(stream, bundle, batch_size)
        if rate and cell.deadline_ms:
            clock = clocks.paced(batches, predict, rate, cell.deadline_ms / 1000, batch_size)
        else:
            clock = clocks.unpaced(batches, predict)
        began, answers = time.perf_counter(), []
        for answer in clock:
            answers.append(answer)
            report_position(answer.position)
        seconds = time.perf_counter() - began

    labels = np.array([-1 if frame.label is None else frame.label for frame in stream])
    wanted = labels >= 0
    # Events count the frames that reached the classifier.
    positions = np.array([answer.position for answer in answers])
    in_time = np.array([answer.in_time for answer in answers])
    confidence = np.array([answer.prediction.confidence for answer in answers])
    correct = np.array([answer.prediction.class_index for answer in answers]) == labels[positions]
    wrong = np.ones(len(stream), bool)
    wrong[positions] = ~(correct & in_time)

    def error(part: Array) -> float | None:
        return _percent(wrong[part][wanted[part]])

    published = [decision for decision in decisions if decision.verdict == "publish"]
    everything = np.arange(len(stream))
    time_bins = int(np.clip(len(stream) // _FEWEST_FRAMES_IN_A_BIN, 2, _MOST_TIME_BINS))
    latencies = 1000 * np.quantile([answer.latency for answer in answers], [0.5, 0.99])
    ece = calibration_error(confidence[wanted[positions]], correct[wanted[positions]])
    gate_auroc, purity = _gate_quality(gated, recipe, wanted[positions])
    if recipe and recipe.max_odp_degrees is not None:
        gate_auroc = _odp_auroc(stream, wanted, bundle, engine)
    return Measurement(
        error=100 * float(wrong[wanted].mean()),
        late_error=error(everything[len(stream) // 2 :]),
        frames_per_second=float(in_time.sum() / seconds),
        latency_p50_ms=float(latencies[0]),
        latency_p99_ms=float(latencies[1]),
        missed=100 * float(1 - in_time.sum() / len(stream)),
        serving_memory_mb=memory.own / 1e6,
        sidecar_memory_mb=memory.children / 1e6 or None,
        updates=len(published),
        staleness_frames=_staleness(published, answers),
        gate_auroc=gate_auroc,
        confidence_auroc=auroc(confidence, wanted[positions]),
        gate_purity=purity,
        calibration_error=None if ece is None else 100 * ece,
        frames=len(stream),
        error_over_time=[error(part) for part in np.array_split(everything, time_bins)],
    )


def _predict_all(classifier: Classifier, frames: Array) -> list[Prediction]:
    """A cell's figures would mislead if frames were left out of them."""
    predictions = list(filter(None, classifier.predict_prepared(frames)))
    if len(predictions) < len(frames):
        raise EngineError(f"{classifier.engine} overflowed on a frame")
    return predictions


def _decoded(stream: list[StreamFrame], bundle: Bundle, batch_size: int) -> Iterator[list[Array]]:
    preprocessing = bundle.manifest.preprocessing
    pending = (
        PendingFrame(Place("bench", position, frame.file), partial(frame.load, preprocessing))
        for position, frame in enumerate(stream)
    )
    for batch in decoded_batches(pending, batch_size):
        frames = []
        for _, frame in batch:
            if isinstance(frame, InputError):
                raise frame
            frames.append(frame)
        yield frames


def _percent(flags: Array) -> float | None:
    return 100 * float(flags.mean()) if len(flags) else None


def _gate_quality(
    gated: list[GateEvent], recipe: Recipe | None, wanted: Array
) -> tuple[float | None, float | None]:
    """The AUROC of the gate's free score, and the share of wanted frames in what it let in."""
    if not recipe or not gated or wanted.all():
        return None, None
    seen = wanted[np.concatenate([event.frame_numbers for event in gated])]
    admitted = np.concatenate([event.admitted for event in gated])
    if recipe.entropy_margin is not None:
        entropy = np.concatenate([event.entropy for event in gated])
        return auroc(-entropy, seen), _percent(seen[admitted & (entropy < recipe.entropy_margin)])
    confidence = np.concatenate([event.confidence for event in gated])
    score = None if recipe.min_confidence is None else auroc(confidence, seen)
    return score, _percent(seen[admitted])


def _odp_auroc(
    stream: list[StreamFrame], wanted: Array, bundle: Bundle, engine: EngineChoice
) -> float | None:
    """Scored afterwards: in the run, the engine saw only frames that passed the other test."""
    if wanted.all():
        return None
    sample = np.unique(np.linspace(0, len(stream) - 1, _ODP_SAMPLE).astype(int))
    with engine.open_odp(bundle) as odp:
        batches = _decoded([stream[position] for position in sample], bundle, engine.batch_size)
        degrees = np.concatenate([odp.run(np.stack(batch), [ODP_DEGREES])[0] for batch in batches])
    return auroc(-degrees, wanted[sample])


def _staleness(published: list[Decision], answers: list[clocks.Answer]) -> float | None:
    """The mean count of frames between the last that an update saw and the first that it served."""
    first_served = {answer.prediction.version: answer.position for answer in reversed(answers)}
    gaps = [
        first_served[event.version] - answers[event.frame].position - 1
        for event in published
        if event.version in first_served
    ]
    return float(np.mean(gaps)) if gaps else None


class _PeakMemory:
    """Resident bytes of this process and of its children, sampled ten times a second."""

    own = children = 0

    def __enter__(self) -> "_PeakMemory":
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        process = psutil.Process()
        while True:
            self.own = max(self.own, process.memory_info().rss)
            with contextlib.suppress(psutil.NoSuchProcess):
                together = sum(child.memory_info().rss for child in process.children())
                self.children = max(self.children, together)
            if self._stop.wait(0.1):
                return
