"""`Classifier`: the whole loop behind one context manager."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from typing import Any, TypedDict, overload

from acclimate.adapt.context import AdaptationContext
from acclimate.adapt.events import Decision, GateEvent
from acclimate.adapt.methods import MethodOptions, Recipe, check_method, recipe_for
from acclimate.adapt.sidecar.messages import SidecarSettings
from acclimate.bundle.manifest import Manifest
from acclimate.errors import InputError
from acclimate.graph.structure import Array
from acclimate.models import Model, open_model
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.engines.swap import EnginePool
from acclimate.runtime.results import FrameResult, Prediction, Summary
from acclimate.runtime.scoring import unknown_threshold
from acclimate.runtime.sources.addresses import Location
from acclimate.runtime.sources.pictures import Picture
from acclimate.runtime.sources.regions import read_regions
from acclimate.runtime.sources.streams import Stream, streams
from acclimate.serving.camera import Camera
from acclimate.serving.camera_state import ServingContext
from acclimate.serving.cameras import Cameras
from acclimate.serving.loop import ServingLoop
from acclimate.serving.states import States, open_states
from acclimate.serving.status import Counters, Status

DEFAULT_CAMERA = "default"

_log = logging.getLogger(__name__)


class Settings(TypedDict):
    """`Classifier`'s arguments that can be sent to another machine."""

    method: str
    options: MethodOptions
    engine: str | None
    precision: str | None
    batch_size: int | None
    lockstep: bool
    seed: int
    false_alarm_rate: float | None
    sidecar_device: str | None
    sidecar_precision: str
    sidecar_memory_gb: float | None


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
        on_gate: Callable[[GateEvent], None] | None = None,
    ) -> None:
        options = options or MethodOptions()
        check_method(method, options)
        if seed < 0:
            raise InputError(f"the seed must be 0 or more, not {seed}")
        choice = choose_engine(engine, precision, batch_size)
        settings = SidecarSettings(
            sidecar_device or choice.device, sidecar_precision, sidecar_memory_gb, lockstep=lockstep
        )
        self.bundle = bundle = open_model(model)
        self.engine = choice = choice.for_bundle(bundle)
        unknown_below = (
            None
            if false_alarm_rate is None
            else unknown_threshold(bundle.manifest.calibration, false_alarm_rate)
        )
        recipe = _usable_recipe(method, bundle.manifest, options)
        self._method = method if recipe else "none"
        self._handles: weakref.WeakValueDictionary[object, Camera] = weakref.WeakValueDictionary()
        with ExitStack() as stack:
            states = stack.enter_context(closing(open_states(state, bundle)))
            pool = stack.enter_context(closing(EnginePool(bundle, choice)))
            adaptation = None
            if recipe:
                has_odp = recipe.max_odp_degrees is not None
                odp = stack.enter_context(choice.open_odp(bundle)) if has_odp else None
                if choice.device == "cuda":
                    pool.reserve(1)
                # Last, as loading PyTorch would slow down all that the first frame waits for.
                adaptation = AdaptationContext(bundle, recipe, settings, odp, seed)
                stack.callback(adaptation.close)
            context = ServingContext(
                pool=pool,
                adaptation=adaptation,
                states=states,
                unknown_below=unknown_below,
                on_decision=on_decision,
                on_gate=on_gate,
            )
            self._cameras = Cameras(context, choice.batch_size, on_gpu=choice.device == "cuda")
            stack.callback(self._cameras.close_all)
            if lockstep:
                self.wait_until_ready()
            self._finalizer = weakref.finalize(self, _release, stack.pop_all(), os.getpid())

    def camera(self, name: str = DEFAULT_CAMERA) -> Camera:
        """The one of that name, which is opened on first use."""
        state = self._cameras.open(name)
        return self._handles.setdefault(state, Camera(state, self._cameras, self))

    def wait_until_ready(self) -> None:
        """Serving needn't wait for the sidecar to load PyTorch, but a measurement should."""
        self._cameras.check_usable()
        if adaptation := self._cameras.context.adaptation:
            adaptation.sidecar.wait_until_ready()

    @overload
    def predict(self, frame_rgb: Picture) -> Prediction: ...
    @overload
    def predict(self, frame_rgb: Picture, *, boxes: Any) -> list[Prediction | None]: ...
    def predict(
        self, frame_rgb: Picture, *, boxes: Any = None
    ) -> Prediction | list[Prediction | None]:
        """As `Camera.predict`, on the default camera. So are the next two."""
        return self.camera().predict(frame_rgb, boxes=boxes)

    def predict_batch(self, frames_rgb: Iterable[Picture]) -> list[Prediction | None]:
        return self.camera().predict_batch(frames_rgb)

    def predict_prepared(self, frames_rgb: Array) -> list[Prediction | None]:
        return self.camera().predict_prepared(frames_rgb)

    def run(
        self, *sources: Location | Stream, regions: str | os.PathLike[str] | None = None
    ) -> Generator[FrameResult, None, None]:
        """Every frame of the files in order, and the newest of each live source, without end.

        Each source is a camera of its own, which is closed when the source or the iteration ends.
        With a file of `regions`, a frame gives a result for each of them.
        """
        self._cameras.check_usable()
        grouped = streams(sources, None if regions is None else read_regions(regions))
        for stream in grouped:
            stream.check()
        return self._run(grouped)

    def serving_loop(self) -> ServingLoop:
        """`run` for a caller that gains sources as it goes."""
        return ServingLoop(self._cameras)

    def pause_learning(self, camera: str | bool = DEFAULT_CAMERA, paused: bool = True) -> None:
        """`pause_learning(False)` resumes the default camera, as it does on a `Camera`."""
        name, paused = (DEFAULT_CAMERA, camera) if isinstance(camera, bool) else (camera, paused)
        self._known_camera(name).pause_learning(paused)

    def reset(self, camera: str = DEFAULT_CAMERA) -> None:
        self._known_camera(camera).reset()

    def summary(self) -> Summary:
        """Over all cameras, open or closed."""
        return self.counters().summary()

    def counters(self) -> Counters:
        return self._cameras.counters()

    def status(self) -> Status:
        adaptation = self._cameras.context.adaptation
        sidecar = adaptation and adaptation.sidecar
        return Status(
            model=self.bundle.manifest.model,
            method=self._method,
            engine=str(self.engine),
            cameras=self._cameras.statuses(),
            sidecar_failure=str(sidecar.failure) if sidecar and sidecar.failure else None,
            sidecar_restarts=sidecar.restarts if sidecar else 0,
        )

    def close(self) -> None:
        """It also happens once nothing refers to the classifier or its cameras, and at exit."""
        self._finalizer()

    def __enter__(self) -> "Classifier":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, grouped: list[Stream]) -> Generator[FrameResult, None, None]:
        with closing(self.serving_loop()) as loop:
            for stream in grouped:
                loop.add(stream)
            while not loop.is_finished:
                yield from loop.step()

    def _known_camera(self, name: str) -> Camera:
        """One that is open or has a saved state, so that a mistyped name opens none."""
        self._cameras.check_usable()
        names = self._cameras.names
        is_known = name == DEFAULT_CAMERA or name in names
        if not (is_known or (isinstance(name, str) and self._cameras.context.states.claim(name))):
            known = f"The cameras are {', '.join(names)}" if names else "None is open"
            raise InputError(f"there is no camera {name!r}. {known}; camera(name) opens one")
        return self.camera(name)


def _usable_recipe(method: str, manifest: Manifest, options: MethodOptions) -> Recipe | None:
    """`auto` does what it can with any bundle. A published method is all or nothing."""
    if method != "none" and (reason := manifest.why_no_learning):
        if method != "auto":
            raise InputError(f"{method} needs to learn, and this bundle can't: {reason}")
        _log.warning("Serving the frozen model, as this bundle can't learn: %s", reason)
        return None
    recipe = recipe_for(method, manifest, options)
    if method == "motta" and options.odp and (reason := manifest.why_no_pruned_model):
        raise InputError(
            f"motta needs a pruned model, and this bundle has none: {reason}. Pass --no-odp"
        )
    return recipe


def _release(resources: ExitStack, pid: int) -> None:
    if os.getpid() != pid:
        # Never freed, not even at exit: an engine would wait for threads that only the parent has.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(resources))
    elif threading.current_thread().name.startswith("acclimate"):
        # The garbage collector runs on any thread, and closing waits for ours.
        threading.Thread(target=resources.close).start()
    else:
        resources.close()
