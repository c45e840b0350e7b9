"""`Classifier`: the whole loop behind one context manager."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice

import numpy as np

from acclimate.adapt.adapter import Adapter, Gated
from acclimate.adapt.gates import ServedBatch
from acclimate.adapt.methods import MethodOptions, check_method, recipe_for
from acclimate.adapt.publisher import Decision
from acclimate.adapt.sidecar import Sidecar, sidecar_settings
from acclimate.bundle.manifest import CLASS_INDEX, CONFIDENCE, ENTROPY, LOGITS
from acclimate.errors import EngineError, InputError
from acclimate.graph.structure import Array
from acclimate.models import Model, open_model
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.pictures import Picture, prepare
from acclimate.runtime.prefetch import decoded_batches
from acclimate.runtime.results import FrameResult, Latencies, Prediction, Summary
from acclimate.runtime.scoring import familiarity, tempered_confidence, unknown_threshold
from acclimate.runtime.sources import Source, streams
from acclimate.runtime.swap import SwappingEngine


class Classifier:
    """Classifies a stream of frames and adapts to it. Call it from one thread at a time.

    `model` is a bundle, its folder, or a timm or torchvision name. With `lockstep`, each update
    holds up the stream, and the same frames and `seed` always give the same results. Settings left
    at None follow from the hardware; `engine` says what was chosen. docs/python.md has them all.
    """

    def __init__(
        self,
        model: Model,
        *,
        method: str = "auto",
        options: MethodOptions | None = None,
        engine: str | None = None,
        precision: str | None = None,
        batch_size: int | None = None,
        lockstep: bool = False,
        seed: int = 0,
        false_alarm_rate: float | None = None,
        sidecar_device: str | None = None,
        sidecar_precision: str = "mixed",
        sidecar_memory_gb: float | None = None,
        on_decision: Callable[[Decision], None] | None = None,
        on_gate: Callable[[Gated], None] | None = None,
    ) -> None:
        options = options or MethodOptions()
        check_method(method, options)
        if seed < 0:
            raise InputError(f"the seed must be 0 or more, not {seed}")
        self.engine = choose_engine(engine, precision, batch_size)
        settings = sidecar_settings(
            sidecar_device or self.engine.device,
            sidecar_precision,
            sidecar_memory_gb,
            lockstep=lockstep,
        )
        self.bundle = bundle = open_model(model)
        self.engine = self.engine.for_bundle(bundle)
        self._calibration = bundle.manifest.calibration
        self._unknown_below = (
            None
            if false_alarm_rate is None
            else unknown_threshold(self._calibration, false_alarm_rate)
        )
        self._latencies = Latencies()
        self._frames = self._unreadable = 0
        self._started = self._finished = 0.0
        self._closed = False
        self._adapter = None
        recipe = recipe_for(method, bundle.manifest, options)
        with ExitStack() as stack:
            # First, so that it loads PyTorch while the engines are built.
            sidecar = recipe and stack.enter_context(closing(Sidecar(bundle, recipe, settings)))
            self._served = stack.enter_context(
                closing(SwappingEngine(bundle, self.engine.open_classifier))
            )
            if recipe and sidecar:
                self._served.open_standby()
                odp = (
                    None
                    if recipe.max_odp_degrees is None
                    else stack.enter_context(self.engine.open_odp(bundle))
                )
                self._adapter = Adapter(
                    bundle,
                    recipe,
                    self._served,
                    odp,
                    sidecar,
                    lockstep=lockstep,
                    seed=seed,
                    on_decision=on_decision,
                    on_gate=on_gate,
                )
                stack.callback(self._adapter.close)
                if lockstep:
                    self.wait_until_ready()
            self._resources = stack.pop_all()

    def wait_until_ready(self) -> None:
        """Serving needn't wait for the sidecar to load PyTorch, but a measurement should."""
        if self._adapter:
            self._adapter.wait_until_ready()

    def predict(self, frame_rgb: Picture) -> Prediction:
        """For a Pillow image, or a uint8 array shaped (height, width, 3), of any size."""
        return self.predict_batch([frame_rgb])[0]

    def predict_batch(self, frames_rgb: Iterable[Picture]) -> list[Prediction]:
        self._begin()
        prepared = (prepare(frame, self.bundle.manifest.preprocessing) for frame in frames_rgb)
        predictions = []
        while batch := list(islice(prepared, self.engine.batch_size)):
            predictions += self.predict_prepared(np.stack(batch))
        return predictions

    def predict_prepared(self, frames_rgb: Array) -> list[Prediction]:
        """For uint8 frames that are already resized and cropped: (count, *size_hw, 3)."""
        self._begin()
        shape = (*self.bundle.manifest.preprocessing.size_hw, 3)
        if frames_rgb.dtype != np.uint8 or frames_rgb.shape[1:] != shape:
            raise InputError(
                f"prepared frames must be uint8, each shaped {shape}; "
                f"got {frames_rgb.dtype} shaped {frames_rgb.shape}"
            )
        predictions: list[Prediction] = []
        while len(remaining := frames_rgb[len(predictions) :]):
            limit = (self._adapter and self._adapter.batch_limit()) or self.engine.batch_size
            predictions += self._serve(remaining[: min(limit, self.engine.batch_size)])
        return predictions

    def run(self, *sources: str | os.PathLike[str] | Source) -> Iterator[FrameResult]:
        """Every frame of the stills, videos and folders, in order.

        The first source goes on from the present state. Each later folder or video is taken to
        be another camera, and starts from the source model.
        """
        return self._run([s if isinstance(s, Source) else Source(s) for s in sources])

    def reset(self) -> None:
        """Forget all adaptation, and serve version 0 again."""
        self._begin()
        if self._adapter:
            self._adapter.reset()

    def summary(self) -> Summary:
        adapter = self._adapter
        verdicts = adapter.verdicts if adapter else Counter()
        return Summary(
            frames=self._frames,
            unreadable=self._unreadable,
            seconds=max(self._finished - self._started, 0),
            latency_p50_ms=self._latencies.quantile_ms(0.5),
            latency_p99_ms=self._latencies.quantile_ms(0.99),
            admitted=adapter.admitted if adapter else 0,
            updates=verdicts["publish"],
            holds=verdicts["hold"],
            rollbacks=verdicts["roll back"] + verdicts["reset"],
        )

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self) -> None:
        if self._closed:
            raise InputError("the classifier is closed; use it inside its `with` block")
        self._started = self._started or time.perf_counter()

    def _serve(self, frames: Array) -> list[Prediction]:
        began = time.perf_counter()
        calibration, outputs = self._calibration, [CLASS_INDEX, CONFIDENCE, ENTROPY]
        version, results = self._served.run(frames, [*outputs, LOGITS] if calibration else outputs)
        self._latencies.add(time.perf_counter() - began, len(frames))
        class_index, confidence, entropy, *logits = results
        if not np.isfinite(confidence).all():
            raise EngineError(f"{self.engine} overflowed on a frame, at version {version}")
        reported = familiar = confidence
        if calibration:
            reported = tempered_confidence(logits[0], calibration.temperature)
            familiar = familiarity(logits[0], calibration.gates.score)
        if self._adapter:
            numbers = self._frames + np.arange(len(frames))
            batch = ServedBatch(numbers, frames, class_index, confidence, entropy, familiar)
            self._adapter.observe(batch, version)
        self._frames += len(frames)
        self._finished = time.perf_counter()
        names, limit = self.bundle.manifest.class_names, self._unknown_below
        return [
            Prediction(index, names[index], sure, version, None if limit is None else score < limit)
            for index, sure, score in zip(
                class_index.tolist(), reported.tolist(), familiar.tolist(), strict=True
            )
        ]

    def _run(self, sources: list[Source]) -> Iterator[FrameResult]:
        self._begin()
        preprocessing = self.bundle.manifest.preprocessing
        for number, stream in enumerate(streams(sources)):
            if number:
                self.reset()
            pending = (frame for source in stream for frame in source.frames(preprocessing))
            with closing(decoded_batches(pending, self.engine.batch_size)) as batches:
                for batch in batches:
                    readable = [frame for _, frame in batch if isinstance(frame, np.ndarray)]
                    predictions = iter(
                        self.predict_prepared(np.stack(readable)) if readable else ()
                    )
                    for place, frame in batch:
                        if isinstance(frame, InputError):
                            self._unreadable += 1
                            yield FrameResult(**vars(place), prediction=None, error=str(frame))
                        else:
                            yield FrameResult(**vars(place), prediction=next(predictions))
