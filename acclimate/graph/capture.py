"""Replays a PyTorch function as a CUDA graph: one launch in the place of hundreds."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from acclimate.errors import EngineError

_WARM_UP_RUNS = 2
_POOLED_STREAMS = 32

_streams_in_use: WeakValueDictionary[int, torch.cuda.Stream] = WeakValueDictionary()
# PyTorch allows one capture at a time in a process.
_capturing = threading.Lock()


def unused_stream() -> torch.cuda.Stream:
    """PyTorch hands out the streams of a small pool in turn, whether or not they are in use."""
    for _ in range(_POOLED_STREAMS):
        stream = torch.cuda.Stream()
        if _streams_in_use.setdefault(stream.cuda_stream, stream) is stream:
            return stream
    raise EngineError("all of PyTorch's CUDA streams are in use: close another classifier")


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


class Captured:
    """Records the function once for each set of input shapes.

    The function must not change its inputs or wait for the GPU. Its results are overwritten by
    the next call, as all recordings share their memory.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._recordings: dict[tuple[torch.Size, ...], _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()
        # cuBLAS has a workspace for each stream, whose address a recording keeps. Two engines
        # that were recorded on one stream would overwrite it when they run at the same time.
        self._stream = unused_stream()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._recordings:
            self._recordings[shapes] = self._record([tensor.clone() for tensor in inputs])
        recording = self._recordings[shapes]
        for fixed, tensor in zip(recording.inputs, inputs, strict=True):
            fixed.copy_(tensor)
        recording.graph.replay()
        return recording.outputs

    def _record(self, inputs: list[Tensor]) -> _Recording:
        # Libraries pick their kernels and allocate on first use, which a capture forbids.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for _ in range(_WARM_UP_RUNS):
                self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        with (
            _capturing,
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            outputs = self._function(*inputs)
        return _Recording(graph, inputs, outputs)
