"""From ONNX to a TensorRT plan, by the calls that 10.3 and 11.x have in common."""

import logging
import time
from collections.abc import Iterable

import numpy as np
import tensorrt as trt

from acclimate.errors import EngineError
from acclimate.graph.structure import Array, Port
from acclimate.runtime.engines.plan_cache import CacheEntry

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_REPORTS = 10

# TensorRT keeps the first logger that it is given for the life of the process.
LOGGER = trt.Logger(trt.Logger.Severity.ERROR)


def weights_buffer(value: Array) -> Array:
    """A copy that TensorRT takes. It compares dtypes by identity, which pickling doesn't keep."""
    return np.array(value, order="C").view(value.dtype.name)


class PlanBuilder:
    def __init__(
        self, model: bytes, inputs: Iterable[Port], max_batch: int, refittable: Iterable[str]
    ) -> None:
        self._builder = trt.Builder(LOGGER)
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.network = self._builder.create_network(strongly_typed)
        # The parser owns the weights, so it must outlive the build.
        self._parser = trt.OnnxParser(self.network, LOGGER)
        if not self._parser.parse(model):
            raise EngineError(f"TensorRT can't parse the graph: {self._parser.get_error(0).desc()}")

        self.config = self._builder.create_builder_config()
        self.config.clear_flag(trt.BuilderFlag.TF32)
        profile = self._builder.create_optimization_profile()
        for port in inputs:
            smallest, largest = (trt.Dims([batch, *port.shape]) for batch in (1, max_batch))
            profile.set_shape(port.name, smallest, largest, largest)
        self.config.add_optimization_profile(profile)
        for name in refittable:
            # Plain REFIT would cost fusions, and REFIT_IDENTICAL forbids new values.
            self.config.set_flag(trt.BuilderFlag.REFIT_INDIVIDUAL)
            if not self.network.mark_weights_refittable(name):
                raise EngineError(f"TensorRT can't make the weight {name} refittable")

    def build(self, timings: CacheEntry) -> bytes:
        """`timings` holds kernel timings from earlier builds on this GPU, and gains this one's."""
        cache = self.config.create_timing_cache(timings.read() or b"")
        if not cache or not self.config.set_timing_cache(cache, False):
            cache = self.config.create_timing_cache(b"")
            self.config.set_timing_cache(cache, False)
        progress = self.config.progress_monitor = _Progress()
        _log.info("Building a TensorRT engine. It can take minutes, and is then cached")
        plan = self._builder.build_serialized_network(self.network, self.config)
        if not plan:
            raise EngineError(f"TensorRT stopped building during '{progress.phase}'; see above")
        timings.write(bytes(cache.serialize()))
        return bytes(plan)


class _Progress(trt.IProgressMonitor):
    def __init__(self) -> None:
        trt.IProgressMonitor.__init__(self)
        self.phase = "start"
        self._step_counts: dict[str, int] = {}
        self._began = self._reported = time.monotonic()

    def phase_start(self, phase_name: str, parent_phase: str, num_steps: int) -> None:
        self.phase, self._step_counts[phase_name] = phase_name, num_steps

    def step_complete(self, phase_name: str, step: int) -> bool:
        if (now := time.monotonic()) - self._reported >= _SECONDS_BETWEEN_REPORTS:
            self._reported, total = now, self._step_counts.get(phase_name)
            _log.info("  %.0f s: %s, step %d of %s", now - self._began, phase_name, step + 1, total)
        return True

    def phase_finish(self, phase_name: str) -> None:
        self._step_counts.pop(phase_name, None)
