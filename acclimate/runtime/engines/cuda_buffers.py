"""The pycuda side of the TensorRT engine: the context, streams and pinned buffers."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pycuda.driver as cuda

from acclimate.graph.structure import Array, Graph
from acclimate.runtime.engines.lanes import run_in_lanes

# Queues the compute, given the frame count, each tensor's device address and the stream's handle.
Execute = Callable[[int, Mapping[str, int], int], None]


@functools.cache
def _primary_context() -> Any:
    """The context that TensorRT, PyTorch and every other user of the CUDA runtime share."""
    cuda.init()
    return cuda.Device(0).retain_primary_context()


@contextmanager
def gpu_context() -> Iterator[None]:
    """Needed in each thread around all that touches the device, freeing included."""
    _primary_context().push()
    try:
        yield
    finally:
        cuda.Context.pop()


class CudaBuffers:
    """Moves frames to a computation and its results back. Use it inside `gpu_context`."""

    def __init__(self, graph: Graph, chunk: int, execute: Execute) -> None:
        self._chunk = chunk
        non_blocking = 1  # never waits for other libraries' work on the default stream
        upload, self.compute = cuda.Stream(non_blocking), cuda.Stream(non_blocking)
        self._lanes = [_Lane(graph, chunk, execute, upload, self.compute) for _ in range(2)]

    def run(self, inputs: Sequence[Array], outputs: Sequence[str]) -> list[Array]:
        return run_in_lanes(self._lanes, self._chunk, inputs, outputs)

    def close(self) -> None:
        cuda.Context.synchronize()
        self._lanes.clear()


class _Lane:
    def __init__(
        self, graph: Graph, chunk: int, execute: Execute, upload: Any, compute: Any
    ) -> None:
        self._inputs, self._execute = [port.name for port in graph.inputs], execute
        self._upload, self._compute = upload, compute
        self._pinned: dict[str, Array] = {
            port.name: cuda.pagelocked_empty((chunk, *port.shape), port.dtype)
            for port in (*graph.inputs, *graph.outputs)
        }
        self._device = {name: cuda.mem_alloc(array.nbytes) for name, array in self._pinned.items()}
        self._addresses = {name: int(memory) for name, memory in self._device.items()}
        self._uploaded, self._done = (cuda.Event(cuda.event_flags.DISABLE_TIMING) for _ in range(2))

    def start(self, inputs: Sequence[Array], outputs: Sequence[str]) -> None:
        count = len(inputs[0])
        for name, values in zip(self._inputs, inputs, strict=True):
            pinned = self._pinned[name][:count]
            pinned[:] = values
            cuda.memcpy_htod_async(self._device[name], pinned, self._upload)
        self._compute.wait_for_event(self._uploaded.record(self._upload))
        self._execute(count, self._addresses, self._compute.handle)
        for name in outputs:
            cuda.memcpy_dtoh_async(self._pinned[name][:count], self._device[name], self._compute)
        self._done.record(self._compute)

    def finish(self, count: int, outputs: Sequence[str]) -> list[Array]:
        self._done.synchronize()
        return [self._pinned[name][:count].copy() for name in outputs]
