"""PyTorch on the folded weights, channels last. On a GPU it replays CUDA graphs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from acclimate.graph.capture import Captured, unused_stream
from acclimate.graph.program import Program
from acclimate.graph.rows import ROWS
from acclimate.graph.structure import Array, Graph, Port
from acclimate.runtime.engines.base import Engine, EngineSettings
from acclimate.runtime.engines.lanes import chunk_size, run_in_lanes


def open_pytorch_engine(graph: Graph, settings: EngineSettings) -> Engine:
    return (
        CudaGraphEngine(graph, settings)
        if settings.device == "cuda"
        else EagerEngine(graph, settings)
    )


class EagerEngine(Engine):
    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        self._names = [port.name for port in graph.outputs]
        self._program = Program(graph, self._names, settings.device, fusion="inference")

    def run(self, frames: Array, outputs: Sequence[str], *rows: Array) -> list[Array]:
        results = self._compute_all(*(torch.from_numpy(each.copy()) for each in (frames, *rows)))
        return [results[self._names.index(name)].numpy() for name in outputs]

    def refresh(self, weights: Mapping[str, Array]) -> None:
        # In place, as CUDA graphs hold the addresses.
        for name, value in weights.items():
            self._program.constants[name].copy_(torch.tensor(value))

    def close(self) -> None:
        self._program.constants.clear()

    def _compute_all(self, frames: Tensor, *rows: Tensor) -> list[Tensor]:
        return self._program(frames, {ROWS: rows[0]} if rows else None)


class CudaGraphEngine(EagerEngine):
    def __init__(self, graph: Graph, settings: EngineSettings) -> None:
        self._compute, upload = unused_stream(), unused_stream()
        self._chunk = chunk_size(settings.batch_size)
        # A graph keeps the kernels that it was recorded with, so these flags need not outlast it.
        exact = torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)
        with torch.cuda.stream(self._compute), exact:
            super().__init__(graph, settings)
            replay = Captured(self._compute_all)
            self._lanes = [
                _Lane(graph, self._chunk, replay, upload, self._compute) for _ in range(2)
            ]
            # Record every size now, the largest first so that the others fit in its memory.
            sizes = {_padded(count, self._chunk) for count in range(1, self._chunk + 1)}
            for size in sorted(sizes, reverse=True):
                replay(*(each[:size] for each in self._lanes[0].device_inputs))
        self._compute.synchronize()

    def run(self, frames: Array, outputs: Sequence[str], *rows: Array) -> list[Array]:
        return run_in_lanes(self._lanes, self._chunk, [frames, *rows], outputs)

    def refresh(self, weights: Mapping[str, Array]) -> None:
        with torch.cuda.stream(self._compute):
            super().refresh(weights)

    def close(self) -> None:
        self._compute.synchronize()
        self._lanes = []
        super().close()


def _padded(count: int, chunk: int) -> int:
    return min(1 << (count - 1).bit_length(), chunk)


def _pinned(port: Port, chunk: int) -> Tensor:
    return torch.zeros(chunk, *port.shape, dtype=getattr(torch, port.dtype)).pin_memory()


class _Lane:
    def __init__(
        self,
        graph: Graph,
        chunk: int,
        replay: Captured,
        upload: torch.cuda.Stream,
        compute: torch.cuda.Stream,
    ) -> None:
        self._replay, self._upload, self._compute = replay, upload, compute
        self._chunk = chunk
        self._inputs = [_pinned(port, chunk) for port in graph.inputs]
        self._results = {port.name: _pinned(port, chunk) for port in graph.outputs}
        self.device_inputs = [pinned.cuda() for pinned in self._inputs]
        self._done = torch.cuda.Event()

    def start(self, inputs: Sequence[Array], outputs: Sequence[str]) -> None:
        count = len(inputs[0])
        with torch.cuda.stream(self._upload):
            for values, pinned, there in zip(inputs, self._inputs, self.device_inputs, strict=True):
                pinned.numpy()[:count] = values
                there[:count].copy_(pinned[:count], non_blocking=True)
        self._compute.wait_stream(self._upload)
        with torch.cuda.stream(self._compute):
            padded = _padded(count, self._chunk)
            computed = self._replay(*(each[:padded] for each in self.device_inputs))
            for (name, pinned), result in zip(self._results.items(), computed, strict=True):
                if name in outputs:
                    pinned[:count].copy_(result[:count], non_blocking=True)
        self._done.record(self._compute)

    def finish(self, count: int, outputs: Sequence[str]) -> list[Array]:
        self._done.synchronize()
        return [self._results[name].numpy()[:count].copy() for name in outputs]
