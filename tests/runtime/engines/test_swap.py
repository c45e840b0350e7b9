"""The pool on real engines: how many it holds, and what a slow or failed swap costs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from acclimate import export_bundle
from acclimate.bundle.manifest import LOGITS
from acclimate.errors import EngineError
from acclimate.runtime.engines.choice import choose_engine
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from acclimate.runtime.engines.self_check import check_classifier
from acclimate.runtime.engines.swap import EnginePool
from tests import nets


@pytest.fixture
def open_engines(monkeypatch):
    engines, start = [], OnnxRuntimeEngine.__init__

    def counted(engine, *arguments):
        start(engine, *arguments)
        engines.append(engine)

    monkeypatch.setattr(OnnxRuntimeEngine, "__init__", counted)
    return lambda: sum(engine._session is not None for engine in engines)


def assert_serves_each_state(pool, module, cameras, frames):
    for camera, answers in zip(
        cameras, pool.run([(c, frames) for c in cameras], [LOGITS]), strict=True
    ):
        expected = nets.logits_with(module, camera.state, frames)
        np.testing.assert_allclose(answers.outputs[LOGITS], expected, atol=2e-3)


def test_engines_do_not_grow_with_the_cameras(exported, frames, open_engines):
    module, bundle = exported("plain")
    source, random = bundle.source_state, np.random.default_rng(0)
    with closing(EnginePool(bundle, choose_engine("onnxruntime"))) as pool:
        cameras = [pool.add(str(number)) for number in range(6)]
        assert open_engines() == 1
        for seed in range(60):
            to_source = seed % 3 == 0 or 30 < seed < 50
            cameras[random.integers(6)].swap(source if to_source else source.perturbed(seed, 0.3))
            assert_serves_each_state(pool, module, cameras, frames[:2])
            assert open_engines() <= 4
        for seed, camera in enumerate(cameras):
            camera.swap(source.perturbed(seed))
        assert open_engines() == 1
    assert open_engines() == 0


def test_cameras_that_swap_at_once_each_get_their_own_state(exported, frames, open_engines):
    module, bundle = exported("plain")
    source = bundle.source_state

    def adapt(number):
        camera = pool.add(str(number))
        for step in range(12):
            assert camera.swap(source.perturbed(20 * number + step, 0.3) if step % 3 else source)
            (answers,) = pool.run([(camera, frames[:2])], [LOGITS])
            yield camera.state, answers.outputs[LOGITS]

    with (
        closing(EnginePool(bundle, choose_engine("onnxruntime"))) as pool,
        ThreadPoolExecutor(5) as threads,
    ):
        for served in threads.map(lambda number: list(adapt(number)), range(5)):
            for state, logits in served:
                expected = nets.logits_with(module, state, frames[:2])
                np.testing.assert_allclose(logits, expected, atol=2e-3)
    assert open_engines() == 0


def test_a_stalled_refresh_holds_up_no_batch_and_no_other_camera(exported, frames, monkeypatch):
    module, bundle = exported("plain")
    stalled, resume, refresh = threading.Event(), threading.Event(), OnnxRuntimeEngine.refresh

    def stall_once(engine, weights):
        if not stalled.is_set():
            stalled.set()
            resume.wait(60)
        refresh(engine, weights)

    with (
        closing(EnginePool(bundle, choose_engine("onnxruntime"))) as pool,
        ThreadPoolExecutor(1) as thread,
    ):
        cameras = [pool.add("slow"), pool.add("other")]
        monkeypatch.setattr(OnnxRuntimeEngine, "refresh", stall_once)
        slow = thread.submit(cameras[0].swap, bundle.source_state.perturbed(1, 0.3))
        stalled.wait(60)
        assert cameras[1].swap(bundle.source_state.perturbed(2, 0.3))
        cameras.append(pool.add("new"))
        assert_serves_each_state(pool, module, cameras, frames[:2])
        assert (slow.done(), cameras[0].version) == (False, 0)
        resume.set()
        assert slow.result()
        assert_serves_each_state(pool, module, cameras, frames[:2])


def test_after_a_failed_refresh_the_old_state_serves_and_the_next_works(
    exported, frames, monkeypatch
):
    module, bundle = exported("plain")
    first, second = (bundle.source_state.perturbed(seed, 0.3) for seed in range(2))

    def fail(engine, _):
        engine._session = None
        raise MemoryError

    with closing(EnginePool(bundle, choose_engine("onnxruntime"))) as pool:
        camera = pool.add("gate", first)
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="MemoryError"):
            patch.setattr(OnnxRuntimeEngine, "refresh", fail)
            camera.swap(second)
        assert camera.state is first
        assert_serves_each_state(pool, module, [camera], frames)
        assert camera.swap(second)
        assert_serves_each_state(pool, module, [camera], frames)


class TokensFirst(nn.Module):
    """As `nn.MultiheadAttention` has them by default."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Conv2d(3, 8, 8, 8), nn.LayerNorm(8)
        self.head = nn.Linear(8, nets.CLASSES)

    def forward(self, pixels):
        return self.head(self.norm(self.embed(pixels).flatten(2).permute(2, 0, 1)).relu().mean(0))


def test_a_model_whose_batch_is_not_first_still_serves_many_states(tmp_path, frames):
    torch.manual_seed(0)
    module = nets.as_if_trained(TokensFirst())
    bundle = export_bundle(module, tmp_path / "bundle", preprocessing=nets.SMALL)
    with closing(EnginePool(bundle, choose_engine("pytorch", "fp32"))) as pool:
        cameras = [pool.add(str(n), bundle.source_state.perturbed(n, 0.3)) for n in range(4)]
        # 16 frames in all: as many as there are tokens, so a wrong broadcast would raise nothing.
        assert_serves_each_state(pool, module, cameras, frames[:4])


@pytest.mark.parametrize("name", nets.BUILDERS)
@pytest.mark.parametrize("share", [0, 0.2])
def test_a_refresh_that_does_little_fails_the_self_check_at_any_tolerance(exported, name, share):
    bundle = exported(name)[1]
    source = bundle.source_engine_weights

    class Weak(OnnxRuntimeEngine):
        def refresh(self, weights):
            super().refresh({n: source[n] + share * (weights[n] - source[n]) for n in weights})

    with (
        Weak(bundle.graph("classifier")) as engine,
        pytest.raises(EngineError, match="moves its features only"),
    ):
        check_classifier(engine, bundle, tolerance=100)
