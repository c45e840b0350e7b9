"""TensorRT. A refresh refits the engine's weights in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorrt as trt

from acclimate.errors import EngineError
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.engines.base import Engine, EngineSettings
from acclimate.runtime.engines.cuda_buffers import CudaBuffers, gpu_context
from acclimate.runtime.engines.lanes import chunk_size
from acclimate.runtime.engines.plan_cache import CacheEntry
from acclimate.runtime.engines.tensorrt_build import LOGGER, PlanBuilder, weights_buffer
from acclimate.runtime.gpu import find_gpu


class TensorRtEngine(Engine):
    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        self._inputs, chunk = graph.inputs, chunk_size(settings.batch_size)
        # The binding keeps alive each array that it is given, so it gets these once, and a
        # refresh writes into them.
        self._weights = {n: weights_buffer(graph.constants[n]) for n in settings.refreshable}
        # A refit may also ask for those that TensorRT has fused with them.
        self._fixed = {n: v for n, v in graph.constants.items() if n not in self._weights}
        self._refitter: trt.Refitter | None = None
        with gpu_context():
            self._runtime = trt.Runtime(LOGGER)
            self._engine = self._load_or_build(graph, chunk)
            self._context = self._engine.create_execution_context()
            if not self._context:
                raise EngineError("the GPU has no memory for this engine: try a smaller batch size")
            self._buffers = CudaBuffers(graph, chunk, self._execute)

    def run(self, frames: Array, outputs: Sequence[str], *rows: Array) -> list[Array]:
        with gpu_context():
            return self._buffers.run([frames, *rows], outputs)

    def refresh(self, weights: Mapping[str, Array]) -> None:
        for name, value in weights.items():
            self._weights[name][...] = value
        # `run` returns only when its work is done, so none is pending here.
        with gpu_context():
            self._refitter = self._refitter or self._new_refitter()
            if not self._refitter.refit_cuda_engine():
                raise EngineError("TensorRT could not refit the engine; see above")

    def close(self) -> None:
        with gpu_context():
            self._buffers.close()
            # In this order: each depends on the next.
            del self._context, self._refitter, self._engine, self._runtime

    def disown(self) -> None:
        self._plan.discard()

    def _load_or_build(self, graph: Graph, chunk: int) -> trt.ICudaEngine:
        model = graph.to_onnx().SerializeToString()
        target = repr(find_gpu()), trt.__version__
        self._plan = CacheEntry("plan", model, repr((chunk, list(self._weights))), *target)
        if engine := self._load():  # without the lock, which a read-only cache refuses
            return engine
        with self._plan.locked():
            if engine := self._load():
                return engine
            builder = PlanBuilder(model, graph.inputs, chunk, self._weights)
            plan = builder.build(CacheEntry("timings", *target))
            if not (engine := self._runtime.deserialize_cuda_engine(plan)):
                raise EngineError("TensorRT can't load the plan that it just built; see above")
            self._plan.write(plan)
            return engine

    def _load(self) -> trt.ICudaEngine | None:
        cached = self._plan.read()
        return self._runtime.deserialize_cuda_engine(cached) if cached else None

    def _new_refitter(self) -> trt.Refitter:
        refitter = trt.Refitter(self._engine, LOGGER)

        def supply(name: str, array: Array) -> None:
            if not refitter.set_named_weights(name, trt.Weights(array)):
                wanted = refitter.get_weights_prototype(name)
                raise EngineError(
                    f"TensorRT refuses the weight {name}: it got {array.size} of {array.dtype}, "
                    f"and expects {wanted.size} of {wanted.dtype}"
                )

        for name, array in self._weights.items():
            supply(name, array)
        while missing := refitter.get_missing_weights():
            if unknown := [name for name in missing if name not in self._fixed]:
                raise EngineError(f"a TensorRT refit also needs the weights {', '.join(unknown)}")
            for name in missing:
                self._weights[name] = weights_buffer(self._fixed.pop(name))
                supply(name, self._weights[name])
        return refitter

    def _execute(self, count: int, addresses: Mapping[str, int], stream: int) -> None:
        context = self._context
        if not (
            all(context.set_input_shape(port.name, (count, *port.shape)) for port in self._inputs)
            and all(context.set_tensor_address(*item) for item in addresses.items())
            and context.execute_async_v3(stream)
        ):
            raise EngineError(f"TensorRT could not run a batch of {count}; see above")
