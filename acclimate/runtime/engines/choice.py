"""Which engine serves: the one that was asked for, or else the fastest that can run."""

import importlib
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import onnxruntime

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import FEATURES, LOGITS, PIXELS, PRUNED_FEATURES
from acclimate.errors import EngineError, InputError, first_line
from acclimate.graph.precision import with_half_precision
from acclimate.graph.quantization import Form, Int8Graph
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.engines.base import Device, Engine, EngineSettings
from acclimate.runtime.engines.int8 import RequantizingEngine
from acclimate.runtime.engines.onnx_runtime import CUDA_PROVIDER, OnnxRuntimeEngine
from acclimate.runtime.gpu import find_gpu
from acclimate.runtime.self_check import TOLERANCES, check_classifier, check_odp

# Fastest first.
ENGINES = ("tensorrt", "pytorch", "onnxruntime-cuda", "onnxruntime")
PRECISIONS = (*TOLERANCES, "int8")
MAX_BATCH_SIZE = 1024

_INT8_FORMS: dict[str, Form] = {"tensorrt": "tensorrt", "onnxruntime": "cpu"}
_OLDEST_TENSORRT = (10, 3)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineChoice:
    name: str
    device: Device
    precision: str
    batch_size: int
    precision_is_default: bool = False

    def __str__(self) -> str:
        gpu = find_gpu() if self.device == "cuda" else None
        return f"{self.name} in {self.precision.upper()} on {gpu.name if gpu else 'the CPU'}"

    def for_bundle(self, bundle: Bundle) -> "EngineChoice":
        """INT8, if no precision was asked for and the bundle was calibrated for it."""
        if self.precision_is_default and self._has_int8(bundle):
            return replace(self, precision="int8", precision_is_default=False)
        if self.precision == "int8" and not self._has_int8(bundle):
            raise EngineError(
                f"the bundle's INT8 was refused for {self.name}: use another precision"
                if bundle.manifest.int8
                else "the bundle has no INT8: acclimate calibrate BUNDLE SAMPLES --precision int8"
            )
        return replace(self, precision_is_default=False)

    def open_classifier(self, bundle: Bundle, *, thorough: bool = False) -> Engine:
        # ONNX Runtime's refresh is a new build, so checking the first one covers it.
        refits = thorough or not self.name.startswith("onnxruntime")
        check = partial(check_classifier, refreshes=refits)
        return self._open(bundle, "classifier", bundle.source_engine_weights, check)

    def open_odp(self, bundle: Bundle) -> Engine:
        return self._open(bundle, "odp", {}, check_odp)

    def _has_int8(self, bundle: Bundle) -> bool:
        int8 = bundle.manifest.int8
        return bool(int8 and _INT8_FORMS.get(self.name) in int8.forms)

    def _open(
        self,
        bundle: Bundle,
        name: str,
        refreshed: Mapping[str, Array],
        check: Callable[[Engine, Bundle, float], None],
    ) -> Engine:
        int8 = None
        if self.precision == "int8":
            int8, tolerance = int8_graph(bundle, name, _INT8_FORMS[self.name])
            graph, refreshed = int8.graph, int8.engine_weights(refreshed)
        else:
            graph, tolerance = (
                serving_graph(bundle, name, self.precision),
                TOLERANCES[self.precision],
            )
        settings = EngineSettings(self.device, self.batch_size, tuple(refreshed))
        try:
            engine = _constructor(self.name)(graph, settings)
        except Exception as error:  # PyTorch's and pycuda's errors share no base class
            raise EngineError(f"{self} can't start: {first_line(error)}") from error
        engine = RequantizingEngine(engine, int8) if int8 else engine
        try:
            check(engine, bundle, tolerance)
        except EngineError as error:
            engine.disown()
            engine.close()
            remedy = "--precision fp32" if self.precision != "fp32" else "another --engine"
            raise EngineError(f"{self} failed its self-check: {error}. Try {remedy}") from error
        return engine


def serving_graph(bundle: Bundle, name: str, precision: str) -> Graph:
    graph = bundle.graph(name)
    ends = [FEATURES, PRUNED_FEATURES] if name == "odp" else [LOGITS]
    return with_half_precision(graph, PIXELS, ends) if precision == "fp16" else graph


def int8_graph(bundle: Bundle, name: str, form: Form) -> tuple[Int8Graph, float]:
    """For a bundle that has the form. The number is the self-check's tolerance."""
    int8 = bundle.manifest.int8
    assert int8
    graph = Int8Graph(bundle.graph(name), int8.ranges, int8.forms[form].layers, form)
    return graph, int8.forms[form].tolerance


def choose_engine(
    name: str | None = None, precision: str | None = None, batch_size: int | None = None
) -> EngineChoice:
    """A GPU defaults to FP16 and batches of 128, and a CPU to FP32 and batches of 8."""
    check_choice("engine", name, ENGINES)
    check_choice("precision", precision, PRECISIONS)
    if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise InputError(f"the batch size must be from 1 to {MAX_BATCH_SIZE}, not {batch_size}")
    name = name or _fastest()
    obstacle = gpu_obstacle(name)
    if obstacle and name not in ("pytorch", "onnxruntime"):
        raise EngineError(f"the {name} engine can't run: {obstacle}")
    if precision == "int8" and name not in _INT8_FORMS:
        raise EngineError(f"INT8 runs on {' and '.join(_INT8_FORMS)}, and not on the {name} engine")
    if obstacle:
        return EngineChoice(name, "cpu", precision or "fp32", batch_size or 8, not precision)
    return EngineChoice(name, "cuda", precision or "fp16", batch_size or 128, not precision)


def check_choice(what: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value not in (None, *choices):
        raise InputError(f"unknown {what} '{value}'; choose from {', '.join(choices)}")


def gpu_obstacle(name: str) -> str | None:
    """Why an engine can't use a GPU here, with the remedy; None if it can."""
    if name == "onnxruntime":
        return "it runs on the CPU"
    if find_gpu() is None:
        return "no NVIDIA GPU is visible. Check the driver and CUDA_VISIBLE_DEVICES"
    if name == "tensorrt":
        return _tensorrt_obstacle()
    if name == "pytorch":
        has_cuda = importlib.import_module("torch").cuda.is_available()
        return (
            None if has_cuda else "this PyTorch build can't use the GPU. Install one for this CUDA"
        )
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return "there is no CUDA provider. Uninstall onnxruntime, then install onnxruntime-gpu"
    return None


def _fastest() -> str:
    for name in ENGINES[:-1] if find_gpu() else ():
        if (obstacle := gpu_obstacle(name)) is None:
            return name
        _log.warning("Passing over the %s engine: %s", name, obstacle)
    return ENGINES[-1]


def _tensorrt_obstacle() -> str | None:
    try:
        version = importlib.import_module("tensorrt").__version__
        importlib.import_module("pycuda.driver")
    except ImportError as error:
        return f"{first_line(error)}. Run pip install '.[tensorrt]', or follow docs/jetson.md"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TENSORRT:
        return f"TensorRT {version} is installed, and 10.3 or later is needed"
    return None


def _constructor(name: str) -> Callable[[Graph, EngineSettings], Engine]:
    if name == "tensorrt":
        from acclimate.runtime.engines.tensorrt_engine import TensorRtEngine

        return TensorRtEngine
    if name == "pytorch":
        from acclimate.runtime.engines.pytorch import open_pytorch_engine

        return open_pytorch_engine
    return OnnxRuntimeEngine
