"""What keeps each engine from running on this machine, and the remedy."""

import importlib
import importlib.metadata
import importlib.util
import re

from acclimate.errors import first_line
from acclimate.runtime.gpu import Gpu, find_gpu

NO_ONNX_RUNTIME = "ONNX Runtime is not installed. Run pip install '.[cpu]'"

_OLDEST_TENSORRT = (10, 3)


def has_onnx_runtime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def gpu_obstacle(engine: str) -> str | None:
    """Why an engine can't use a GPU here; None if it can."""
    if engine == "onnxruntime":
        return "it runs on the CPU"
    if (gpu := find_gpu()) is None:
        return "no NVIDIA GPU is visible. Check the driver and CUDA_VISIBLE_DEVICES"
    if engine == "tensorrt":
        return _tensorrt_obstacle(gpu)
    if engine == "pytorch":
        return torch_obstacle(gpu)
    if has_onnx_runtime():
        providers = importlib.import_module("onnxruntime").get_available_providers()
        if "CUDAExecutionProvider" in providers:
            return None
    return "there is no CUDA provider. Run pip uninstall -y onnxruntime && pip install '.[gpu]'"


def torch_obstacle(gpu: Gpu) -> str | None:
    torch = importlib.import_module("torch")
    if torch.cuda.is_available():
        return None
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs"
    return (
        f"PyTorch {torch.__version__}, built for {build}, can't use the GPU. Install a build for "
        f"CUDA {gpu.cuda_version}; on a Jetson, follow docs/jetson.md"
    )


def _tensorrt_obstacle(gpu: Gpu) -> str | None:
    is_old_driver = int(gpu.cuda_version.partition(".")[0]) < 13
    extra = "tensorrt-cu12" if is_old_driver else "tensorrt"
    if is_old_driver and installed_version("tensorrt-cu13"):
        return (
            f"this TensorRT needs CUDA 13 (driver 580), and the driver has {gpu.cuda_version}. "
            "Uninstall the tensorrt-cu13 packages, then run pip install '.[tensorrt-cu12]'"
        )
    try:
        version = importlib.import_module("tensorrt").__version__
        importlib.import_module("pycuda.driver")
    except ImportError as error:
        return f"{first_line(error)}. Run pip install '.[{extra}]', or follow docs/jetson.md"
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TENSORRT:
        return f"TensorRT {version} is installed, and 10.3 or later is needed"
    return None
