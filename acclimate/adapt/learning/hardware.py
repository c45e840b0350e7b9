"""Sets up the sidecar's process and its learner for the device that they run on."""

import ctypes
import math
import os
import platform

import psutil
import torch

from acclimate.adapt.learning.learner import Learner
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.sidecar.messages import Setup
from acclimate.errors import SidecarError
from acclimate.graph.structure import Graph

# A Jetson's one memory also holds the system, both processes' libraries and the engines.
_MEMORY_SHARE = 0.35
# On a CPU, running parts of FlatEM's FP32 passes twice costs little time and saves much memory.
_FLATEM_GOAL_BYTES = 2.4e9
# On CUDA the cap is enforced, so the plan leaves room for the allocator's gaps.
_CUDA_GOAL_SHARE = 0.75
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def learner_for_this_machine(setup: Setup) -> Learner:
    graph, recipe, settings = setup.graph, setup.policy.recipe, setup.settings
    torch.set_num_threads(settings.threads)
    if settings.device == "cuda" and settings.lockstep:
        _use_deterministic_cuda()
    if settings.device == "cpu":
        memory = psutil.virtual_memory().total
        reduced = torch.bfloat16 if _bfloat16_pays(graph) else None
    elif torch.cuda.is_available():
        memory, reduced = torch.cuda.get_device_properties(0).total_memory, torch.float16
        torch.backends.cudnn.allow_tf32 = False  # FlatEM's FP32 passes must be exact
    else:
        raise SidecarError(
            "its PyTorch can't use the GPU. Install one that can, or pass --sidecar-device cpu"
        )
    cap = settings.memory_gb * 1e9 if settings.memory_gb else _MEMORY_SHARE * memory
    is_frugal = (settings.device, recipe.step, settings.memory_gb) == ("cpu", "flatem", None)
    goal = _FLATEM_GOAL_BYTES if is_frugal else math.inf
    if settings.device == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(cap / memory, 1.0))
        goal = _CUDA_GOAL_SHARE * cap
    objective = Objective(
        graph,
        setup.norms,
        recipe,
        settings.device,
        reduced=reduced if settings.precision == "mixed" else None,
        memory_cap=cap,
        memory_goal=goal,
    )
    has_room = is_frugal and cap > 2 * _FLATEM_GOAL_BYTES
    has_room |= not any(objective.recompute_until.values())
    if settings.device == "cpu" and has_room and not settings.memory_gb:
        _keep_freed_memory()
    return Learner(objective)


def _use_deterministic_cuda() -> None:
    """Call it before CUDA starts, as cuBLAS's workspace is sized only once."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # A few operators, such as reflection padding, have no deterministic gradient. They only warn.
    torch.use_deterministic_algorithms(True, warn_only=True)
    # With `warn_only` the fused attention kernels stay nondeterministic, so use the plain one.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)


def _bfloat16_pays(graph: Graph) -> bool:
    """It does on a CPU with the instructions for it, except in grouped convolutions."""
    native = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()  # not in older PyTorch
    return native and all(node.attributes.get("group", 1) == 1 for node in graph.nodes)


def _keep_freed_memory() -> None:
    """glibc maps each large tensor anew, and the page faults take much of a pass.

    The heap that it keeps instead has gaps, so this is for when memory is neither tight nor capped.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
