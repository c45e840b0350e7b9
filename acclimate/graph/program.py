"""Runs a graph in PyTorch, with gradients.

This is how the sidecar trains a model whose Python class it has never seen, and why opening a
bundle needs no code from it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from acclimate.errors import ModelError
from acclimate.graph.fusions import Fusion, fuse
from acclimate.graph.operators import FUSED_OPERATORS, HOST_INPUTS, OPERATORS
from acclimate.graph.operators.support import unsupported_nodes, why_unsupported
from acclimate.graph.structure import Array, Graph, Node

Observer = Callable[[str, Tensor], None]
# From a node and its inputs to its outputs.
Fallback = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class _Step:
    node: Node
    operator: Callable[..., Any]
    bound: tuple[Any, ...]  # the arguments that are known ahead; None elsewhere
    lookups: tuple[tuple[int, str, bool], ...]  # position, value name, wanted as Python numbers
    last_uses: tuple[str, ...]


class Program:
    """Computes `outputs` from frames. With no `fusion`, every node runs as it is written.

    An unsupported node is an error, unless there is a `fallback` to run it.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Sequence[str],
        device: torch.device | str = "cpu",
        *,
        fusion: Fusion | None = "training",
        fallback: Fallback | None = None,
    ) -> None:
        if fallback:
            graph = _with_fallback(graph, outputs, fallback)
        elif reason := why_unsupported(graph, outputs):
            raise ModelError(reason)
        self.device = torch.device(device)
        self.constants: dict[str, Tensor] = {}
        self._input, self._outputs = graph.input.name, tuple(outputs)
        nodes = (fuse(graph, outputs, fusion) if fusion else graph).upstream(outputs)
        # Gradient checkpoints: steps whose output is all that later steps need, and is not
        # overwritten by the next one.
        self.cut_points = [
            index
            for index in replace(graph, nodes=nodes).cut_points()
            if nodes[index + 1].op != "ReluInPlace"
        ]
        last_reader = {name: node for node in nodes for name in node.inputs if name not in outputs}
        sizes: set[str] = set()  # values computed from shapes alone, which stay on the host
        self._steps = []
        for node in nodes:
            computed = [name for name in node.inputs if name and name not in graph.constants]
            on_host = node.op == "Shape" or (bool(computed) and sizes.issuperset(computed))
            # Expanding a weight to the batch's size gives data, not a size.
            if on_host := on_host and node.op not in ("Expand", "Tile"):
                sizes.update(node.outputs)
            last_uses = {name for name in computed if last_reader.get(name) is node}
            self._steps.append(self._compile(node, graph.constants, on_host, tuple(last_uses)))

    def __call__(
        self,
        frames: Tensor,
        overrides: Mapping[str, Tensor] | None = None,
        *,
        batch_momentum: float | None = None,
        recompute_until: Sequence[int] = (),
        observe: Observer | None = None,
    ) -> list[Tensor]:
        """`overrides` stand in for constants.

        With a `batch_momentum`, BatchNorm uses the batch's statistics, and moves its running
        ones that far toward them, in place. Each of the `cut_points` in `recompute_until` ends a
        segment that keeps nothing for the backward pass, and is run again for it.
        """
        values = {**self.constants, **(overrides or {}), self._input: frames}
        start = 0
        for cut in recompute_until:
            segment = self._steps[start : cut + 1]
            values = self._run_recomputed(segment, values, batch_momentum, observe)
            start = cut + 1
        values = self._run(self._steps[start:], values, batch_momentum, observe)
        return [values[name] for name in self._outputs]

    @property
    def step_outputs(self) -> list[str]:
        return [step.node.output for step in self._steps]

    def _run_recomputed(
        self,
        steps: Sequence[_Step],
        values: dict[str, Tensor],
        batch_momentum: float | None,
        observe: Observer | None,
    ) -> dict[str, Tensor]:
        # The second run must not move the statistics again.
        modes = iter([(batch_momentum, observe), (batch_momentum and 0.0, None)])
        results: dict[str, Tensor] = checkpoint(
            lambda: self._run(steps, dict(values), *next(modes)),
            use_reentrant=False,
            preserve_rng_state=False,
        )
        return results

    @staticmethod
    def _run(
        steps: Sequence[_Step],
        values: dict[str, Tensor],
        batch_momentum: float | None,
        observe: Observer | None = None,
    ) -> dict[str, Tensor]:
        for step in steps:
            node, arguments = step.node, list(step.bound)
            for position, name, as_numbers in step.lookups:
                arguments[position] = values[name].tolist() if as_numbers else values[name]
            if node.op == "BatchNormalization":
                arguments.append(batch_momentum)
            results = step.operator(*arguments, **node.attributes)
            results = results if isinstance(results, tuple) else (results,)
            for name, result in zip(node.outputs, results, strict=False):
                values[name] = result
                if observe:
                    observe(name, result)
            for name in step.last_uses:
                del values[name]
        return values

    def _compile(
        self, node: Node, constants: Mapping[str, Array], on_host: bool, last_uses: tuple[str, ...]
    ) -> _Step:
        bound: list[Any] = [None] * len(node.inputs)
        lookups = []
        for position, name in enumerate(node.inputs):
            as_numbers = position in HOST_INPUTS.get(node.op, ())
            if name in constants and (as_numbers or on_host):
                value = constants[name]
                bound[position] = value.tolist() if as_numbers else torch.tensor(value)
            elif name:
                if name in constants and name not in self.constants:
                    self.constants[name] = self._upload(constants[name])
                lookups.append((position, name, as_numbers))
        operator = OPERATORS.get(node.op) or FUSED_OPERATORS[node.op]
        return _Step(node, operator, tuple(bound), tuple(lookups), last_uses)

    def _upload(self, value: Array) -> Tensor:
        tensor = torch.tensor(value, device=self.device)
        # Frames arrive channels last, the layout that oneDNN and cuDNN are fastest in.
        return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _with_fallback(graph: Graph, outputs: Sequence[str], fallback: Fallback) -> Graph:
    replacements = {
        node: replace(node, op="Fallback", attributes={"run": partial(fallback, node)})
        for node in unsupported_nodes(graph, outputs)
    }
    return replace(graph, nodes=[replacements.get(node, node) for node in graph.nodes])
