"""What is installed, and whether each engine gives right answers on this machine."""

import importlib
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from acclimate.bundle.folder import Bundle
from acclimate.errors import EngineError
from acclimate.runtime.cores import usable_cores
from acclimate.runtime.engines.availability import (
    has_onnx_runtime,
    installed_version,
    torch_obstacle,
)
from acclimate.runtime.engines.choice import ENGINES, choose_engine
from acclimate.runtime.gpu import find_gpu

_PACKAGES = (
    *("acclimate", "torch", "tensorrt", "tensorrt-cu12", "tensorrt-cu13", "pycuda"),
    *("onnxruntime", "onnxruntime-gpu"),
)
_JETPACK_BY_L4T = {"35": "5", "36": "6", "38": "7", "39": "7"}
_TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


@dataclass(frozen=True)
class Finding:
    subject: str
    verdict: Literal["ok", "unavailable", "failed"]
    detail: str


def environment() -> dict[str, str]:
    gpu = find_gpu()
    driver = _search(_DRIVER_VERSION, r"\s(\d+\.\d+[\d.]*)\s")
    release = _search(_TEGRA_RELEASE, r"R(\d+) .*REVISION: ([\d.]+)")
    return {
        "system": platform.platform(),
        "processor": (
            _search(Path("/proc/cpuinfo"), r"model name\s*: (.*)") or [platform.machine()]
        )[0],
        "cores": str(usable_cores()),
        "Python": platform.python_version(),
        "GPU": f"{gpu.name}, compute capability {gpu.compute_capability}" if gpu else "none",
        "driver": driver[0] if driver else "none found",
        "CUDA (driver)": gpu.cuda_version if gpu else "none",
        "JetPack": (
            f"{_JETPACK_BY_L4T.get(release[0], 'unknown')} (L4T {'.'.join(release)})"
            if release
            else "none"
        ),
        **{name: installed_version(name) or "not installed" for name in _PACKAGES},
        "ONNX Runtime providers": (
            ", ".join(importlib.import_module("onnxruntime").get_available_providers())
            if has_onnx_runtime()
            else "none"
        ),
    }


def installation_problems() -> Iterator[Finding]:
    if (gpu := find_gpu()) and (obstacle := torch_obstacle(gpu)):
        yield Finding("PyTorch, which learning needs", "failed", obstacle)
    if installed_version("onnxruntime") and installed_version("onnxruntime-gpu"):
        yield Finding(
            "ONNX Runtime wheels",
            "failed",
            "onnxruntime and onnxruntime-gpu overwrite each other's files. Run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install '.[gpu]'",
        )


def check_engines(bundle: Bundle) -> Iterator[Finding]:
    """Each engine's self-check, in FP32 and, on a GPU, in FP16."""
    for name in ENGINES:
        try:
            device = choose_engine(name).device
        except EngineError as error:
            yield Finding(name, "unavailable", str(error))
            continue
        # That engine is the graph runner that learning uses.
        if name == "pytorch" and (reason := bundle.manifest.why_no_learning):
            yield Finding(name, "unavailable", reason)
            continue
        for precision in ("fp32", "fp16") if device == "cuda" else ("fp32",):
            choice = choose_engine(name, precision)
            try:
                choice.open_classifier(bundle, thorough=True).close()
                choice.open_table(bundle).close()
                if not bundle.manifest.why_no_pruned_model:
                    choice.open_odp(bundle).close()
                yield Finding(str(choice), "ok", "matches PyTorch as built, refreshed and restored")
            except EngineError as error:
                yield Finding(str(choice), "failed", str(error))


def sample_bundle(folder: Path) -> Bundle:
    """A small untrained network with every kind of norm layer, which needs no download."""
    import torch
    from torch import nn

    from acclimate.bundle.manifest import Preprocessing
    from acclimate.export.exporter import export_bundle

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(32), nn.Linear(32, 10)),
        )
    return export_bundle(module, folder, preprocessing=Preprocessing(size_hw=(64, 64)))


def _search(path: Path, pattern: str) -> tuple[str, ...]:
    found = re.search(pattern, path.read_text()) if path.is_file() else None
    return found.groups() if found else ()
