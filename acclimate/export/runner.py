"""Runs any graph for export's own passes, even one with operators that `Program` lacks."""

import importlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor

from acclimate.errors import ModelError, first_line
from acclimate.graph.program import Observer, Program
from acclimate.graph.structure import OPSET, Array, Graph, Node, onnx_type
from acclimate.runtime.engines.availability import has_onnx_runtime
from acclimate.runtime.engines.base import Engine

Shapes = dict[str, tuple[int, ...]]


class Runner(Engine):
    """With `as_fp16` it rounds every weight and value to FP16, which few CPUs compute in."""

    def __init__(self, graph: Graph, *, as_fp16: bool = False) -> None:
        self._names, self._as_fp16 = [port.name for port in graph.outputs], as_fp16
        self._program = Program(graph, self._names, fusion=None, fallback=_evaluate)
        self._weights: dict[str, Tensor] = {}
        if as_fp16:
            largest = torch.finfo(torch.float16).max
            for name, value in self._program.constants.items():
                if value.is_floating_point():
                    _round_to_fp16(name, value.clamp_(-largest, largest))

    def run(self, frames: Array, outputs: Sequence[str], *rows: Array) -> list[Array]:
        results = self.observed(frames, _round_to_fp16 if self._as_fp16 else None)
        return [results[self._names.index(name)].numpy() for name in outputs]

    def observed(self, frames: Array, observe: Observer | None) -> list[Tensor]:
        return self._program(torch.tensor(frames), self._weights, observe=observe)

    def refresh(self, weights: Mapping[str, Array]) -> None:
        self._weights = {name: torch.tensor(value) for name, value in weights.items()}

    def close(self) -> None:
        self._program.constants.clear()


def run_on_zeros(graph: Graph, batch: int, observe: Observer) -> None:
    frames, runner = np.zeros((batch, *graph.input.shape), graph.input.dtype), Runner(graph)
    try:
        runner.observed(frames, observe)
    except (RuntimeError, TypeError, IndexError) as error:
        cause = first_line(error)
        raise ModelError(f"the traced model fails on a batch of {batch}: {cause}") from error


def shapes_of(graph: Graph) -> Shapes:
    """Every value's shape for a batch of one."""
    shapes = {graph.input.name: (1, *graph.input.shape)}
    run_on_zeros(graph, 1, lambda name, value: shapes.update({name: tuple(value.shape)}))
    return shapes


def _round_to_fp16(_: str, value: Tensor) -> None:
    # An expanded view can't be written to, and what it shows is rounded already.
    if value.is_floating_point() and 0 not in value.stride():
        value.copy_(value.half())


def _evaluate(node: Node, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """One node in ONNX Runtime or, without that, in ONNX's slow reference evaluator."""
    named = zip(node.inputs, inputs, strict=True)
    feeds = {name: value.contiguous().numpy() for name, value in named if value is not None}
    graph = helper.make_graph(
        [helper.make_node(node.op, node.inputs, node.outputs, **node.attributes)],
        node.name,
        [helper.make_tensor_value_info(n, onnx_type(v.dtype), v.shape) for n, v in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.outputs if name],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", OPSET)])
    try:
        results = _evaluator(model)(None, feeds)
    except Exception as error:  # their errors share no base class
        raise ModelError(f"the ONNX operator {node.op} can't run: {first_line(error)}") from error
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        raise ModelError(f"the ONNX operator {node.op} gives no tensor, which is not supported")
    tensors = map(torch.tensor, results)
    return tuple(next(tensors) if name else torch.empty(0) for name in node.outputs)


def _evaluator(model: onnx.ModelProto) -> Callable[..., Sequence[object]]:
    if has_onnx_runtime():
        onnxruntime = importlib.import_module("onnxruntime")
        evaluator = onnxruntime.InferenceSession(
            model.SerializeToString(), providers=["CPUExecutionProvider"]
        )
    else:
        evaluator = importlib.import_module("onnx.reference").ReferenceEvaluator(model)
    run: Callable[..., Sequence[object]] = evaluator.run
    return run
