"""Which engine serves: the one that was asked for, or else the fastest that can run."""

import logging
import math
import timeit
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from acclimate.bundle.folder import Bundle
from acclimate.bundle.manifest import CLASS_INDEX
from acclimate.errors import EngineError, InputError, first_line
from acclimate.graph.quantization import Form
from acclimate.graph.structure import Graph
from acclimate.runtime.engines.availability import NO_ONNX_RUNTIME, gpu_obstacle, has_onnx_runtime
from acclimate.runtime.engines.base import Device, Engine, EngineSettings
from acclimate.runtime.engines.graphs import TableGraph, in_half_precision, int8_graph
from acclimate.runtime.engines.int8 import RequantizingEngine
from acclimate.runtime.engines.self_check import (
    TOLERANCES,
    check_classifier,
    check_odp,
    check_table,
)
from acclimate.runtime.engines.table import TableEngine
from acclimate.runtime.gpu import find_gpu

# Fastest first.
ENGINES = ("tensorrt", "pytorch", "onnxruntime-cuda", "onnxruntime")
PRECISIONS = (*TOLERANCES, "int8")
MAX_BATCH_SIZE = 1024

_INT8_FORMS: dict[str, Form] = {"tensorrt": "tensorrt", "onnxruntime": "cpu"}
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

    def in_float(self) -> "EngineChoice":
        """In the precision that serves where INT8 doesn't."""
        return replace(self, precision="fp16" if self.device == "cuda" else "fp32")

    def for_bundle(self, bundle: Bundle) -> "EngineChoice":
        """INT8, if no precision was asked for and the bundle was calibrated for it."""
        chosen, int8 = replace(self, precision_is_default=False), bundle.manifest.int8
        has_int8 = bool(int8 and _INT8_FORMS.get(self.name) in int8.forms)
        if self.precision == "int8" and not has_int8:
            raise EngineError(
                f"the bundle's INT8 was refused for {self.name}: use another precision"
                if int8
                else "the bundle has no INT8: acclimate calibrate BUNDLE SAMPLES --precision int8"
            )
        if not (self.precision_is_default and has_int8):
            return chosen
        quantized = replace(chosen, precision="int8")
        # Calibration timed the CPU's form, and couldn't time this one.
        if self.name == "tensorrt" and _seconds(quantized, bundle) >= _seconds(chosen, bundle):
            _log.info("Passing over INT8, which is no faster than FP16 on this GPU")
            return chosen
        return quantized

    def open_classifier(self, bundle: Bundle, *, thorough: bool = False) -> Engine:
        """With the source's norm state folded in. A refresh folds in another."""
        # ONNX Runtime's refresh is a new build, so checking the first one covers it.
        refits = thorough or not self.name.startswith("onnxruntime")
        graph, weights = bundle.graph("classifier"), bundle.source_engine_weights
        if self._form:
            int8 = int8_graph(bundle, graph, self._form)
            engine = self._build(self._typed(int8.graph), int8.engine_weights(weights))
            engine = RequantizingEngine(engine, int8)
        else:
            engine = self._build(self._typed(graph), weights)
        limit = self._tolerance(bundle)
        self._prove(engine, lambda: check_classifier(engine, bundle, limit, refreshes=refits))
        return engine

    def open_table(self, bundle: Bundle) -> TableEngine:
        """In the fastest form that the model allows."""
        # A GPU needs batches that mix norm states. On a CPU the memory layout matters more.
        mixes = self.name != "onnxruntime"
        blocked = not mixes and self.precision == "fp32" and bool(bundle.manifest.folds)
        try:
            return self._open_table(bundle, mixes=mixes, blocked=blocked)
        except EngineError as error:
            _log.warning("Many norm states will be served in a slower way, as %s", error)
        if self._form:
            return self.in_float().open_table(bundle)
        return self._open_table(bundle, mixes=False, blocked=False)

    def open_odp(self, bundle: Bundle) -> Engine:
        graph = bundle.graph("odp")
        graph = int8_graph(bundle, graph, self._form).graph if self._form else graph
        engine = self._build(self._typed(graph))
        self._prove(engine, lambda: check_odp(engine, bundle, self._tolerance(bundle)))
        return engine

    @property
    def _form(self) -> Form | None:
        return _INT8_FORMS[self.name] if self.precision == "int8" else None

    @property
    def _is_half(self) -> bool:
        return self.precision == "fp16" or self._form == "tensorrt"

    def _typed(self, graph: Graph) -> Graph:
        return in_half_precision(graph) if self._is_half else graph

    def _tolerance(self, bundle: Bundle) -> float:
        tolerance, int8 = TOLERANCES["fp16" if self._is_half else "fp32"], bundle.manifest.int8
        # Calibration saw one draw of the rounding errors, and each form of the graph is another.
        return tolerance + (2 * int8.forms[self._form].tolerance if int8 and self._form else 0)

    def _open_table(self, bundle: Bundle, *, mixes: bool, blocked: bool) -> TableEngine:
        rows = TableGraph(bundle, int8=self._form, half=self._is_half, per_frame=mixes)
        graph = rows.take_graph()
        if blocked:
            from acclimate.runtime.engines.blocked_layout import with_blocked_layout

            graph = with_blocked_layout(graph)
        table = TableEngine(self._build(graph), rows.row, mixes=mixes)
        self._prove(table.engine, lambda: check_table(table, bundle, self._tolerance(bundle)))
        return table

    def _build(self, graph: Graph, refreshable: Collection[str] = ()) -> Engine:
        settings = EngineSettings(self.device, self.batch_size, tuple(refreshable))
        try:
            return _constructor(self.name)(graph, settings)
        except Exception as error:  # PyTorch's and pycuda's errors share no base class
            raise EngineError(f"{self} can't start: {first_line(error)}") from error

    def _prove(self, engine: Engine, check: Callable[[], None]) -> None:
        try:
            check()
        except (EngineError, RuntimeError) as error:
            engine.disown()
            engine.close()
            remedy = "--precision fp32" if self.precision != "fp32" else "another --engine"
            cause = first_line(error)
            raise EngineError(f"{self} failed its self-check: {cause}. Try {remedy}") from error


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
    if name == "onnxruntime" and not has_onnx_runtime():
        raise EngineError(f"the {name} engine can't run: {NO_ONNX_RUNTIME}")
    if precision == "int8" and name not in _INT8_FORMS:
        raise EngineError(f"INT8 runs on {' and '.join(_INT8_FORMS)}, and not on the {name} engine")
    if obstacle:
        return EngineChoice(name, "cpu", precision or "fp32", batch_size or 8, not precision)
    return EngineChoice(name, "cuda", precision or "fp16", batch_size or 128, not precision)


def open_on_cpu(graph: Graph, refreshable: Collection[str] = ()) -> Engine:
    """For export's and calibration's own passes."""
    constructor = _constructor("onnxruntime" if has_onnx_runtime() else "pytorch")
    return constructor(graph, EngineSettings(refreshable=tuple(refreshable)))


def check_choice(what: str, value: str | None, choices: tuple[str, ...]) -> None:
    if value not in (None, *choices):
        raise InputError(f"unknown {what} '{value}'; choose from {', '.join(choices)}")


def _fastest() -> str:
    for name in ENGINES[:-1] if find_gpu() else ():
        if (obstacle := gpu_obstacle(name)) is None:
            return name
        _log.warning("Passing over the %s engine: %s", name, obstacle)
    if has_onnx_runtime():
        return "onnxruntime"
    _log.warning("Serving with PyTorch, which is slower on a CPU, as %s", NO_ONNX_RUNTIME)
    return "pytorch"


def _seconds(choice: EngineChoice, bundle: Bundle) -> float:
    """For one batch. It is timed once on a GPU and kept, so that later runs choose alike."""
    from acclimate.runtime.engines.plan_cache import CacheEntry

    key = bundle.fingerprint, repr(choice), repr(find_gpu())
    if not (entry := CacheEntry("seconds", *key)).read():
        frames = bundle.reference.frames
        batch = np.resize(frames, (choice.batch_size, *frames.shape[1:]))
        with choice.open_classifier(bundle) as engine:
            times = timeit.repeat(lambda: engine.run(batch, [CLASS_INDEX]), number=1, repeat=10)
        entry.write(repr(min(times)).encode())
    return float(entry.read() or math.inf)


def _constructor(name: str) -> Callable[[Graph, EngineSettings], Engine]:
    if name == "tensorrt":
        from acclimate.runtime.engines.tensorrt_engine import TensorRtEngine

        return TensorRtEngine
    if name == "pytorch":
        from acclimate.runtime.engines.pytorch import open_pytorch_engine

        return open_pytorch_engine
    from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine

    return OnnxRuntimeEngine
