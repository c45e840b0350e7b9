"""Fits a backward pass under a memory cap, by running parts of the forward pass twice.

Smaller batches would change BatchNorm's statistics. Recomputing changes no result.
"""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from acclimate.errors import InputError
from acclimate.graph.program import Program

# Gradients and kernel workspaces alive at one time, counted in copies of the largest activation.
_WORKING_COPIES = 3


def plan_recomputation(
    program: Program,
    probe: Tensor,
    parameters: Mapping[str, Tensor],
    batch_size: int,
    cap: float,
    goal: float,
) -> list[int]:
    """The `recompute_until` with the longest segments that meets `goal`, or else the leanest.

    It must fit `cap`. Both are in bytes, and `probe` is a batch.
    """
    kept, sizes = _bytes_by_step(program, probe, parameters)
    weights = sum(tensor.nbytes for tensor in program.constants.values())

    def peak(cuts: list[int]) -> float:
        edges = itertools.pairwise([-1, *cuts, len(kept) - 1])
        # A segment is run again while the inputs of all earlier ones are still held.
        held = itertools.accumulate((sizes[cut] for cut in cuts), initial=0)
        most = max(h + sum(kept[a + 1 : b + 1]) for h, (a, b) in zip(held, edges, strict=True))
        return weights + (most + _WORKING_COPIES * max(sizes)) * batch_size / len(probe)

    plans = [_segments(program.cut_points, kept, sum(kept) / count) for count in range(1, 17)]
    leanest = min(plans, key=peak)
    if peak(leanest) <= cap:
        return next((cuts for cuts in plans if peak(cuts) <= min(cap, goal)), leanest)
    raise InputError(
        f"an update on {batch_size} frames needs {peak(leanest) / 1e9:.2g} GB, and the "
        f"sidecar may use {cap / 1e9:.2g} GB: lower --buffer-size or raise --sidecar-memory"
    )


def _segments(cut_points: list[int], kept: list[int], limit: float) -> list[int]:
    """From the end, as the last segment is the one that runs only once."""
    cuts, end = [], len(kept)
    for cut, earlier in itertools.pairwise([*reversed(cut_points), -1]):
        if sum(kept[earlier + 1 : end]) > limit:
            cuts.append(cut)
            end = cut + 1
    return cuts[::-1]


def _bytes_by_step(
    program: Program, probe: Tensor, parameters: Mapping[str, Tensor]
) -> tuple[list[int], list[int]]:
    """For each step, what it keeps for the backward pass, and the size of its output."""
    steps = {name: index for index, name in enumerate(program.step_outputs)}
    kept, sizes = [0] * len(steps), [0] * len(steps)
    seen = {tensor.untyped_storage().data_ptr() for tensor in program.constants.values()}
    pending: list[Tensor] = []

    def note_saved(tensor: Tensor) -> Tensor:
        pending.append(tensor)
        return tensor.detach()

    def note_output(name: str, output: Tensor) -> None:
        if name in steps:
            sizes[steps[name]] = output.nbytes
            for storage in (tensor.untyped_storage() for tensor in pending):
                kept[steps[name]] += storage.nbytes() * (storage.data_ptr() not in seen)
                seen.add(storage.data_ptr())
            pending.clear()

    with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
        program(probe, parameters, observe=note_output)
    return kept, sizes
