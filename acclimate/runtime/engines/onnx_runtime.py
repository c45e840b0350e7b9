"""ONNX Runtime, on CPU or CUDA. A session's weights are fixed, so a refresh makes a new one."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import onnxruntime

from acclimate.errors import EngineError, first_line
from acclimate.graph.structure import Array, Graph
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.engines.base import Engine, EngineSettings

# For a program that imported it before Acclimate, too soon for the variable to count.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    onnxruntime.disable_telemetry_events()

_PROVIDERS = {
    "cpu": ("CPUExecutionProvider", {}),
    # The default search for convolution kernels would run again at every refresh.
    "cuda": ("CUDAExecutionProvider", {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}),
}


class OnnxRuntimeEngine(Engine):
    is_thread_safe = True

    def __init__(self, graph: Graph, settings: EngineSettings | None = None) -> None:
        self._inputs = [port.name for port in graph.inputs]
        self._device = settings.device if settings else "cpu"
        if self._device == "cuda":
            onnxruntime.preload_dlls()  # the CUDA libraries that pip installed
        self._session = self._new_session(graph)
        # A session copies the weights. Only a refresh needs the graph again, and brings its own.
        self._graph = None if settings and not settings.refreshable else graph

    def run(self, frames: Array, outputs: Sequence[str], *rows: Array) -> list[Array]:
        inputs = [np.ascontiguousarray(values) for values in (frames, *rows)]
        binding = self._session.io_binding()
        for name, values in zip(self._inputs, inputs, strict=True):
            binding.bind_cpu_input(name, values)
        for name in outputs:
            binding.bind_output(name, self._device)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            lacks_memory = "alloc" in str(error).lower()
            cause = "memory ran out: lower --batch-size" if lacks_memory else first_line(error)
            raise EngineError(f"ONNX Runtime failed on {len(frames)} frames: {cause}") from error
        return list(binding.copy_outputs_to_cpu())

    def refresh(self, weights: Mapping[str, Array]) -> None:
        assert self._graph
        self._session = None  # to free it first
        self._session = self._new_session(self._graph.with_constants(weights))

    def close(self) -> None:
        self._session = self._graph = None

    def _new_session(self, graph: Graph) -> onnxruntime.InferenceSession:
        # Parsing a model holds the GIL, and would stall serving if the weights were inside it.
        large = {
            name: onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(value))
            for name, value in graph.constants.items()
            if (value.dtype.kind == "f" or value.dtype == np.int8) and value.size > 16
        }
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # its errors are raised as well
        # Left to itself it starts a thread on every core, even those that the process may not use.
        if usable_cores() != os.cpu_count():
            options.intra_op_num_threads = usable_cores()
        options.add_external_initializers(list(large), list(large.values()))
        # Spinning threads take the cores from decoding, the standby and the sidecar. With them
        # a swap delays a frame three times as long.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        model = graph.to_onnx(external=large).SerializeToString()
        provider = _PROVIDERS[self._device]
        try:
            session = onnxruntime.InferenceSession(
                model, options, [provider], enable_fallback=False
            )
        except Exception as error:  # its errors share no base class
            raise EngineError(f"ONNX Runtime refuses the graph: {first_line(error)}") from error
        if session.get_providers()[0] != provider[0]:
            raise EngineError(
                "ONNX Runtime could not start its CUDA provider and would have run on the CPU. "
                "Check that onnxruntime-gpu matches the installed CUDA and cuDNN: acclimate doctor"
            )
        return session
