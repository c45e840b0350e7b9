"""Fakes of pycuda and TensorRT. They prove only the order of our calls.

Work is queued on fake streams and is done as late as the waits allow, so a missing wait or a
buffer that is reused too soon gives wrong numbers. ONNX Runtime does the arithmetic.
"""

import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import onnx

from acclimate.graph.structure import Graph
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine


class FakeStream:
    def __init__(self):
        self.pending = deque()

    def run_through(self, work):
        while work in self.pending:
            self.pending.popleft()()

    def wait_for_event(self, event):
        stream, mark = event.place
        self.pending.append(lambda: stream.run_through(mark))


class FakeEvent:
    def record(self, stream):
        self.place = stream, lambda: None
        stream.pending.append(self.place[1])
        return self

    def synchronize(self):
        self.place[0].run_through(self.place[1])


class FakeCudaDriver:
    """Stands in for `pycuda.driver`."""

    event_flags = SimpleNamespace(DISABLE_TIMING=2)

    def __init__(self):
        self.memory, self.streams, self.pushes = [], [], {}
        self.Context = SimpleNamespace(pop=lambda: self._push(-1), synchronize=self.require_context)

    def _push(self, change=1):
        thread = threading.get_ident()
        self.pushes[thread] = self.pushes.get(thread, 0) + change

    def require_context(self):
        assert self.pushes.get(threading.get_ident()), "no context is current in this thread"

    def init(self):
        pass

    def Device(self, _):
        return SimpleNamespace(retain_primary_context=lambda: SimpleNamespace(push=self._push))

    def Stream(self, _):
        self.streams.append(stream := FakeStream())
        stream.handle = len(self.streams) - 1
        return stream

    def Event(self, _):
        return FakeEvent()

    def pagelocked_empty(self, shape, dtype):
        return np.zeros(shape, dtype)

    def mem_alloc(self, size):
        self.require_context()
        self.memory.append(np.zeros(size, np.uint8))
        return len(self.memory) - 1

    def view(self, address, like):
        return self.memory[address][: like.nbytes].view(like.dtype).reshape(like.shape)

    def memcpy_htod_async(self, address, host, stream):
        self.require_context()
        stream.pending.append(lambda: np.copyto(self.view(address, host), host))

    def memcpy_dtoh_async(self, host, address, stream):
        stream.pending.append(lambda: np.copyto(host, self.view(address, host)))


class FakeTensorRt:
    """Stands in for `tensorrt`'s runtime half. A plan is the ONNX file itself."""

    __version__ = "10.3.0"
    ICudaEngine = IProgressMonitor = object
    Weights = staticmethod(lambda array: array)

    class Logger:
        Severity = SimpleNamespace(ERROR=0)

        def __init__(self, _):
            pass

    def __init__(self, cuda):
        self.cuda, self.refits_work, self.arrays_given = cuda, True, 0
        self.fused_weights = []  # that a refit needs too

    def Runtime(self, _):
        return SimpleNamespace(deserialize_cuda_engine=lambda plan: _FakePlan(self.cuda, plan))

    def Refitter(self, engine, _):
        weights = {}

        def set_named_weights(name, array):
            self.arrays_given += 1
            weights[name] = array
            return array.dtype is np.dtype(engine.graph.constants[name].dtype.name)

        def refit():
            self.cuda.require_context()
            if self.refits_work:
                engine.arithmetic.refresh({name: array.copy() for name, array in weights.items()})
            return True

        return SimpleNamespace(
            set_named_weights=set_named_weights,
            get_missing_weights=lambda: [n for n in self.fused_weights if n not in weights],
            refit_cuda_engine=refit,
        )


class _FakePlan:
    def __init__(self, cuda, plan):
        self.cuda, self.addresses, self.shapes = cuda, {}, {}
        self.graph = Graph.from_onnx(onnx.load_from_string(plan), {})
        self.arithmetic = OnnxRuntimeEngine(self.graph)

    def create_execution_context(self):
        return self

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, handle):
        addresses, names = dict(self.addresses), [port.name for port in self.graph.outputs]
        frames, *rows = (
            self.cuda.view(addresses[port.name], np.empty(self.shapes[port.name], port.dtype))
            for port in self.graph.inputs
        )

        def compute():
            for name, result in zip(names, self.arithmetic.run(frames, names, *rows), strict=True):
                np.copyto(self.cuda.view(addresses[name], result), result)

        self.cuda.streams[handle].pending.append(compute)
        return True
