"""Every GPU check and benchmark in one go: python -m benchmarks.gpu --output gpu.json

It needs no network. Speed doesn't depend on the weights, so they are random unless a ResNet-50
checkpoint is given. The record is rewritten after each step, and a step that fails is recorded
as such. Without a GPU it runs a small rehearsal on the CPU.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from acclimate import Bundle, Classifier, MethodOptions, export_bundle
from acclimate.adapt.methods import recipe_for
from acclimate.bench.baseline import EagerMotta
from acclimate.bundle.manifest import CLASS_INDEX, FRAMES
from acclimate.bundle.reference import probe_frames
from acclimate.doctor import environment
from acclimate.export.loading import load_model
from acclimate.files import replace_file
from acclimate.graph.structure import Graph, Port
from acclimate.runtime.engines.availability import gpu_obstacle
from acclimate.runtime.engines.choice import ENGINES, choose_engine
from acclimate.runtime.engines.swap import EnginePool
from acclimate.runtime.gpu import find_gpu
from benchmarks.mixed_precision import direction_cosines
from benchmarks.serving import seconds
from tests import nets

LIMIT_SECONDS, CONFORMANCE_SECONDS = 470, 200
ON_GPU = find_gpu() is not None
DEVICE = "cuda" if ON_GPU else "cpu"
BATCH, BUFFER, REPEATS, CAMERAS = (512, 64, 20, 16) if ON_GPU else (8, 4, 2, 4)


def conformance() -> dict[str, Any]:
    """Small networks and ResNet-18: TensorRT takes minutes to build the larger ones."""
    chosen = "not (resnet50 or mobilenetv3 or vit-tiny)"
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "tests/runtime/engines/test_conformance.py",
            "-k",
            chosen,
        ],
        env=os.environ | {"ACCLIMATE_TEST_RANDOM_WEIGHTS": "1"},
        capture_output=True,
        text=True,
        timeout=CONFORMANCE_SECONDS,
    )
    return {"passed": result.returncode == 0, "log": result.stdout.splitlines()[-80:]}


def serving(bundle: Bundle, engine: str, frames: np.ndarray) -> dict[str, Any]:
    choice = choose_engine(engine, batch_size=BATCH)
    with closing(EnginePool(bundle, choice)) as pool:
        pool.reserve(1)
        cameras = [pool.add("first")]

        def median_seconds(parts: list[np.ndarray], repeats: int) -> float:
            batch = list(zip(cameras, parts, strict=True))
            return statistics.median(
                seconds(lambda: pool.run(batch, [CLASS_INDEX])) for _ in range(repeats)
            )

        record = {
            "engine": str(choice),
            "frames_per_second": len(frames) / median_seconds([frames], REPEATS),
            "batch_1_ms": 1000 * median_seconds([frames[:1]], 20 * REPEATS),
            "swap_ms": 1000 * seconds(lambda: cameras[0].swap(bundle.reference.perturbed_state)),
        }
        cameras += [pool.add(str(n), bundle.source_state.perturbed(n)) for n in range(1, CAMERAS)]
        one_each = np.split(np.resize(frames, (CAMERAS, *frames.shape[1:])), CAMERAS)
        mixed = CAMERAS / median_seconds(one_each, 10 * REPEATS)
        # An engine for each camera serves live frames one at a time.
        return record | {
            "many_cameras_frames_per_second": mixed,
            "many_cameras_against_one_at_a_time": mixed * record["batch_1_ms"] / 1000,
        }


def motta_against_eager(bundle: Bundle, module: nn.Module, frames: np.ndarray) -> dict[str, Any]:
    options = MethodOptions(guard=False, buffer_size=BUFFER)
    batches = np.split(frames, len(frames) // BUFFER)

    def rate(method: Classifier | EagerMotta) -> float:
        method.predict_prepared(batches[0])  # the first update records graphs and picks kernels
        began = time.perf_counter()
        for batch in batches:
            method.predict_prepared(batch)
        if ON_GPU:
            torch.cuda.synchronize()
        return len(frames) / (time.perf_counter() - began)

    eager = rate(
        EagerMotta(module, bundle.manifest, recipe_for("motta", bundle.manifest, options), DEVICE)
    )
    with Classifier(
        bundle, method="motta", options=options, engine="pytorch", lockstep=True, batch_size=BUFFER
    ) as ours:
        result = {"frames_per_second": rate(ours), "eager_frames_per_second": eager}
        return result | {
            "ratio": result["frames_per_second"] / eager,
            "summary": asdict(ours.summary()),
        }


def pycuda_round_trip(frames: np.ndarray) -> dict[str, Any]:
    """The TensorRT engine's buffers and streams, around a device copy in TensorRT's place."""
    import pycuda.driver as cuda

    from acclimate.runtime.engines.cuda_buffers import CudaBuffers, gpu_context

    def copy(count: int, addresses: dict[str, int], handle: int) -> None:
        cuda.memcpy_dtod_async(
            addresses["copy"], addresses[FRAMES], count * frames[0].nbytes, buffers.compute
        )

    ports = [Port(name, "uint8", frames.shape[1:]) for name in (FRAMES, "copy")]
    with (
        gpu_context(),
        closing(CudaBuffers(Graph(ports[0], ports[1:], [], {}), 48, copy)) as buffers,
    ):
        return {"passed": bool(np.array_equal(buffers.run([frames], ["copy"])[0], frames))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--checkpoint", type=Path, help="ResNet-50 weights")
    arguments = parser.parse_args()
    began = time.monotonic()
    # A thread, as no signal interrupts a TensorRT build. The record so far is on disk.
    watchdog = threading.Timer(LIMIT_SECONDS, os._exit, [1])
    watchdog.daemon = True
    watchdog.start()
    name = "resnet50.tv_in1k"
    module = (
        load_model(name, arguments.checkpoint).module
        if arguments.checkpoint
        else nets.untrained(name)
    )
    with tempfile.TemporaryDirectory() as folder:
        bundle = export_bundle(module, folder)
        frames = probe_frames((224, 224), BATCH)
        engines = (
            [e for e in ENGINES if not gpu_obstacle(e)] if ON_GPU else ["pytorch", "onnxruntime"]
        )
        steps: dict[str, Callable[[], Any]] = {
            "conformance": conformance,
            "motta": partial(motta_against_eager, bundle, module, frames),
            "mixed_precision": partial(direction_cosines, bundle, frames[:BUFFER], DEVICE),
            **({"pycuda": partial(pycuda_round_trip, frames)} if ON_GPU else {}),
            # TensorRT last, as its build takes longest.
            **{f"serving/{e}": partial(serving, bundle, e, frames) for e in reversed(engines)},
        }
        record: dict[str, Any] = {
            "environment": environment(),
            "weights": "checkpoint" if arguments.checkpoint else "random",
            **dict.fromkeys(steps, "not reached in time"),
            "not_on_gpu": {e: reason for e in ENGINES if (reason := gpu_obstacle(e))},
        }
        for title, step in steps.items():
            try:
                record[title] = step()
            except Exception:
                record[title] = {"passed": False, "log": traceback.format_exc().splitlines()}
            record["seconds"] = time.monotonic() - began
            print(title, json.dumps(record[title], indent=1), flush=True)
            replace_file(arguments.output, json.dumps(record, indent=1).encode())
    watchdog.cancel()
    sys.exit(not all(record[title].get("passed", True) for title in steps))


if __name__ == "__main__":
    main()
