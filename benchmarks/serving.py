"""Serving speed as ratios in one run: python -m benchmarks.serving MODEL PHOTO_FOLDER

Each pair of measurements is interleaved, and the median ratio is reported.
"""

import statistics
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from acclimate import Bundle, Classifier
from acclimate.bundle.manifest import CLASS_INDEX, FEATURES, FRAMES, LOGITS, PRUNED_FEATURES
from acclimate.graph.structure import Graph, Port
from acclimate.models import open_model
from acclimate.runtime.engines.choice import choose_engine, open_on_cpu
from acclimate.runtime.engines.swap import EnginePool
from acclimate.runtime.sources.files import Source
from acclimate.runtime.sources.pictures import read_still

FRAME_COUNT, BATCH, ROUNDS = 128, 8, 5


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(
    title: str, count: int, ours: Callable[[], object], other: Callable[[], object]
) -> None:
    pairs = [(seconds(ours), seconds(other)) for _ in range(ROUNDS + 1)][1:]
    rates = [count / statistics.median(times) for times in zip(*pairs, strict=True)]
    ratio = statistics.median(theirs / mine for mine, theirs in pairs)
    print(f"{title}: {rates[0]:.1f} against {rates[1]:.1f} frames/s, ratio {ratio:.2f}")


def pipeline_against_bare_session(bundle: Bundle, files: list[str], frames: np.ndarray) -> None:
    model = bundle.graph("classifier").to_onnx().SerializeToString()
    import onnxruntime  # benchmarks.gpu imports this module, and may have none

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    rivals = {"ONNX Runtime": lambda batch: session.run([LOGITS], {FRAMES: batch})}
    rivals |= openvino_runners(model)
    batches = np.split(frames, len(frames) // BATCH)
    with Classifier(bundle, method="none", engine="onnxruntime") as classifier:
        for name, run in rivals.items():
            compare(
                f"Method none from JPEG files, against bare {name} on decoded frames",
                len(frames),
                lambda: list(classifier.run(*files)),
                lambda run=run: [run(batch) for batch in batches],
            )


def openvino_runners(model: bytes) -> dict[str, Callable[[np.ndarray], object]]:
    """If it is installed. On a CPU that has bfloat16, its default is not FP32."""
    try:
        import openvino
    except ImportError:
        print("OpenVINO is not installed")
        return {}
    core = openvino.Core()
    graph = core.read_model(model)
    graph.reshape([BATCH, *(side.get_length() for side in list(graph.input().partial_shape)[1:])])
    usual = core.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    return {
        f"OpenVINO in {name}": core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": name})
        for name in dict.fromkeys(["f32", usual])
    }


def pruned_against_masked(bundle: Bundle, frames: np.ndarray) -> None:
    """A masked network has the source's shapes, and a dense engine doesn't skip zeros."""
    graph = bundle.graph("odp")

    def one_pass(output: str) -> Callable[[], object]:
        port = Port(output, "float32", graph.constants["odp/directions"].shape[:1])
        part: Graph = replace(graph, outputs=[port]).trimmed()
        engine = open_on_cpu(part)
        return lambda: [engine.run(batch, [output]) for batch in np.split(frames[: 4 * BATCH], 4)]

    compare(
        "Pruned pass, against full size",
        4 * BATCH,
        one_pass(PRUNED_FEATURES),
        one_pass(FEATURES),
    )


def swap_stall(bundle: Bundle, frames: np.ndarray) -> None:
    pool = EnginePool(bundle, choose_engine("onnxruntime"))
    pool.reserve(1)
    engine = pool.add("camera")

    def serve() -> float:
        return 1000 * seconds(lambda: pool.run([(engine, frames[:1])], [CLASS_INDEX]))

    usual = statistics.median(serve() for _ in range(50))
    delays, durations = [], []
    for seed in range(20):
        swapper = threading.Thread(target=engine.swap, args=[bundle.source_state.perturbed(seed)])
        swapper.start()
        during = []
        while swapper.is_alive():
            during.append(serve())
        delays.append(max(*during, serve()) - usual)
        durations.append(sum(during))
    print(
        f"One frame takes {usual:.1f} ms. A swap takes {statistics.median(durations):.0f} ms "
        f"in the background, and delays its slowest frame by {statistics.median(delays):.1f} ms "
        f"(worst of 20 swaps {max(delays):.1f} ms)"
    )


def main(model: str, folder: str) -> None:
    bundle = open_model(model)
    files = Source(folder).files[:FRAME_COUNT]
    frames = np.stack([read_still(file, bundle.manifest.preprocessing) for file in files])
    pipeline_against_bare_session(bundle, files, frames)
    pruned_against_masked(bundle, frames)
    swap_stall(bundle, frames)


if __name__ == "__main__":
    main(*sys.argv[1:])
