"""`Classifier`: the whole loop behind one context manager."""

import os
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing

from acclimate.adapt.adapter import Gated, Learning
from acclimate.adapt.methods import MethodOptions, check_method, recipe_for
from acclimate.adapt.publisher import Decision
from acclimate.adapt.remote import RemoteLearner
from acclimate.adapt.sidecar import Sidecar, sidecar_settings
from acclimate.errors import InputError
from acclimate.graph.structure import Array
from acclimate.models import Model, open_model
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.engines.swap import EnginePool
from acclimate.runtime.results import FrameResult, Prediction, Summary
from acclimate.runtime.scoring import unknown_threshold
from acclimate.runtime.sources.addresses import Location
from acclimate.runtime.sources.pictures import Picture
from acclimate.runtime.sources.streams import Stream, streams
from acclimate.serving.camera import Camera, Shared
from acclimate.serving.rota import Rota
from acclimate.serving.states import States, open_states
from acclimate.serving.status import Status, Tally, total

DEFAULT_CAMERA = "default"
MAX_CAMERAS = 256


class Classifier:
    """Classifies the frames of one camera or of many, and adapts to each.

    `model` is a bundle, its folder, or a timm or torchvision name. With `lockstep`, each update
    holds up the stream, and the same frames and `seed` always give the same results. `state` is a
    folder in which what each camera has learned outlasts the run. Settings left at None follow
    from the hardware; `engine` says what was chosen. docs/python.md has them all.
    """

    def __init__(
        self,
        model: Model,
        *,
        method: str = "auto",
        options: MethodOptions | None = None,
        state: str | os.PathLike[str] | States | None = None,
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
        self.engine, self._method = self.engine.for_bundle(bundle), method
        unknown_below = (
            None
            if false_alarm_rate is None
            else unknown_threshold(bundle.manifest.calibration, false_alarm_rate)
        )
        recipe = recipe_for(method, bundle.manifest, options)
        self._cameras: dict[str, Camera] = {}
        self._ended = Tally()  # of the cameras that are closed
        self._lock, self._closed = threading.RLock(), False
        with ExitStack() as stack:
            states = stack.enter_context(closing(open_states(state, bundle)))
            pool = stack.enter_context(closing(EnginePool(bundle, self.engine)))
            stack.callback(self._close_cameras)
            learning = None
            if recipe:
                has_odp = recipe.max_odp_degrees is not None
                odp = stack.enter_context(self.engine.open_odp(bundle)) if has_odp else None
                # Last, as loading PyTorch would slow down all that the first frame waits for.
                sidecar = Sidecar(bundle, recipe, settings)
                learning = Learning(bundle, recipe, sidecar, odp, lockstep=lockstep, seed=seed)
                stack.callback(learning.close)
            self._shared = Shared(
                choice=self.engine,
                pool=pool,
                learning=learning,
                states=states,
                unknown_below=unknown_below,
                on_decision=on_decision or (lambda _: None),
                on_gate=on_gate or (lambda _: None),
                on_close=self._forget,
            )
            self._reserve_engines(1)
            if lockstep:
                self.wait_until_ready()
            self._resources = stack.pop_all()

    def camera(self, name: str = DEFAULT_CAMERA) -> Camera:
        """The one of that name, which is opened on first use."""
        with self._lock:
            if self._closed:
                raise InputError("the classifier is closed; use it inside its `with` block")
            if name not in self._cameras:
                if len(self._cameras) == MAX_CAMERAS:
                    raise InputError(f"one process serves up to {MAX_CAMERAS} cameras at a time")
                self._reserve_engines(len(self._cameras) + 1)
                self._cameras[name] = Camera(name, self._shared)
            return self._cameras[name]

    def wait_until_ready(self) -> None:
        """Serving needn't wait for the sidecar to load PyTorch, but a measurement should."""
        if learning := self._shared.learning:
            RemoteLearner(learning.sidecar, None, lockstep=True).wait_until_ready()

    def predict(self, frame_rgb: Picture) -> Prediction:
        """As `Camera.predict`, on the default camera. So are the next two."""
        return self.camera().predict(frame_rgb)

    def predict_batch(self, frames_rgb: Iterable[Picture]) -> list[Prediction]:
        return self.camera().predict_batch(frames_rgb)

    def predict_prepared(self, frames_rgb: Array) -> list[Prediction]:
        return self.camera().predict_prepared(frames_rgb)

    def run(self, *sources: Location | Stream) -> Generator[FrameResult, None, None]:
        """Every frame of the files in order, and the newest of each live source, without end.

        Each source is a camera of its own, which is closed when the source or the iteration ends.
        """
        grouped = streams(sources)
        for stream in grouped:
            stream.check()
        return self._run(grouped)

    def rota(self) -> Rota:
        """`run` for a caller that gains sources as it goes."""
        return Rota(self.camera, self.bundle.manifest.preprocessing, self.engine.batch_size)

    def pause_learning(self, camera: str = DEFAULT_CAMERA, paused: bool = True) -> None:
        self.camera(camera).pause_learning(paused)

    def reset(self, camera: str = DEFAULT_CAMERA) -> None:
        self.camera(camera).reset()

    def summary(self) -> Summary:
        """Over all cameras, open or closed."""
        return self.tally().summary()

    def tally(self) -> Tally:
        with self._lock:
            return total([self._ended, *(camera.tally for camera in self._cameras.values())])

    def status(self) -> Status:
        sidecar = self._shared.learning and self._shared.learning.sidecar
        return Status(
            model=self.bundle.manifest.model,
            method=self._method,
            engine=str(self.engine),
            cameras=[camera.status() for camera in list(self._cameras.values())],
            sidecar_failure=str(sidecar.failure) if sidecar and sidecar.failure else None,
            sidecar_restarts=sidecar.restarts if sidecar else 0,
        )

    def close(self) -> None:
        self._closed = True
        self._resources.close()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, grouped: list[Stream]) -> Generator[FrameResult, None, None]:
        with closing(self.rota()) as rota:
            for stream in grouped:
                rota.add(stream)
            while not rota.is_finished:
                yield from rota.turn()

    def _reserve_engines(self, cameras: int) -> None:
        """A GPU's engine is slow to build, and may not fit. A CPU's can wait for the first swap."""
        if self._shared.learning and self.engine.device == "cuda":
            self._shared.pool.reserve(cameras)

    def _forget(self, camera: Camera) -> None:
        with self._lock:
            self._ended = total([self._ended, self._cameras.pop(camera.name).tally])

    def _close_cameras(self) -> None:
        for camera in list(self._cameras.values()):
            camera.close()
