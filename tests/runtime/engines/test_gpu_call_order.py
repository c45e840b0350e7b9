"""GPU-only code on fakes. This proves the order of calls, and nothing about real hardware."""

import contextlib
import importlib
import itertools
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from acclimate import MethodOptions
from acclimate.adapt.learning.learner import Learner
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.methods import recipe_for
from acclimate.adapt.policy.base import Blend
from acclimate.adapt.sidecar.messages import TrainingBatch
from acclimate.bundle.manifest import CLASS_INDEX, LOGITS
from acclimate.errors import EngineError
from acclimate.graph import capture
from acclimate.runtime.engines import availability, choice
from acclimate.runtime.engines.base import EngineSettings
from acclimate.runtime.engines.graphs import TableGraph
from acclimate.runtime.engines.pytorch import CudaGraphEngine
from acclimate.runtime.engines.table import TableEngine
from acclimate.runtime.gpu import Gpu, find_gpu
from tests import nets
from tests.fake_gpu import FakeCudaDriver, FakeTensorRt

GPU = Gpu("Fake GPU", "8.7", "12.6")


@pytest.fixture
def fake_tensorrt(monkeypatch, tmp_path):
    monkeypatch.setenv("ACCLIMATE_CACHE", str(tmp_path))
    for module in (choice, availability):
        monkeypatch.setattr(module, "find_gpu", lambda: GPU)
    cuda = FakeCudaDriver()
    fake = FakeTensorRt(cuda)
    fake.builds = 0

    def builder(model, *_):
        fake.builds += 1
        return SimpleNamespace(build=lambda _: model)

    modules = {"tensorrt": fake, "pycuda": SimpleNamespace(driver=cuda), "pycuda.driver": cuda}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    ours = [
        f"acclimate.runtime.engines.{n}"
        for n in ("cuda_buffers", "tensorrt_build", "tensorrt_engine")
    ]
    for name in ours:
        monkeypatch.delitem(sys.modules, name, raising=False)
    fake.module = importlib.import_module(ours[-1])
    fake.module.PlanBuilder = builder
    yield fake
    for name in ours:
        del sys.modules[name]
    assert not any(cuda.pushes.values())


def test_fake_tensorrt_waits_for_each_transfer_from_any_thread(fake_tensorrt, exported, frames):
    module, bundle = pickle.loads(pickle.dumps(exported("plain")))
    state = bundle.source_state.perturbed(seed=5)
    chosen = choice.choose_engine(precision="fp32", batch_size=5)
    assert str(chosen) == "tensorrt in FP32 on Fake GPU"
    with chosen.open_classifier(bundle) as engine, ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(engine.refresh, bundle.engine_weights(state)).result()
        (logits,) = engine.run(frames, [LOGITS])
    np.testing.assert_allclose(logits, nets.logits_with(module, state, frames), atol=1e-3)
    assert fake_tensorrt.arrays_given == len(bundle.source_engine_weights)


def test_fake_tensorrt_rebuilds_only_stale_or_damaged_plans(fake_tensorrt, bundle, tmp_path):
    def builds_after_opening(**options):
        choice.choose_engine("tensorrt", **options).open_classifier(bundle).close()
        return fake_tensorrt.builds

    assert [builds_after_opening(), builds_after_opening()] == [1, 1]
    (plan,) = tmp_path.rglob("*.plan")
    plan.write_bytes(plan.read_bytes()[:-1])
    assert [builds_after_opening(), builds_after_opening(precision="fp32")] == [2, 3]
    fake_tensorrt.__version__ = "11.1.0"
    assert builds_after_opening() == 4
    fake_tensorrt.module.find_gpu = lambda: Gpu("Another", "9.0", "13.0")
    assert [builds_after_opening(), builds_after_opening()] == [5, 5]


def test_fake_tensorrt_whose_refit_does_nothing_is_not_served(fake_tensorrt, bundle, tmp_path):
    fake_tensorrt.refits_work = False
    with pytest.raises(
        EngineError, match=r"logits after a refresh differ from PyTorch's by 0\.\d+"
    ):
        choice.choose_engine("tensorrt", "fp32").open_classifier(bundle)
    assert not list(tmp_path.rglob("*.plan"))


def test_fake_tensorrt_is_given_the_other_weights_that_a_refit_needs(fake_tensorrt, bundle):
    fixed = bundle.graph("classifier").constants.keys() - bundle.source_engine_weights.keys()
    fake_tensorrt.fused_weights = [min(fixed)]
    choice.choose_engine("tensorrt", "fp32").open_classifier(bundle).close()
    assert fake_tensorrt.arrays_given == len(bundle.source_engine_weights) + 1
    fake_tensorrt.fused_weights = ["its own"]
    with pytest.raises(EngineError, match="also needs the weights its own"):
        choice.choose_engine("tensorrt", "fp32").open_classifier(bundle)


def test_fake_tensorrt_uploads_each_frames_row(fake_tensorrt, exported, frames):
    module, bundle = exported("plain")
    states = [bundle.source_state.perturbed(seed, 0.2) for seed in range(3)]
    with contextlib.closing(choice.choose_engine(None, "fp32", 5).open_table(bundle)) as table:
        (logits,) = table.run(frames, [LOGITS], states * 16)
    for start, state in enumerate(states):
        expected = nets.logits_with(module, state, frames[start::3])
        np.testing.assert_allclose(logits[start::3], expected, atol=1e-3)


@pytest.mark.parametrize(("slowest", "chosen"), [("int8", "fp16"), ("fp16", "int8")])
def test_fake_tensorrt_serves_int8_only_if_it_is_faster(
    fake_tensorrt, quantized, monkeypatch, slowest, chosen
):
    times = iter([[2.0], [1.0]][:: 1 if slowest == "int8" else -1])
    monkeypatch.setattr(choice.timeit, "repeat", lambda *_, **__: next(times))
    for _ in range(2):  # the second time it remembers
        assert choice.choose_engine().for_bundle(quantized("plain")).precision == chosen


def test_a_fake_driver_that_is_too_old_for_the_installed_tensorrt_is_named(
    fake_tensorrt, monkeypatch
):
    monkeypatch.setattr(availability, "installed_version", {"tensorrt-cu13": "11.1"}.get)
    with pytest.raises(EngineError, match=r"needs CUDA 13 .* has 12\.6.*\[tensorrt-cu12\]"):
        choice.choose_engine("tensorrt")


def test_fake_tensorrt_that_is_too_old_is_refused(fake_tensorrt):
    fake_tensorrt.__version__ = "8.6.2"
    with pytest.raises(EngineError, match=r"10\.3 or later"):
        choice.choose_engine("tensorrt")


@pytest.mark.skipif(find_gpu() is not None, reason="needs a machine with no GPU")
def test_a_fake_gpu_that_nothing_can_use_is_not_passed_over_in_silence(monkeypatch):
    for module in (choice, availability):
        monkeypatch.setattr(module, "find_gpu", lambda: GPU)
    with mock.patch.object(choice._log, "warning") as warning:
        assert str(choice.choose_engine()) == "onnxruntime in FP32 on the CPU"
    assert [call.args[1] for call in warning.call_args_list] == list(choice.ENGINES[:-1])
    with pytest.raises(EngineError, match=r"pip install '\.\[gpu\]'"):
        choice.choose_engine("onnxruntime-cuda")


@pytest.fixture
def fake_cuda_graphs(monkeypatch):
    """A replay runs the function again from the recorded inputs into the recorded outputs."""
    record = capture.Captured._record

    def fake_record(self, inputs):
        _, inputs, outputs = record(self, inputs)

        def replay():
            for fixed, result in zip(outputs, self._function(*inputs), strict=True):
                fixed.copy_(result)

        return capture._Recording(SimpleNamespace(replay=replay), inputs, outputs)

    handles = itertools.cycle(range(32))  # as PyTorch's pool hands them out
    monkeypatch.setattr(capture, "_streams_in_use", weakref.WeakValueDictionary())
    monkeypatch.setattr(torch.cuda, "Stream", lambda: mock.MagicMock(cuda_stream=next(handles)))
    for name in ("Event", "CUDAGraph", "current_stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    for name in ("stream", "graph"):
        spec = mock.create_autospec(
            getattr(torch.cuda, name), return_value=contextlib.nullcontext()
        )
        monkeypatch.setattr(torch.cuda, name, spec)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    monkeypatch.setattr(capture.Captured, "_record", fake_record)


def test_fake_cuda_graphs_of_two_engines_never_share_a_stream(fake_cuda_graphs, bundle):
    def streams_of_new_engine():
        engine = CudaGraphEngine(bundle.graph("classifier"), EngineSettings(batch_size=1))
        return engine, {torch.cuda.graph.call_args.args[2].cuda_stream, engine._compute.cuda_stream}

    _first, taken = streams_of_new_engine()
    assert len(taken) == 2
    for _ in range(29):
        torch.cuda.Stream()  # other users of the pool, who bring it round to the first's streams
    assert not taken & streams_of_new_engine()[1]


def test_fake_cuda_graphs_take_each_frames_row(fake_cuda_graphs, exported, frames):
    module, bundle = exported("transformer")
    states = [bundle.source_state.perturbed(seed, 0.2) for seed in range(2)]
    rows = TableGraph(bundle, int8=None, half=False, per_frame=True)
    with CudaGraphEngine(rows.take_graph(), EngineSettings(batch_size=12)) as engine:
        (logits,) = TableEngine(engine, rows.row, mixes=True).run(frames[:18], [LOGITS], states * 9)
    for start, state in enumerate(states):
        expected = nets.logits_with(module, state, frames[start:18:2])
        np.testing.assert_allclose(logits[start::2], expected, atol=1e-3)


def test_fake_cuda_graphs_serve_padded_chunks(fake_cuda_graphs, exported, frames):
    module, bundle = exported("plain")
    state = bundle.source_state.perturbed(seed=5)
    with CudaGraphEngine(bundle.graph("classifier"), EngineSettings(batch_size=12)) as engine:
        engine.refresh(bundle.engine_weights(state))
        classes, logits = engine.run(frames[:41], [CLASS_INDEX, LOGITS])
    np.testing.assert_allclose(logits, nets.logits_with(module, state, frames[:41]), atol=1e-3)
    np.testing.assert_array_equal(classes, logits.argmax(1))
    assert torch.cuda.graph.call_count == len({1, 2, 4, 8, 12})


@pytest.mark.parametrize(
    ("name", "method"), [("plain", "motta"), ("plain", "auto"), ("transformer", "sparse-cl")]
)
def test_fake_cuda_graphs_leave_learning_unchanged(
    fake_cuda_graphs, exported, frames, name, method
):
    bundle = exported(name)[1]
    recipe = recipe_for(method, bundle.manifest, MethodOptions())
    objective = Objective(bundle.graph("trainable"), bundle.manifest.norms, recipe)
    plain = Learner(objective)
    with mock.patch.object(objective, "device", SimpleNamespace(type="cuda")):
        captured = Learner(objective)
    for count, batch in enumerate((frames[:10], frames[10:20], frames[20:]), 1):
        blend = Blend(1 / count, np.full(4, 0.1 * count)) if method == "auto" else None
        candidates = (each.update([TrainingBatch(batch, blend)]) for each in (captured, plain))
        torch.testing.assert_close(*(candidate.checkpoint.tensors for candidate in candidates))


@pytest.mark.parametrize(
    ("name", "method"),
    [("odd-norms", "motta"), ("transformer", "sparse-cl"), ("transformer", "auto")],
)
def test_a_step_never_reads_a_value_from_its_device(exported, name, method):
    """No fake here: PyTorch's meta device has no values, so any such read raises."""
    bundle = exported(name)[1]
    recipe = recipe_for(method, bundle.manifest, MethodOptions())
    objective = Objective(bundle.graph("trainable"), bundle.manifest.norms, recipe, "meta")
    frames = torch.empty(8, 32, 32, 3, dtype=torch.uint8, device="meta")
    present = torch.empty(8, dtype=torch.bool, device="meta")
    theta = objective.parameters.source
    gradient, *_ = objective.direction(
        frames, present, theta, objective.statistics.source, objective.no_prediction
    )
    assert gradient.shape == theta.shape
