"""Batches that mix cameras, regions and boxes, and frames that fail by themselves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from acclimate import Classifier, export_bundle
from acclimate.bundle.norm_state import NormState
from acclimate.bundle.saved_state import encode_state
from acclimate.errors import InputError
from acclimate.runtime.engines.swap import EnginePool
from acclimate.runtime.sources.pictures import prepare
from tests import nets
from tests.pictures import PICTURES, saved
from tests.rtsp import program
from tests.running import eventually


@pytest.fixture
def states(bundle, tmp_path):
    """A folder with a different state for each of five cameras."""
    (folder := tmp_path / "states").mkdir()
    by_name = {}
    for number in range(1, 6):
        tensors = bundle.source_state.perturbed(number, 0.3).tensors
        state = by_name[name := f"camera{number}"] = NormState(number, tensors)
        (folder / f"{name}.safetensors").write_bytes(encode_state(state, bundle, name))
    return folder, by_name


@pytest.fixture
def batches(monkeypatch):
    """For each batch, how many crops each of its cameras gave."""
    sizes, run = [], EnginePool.run

    def recorded(pool, batch, names):
        sizes.append([len(crops) for _, crops in batch])
        return run(pool, batch, names)

    monkeypatch.setattr(EnginePool, "run", recorded)
    return sizes


def confidence(module, state, frames):
    return torch.tensor(nets.logits_with(module, state, frames)).softmax(1).amax(1).tolist()


def test_threads_that_wait_for_the_engine_share_its_next_batch(exported, frames, states, batches):
    (module, bundle), (folder, by_name) = exported("plain"), states
    with (
        Classifier(bundle, method="none", state=folder) as classifier,
        ThreadPoolExecutor(5) as threads,
    ):
        cameras, batcher = list(map(classifier.camera, by_name)), classifier._cameras.batcher
        with classifier._cameras.context.pool._table.lock:  # the first batch stays on the engine
            replies = [threads.submit(cameras[0].predict_prepared, frames[:2])]
            eventually(lambda: batches)
            replies += [threads.submit(c.predict_prepared, frames[:2]) for c in cameras[1:]]
            eventually(lambda: len(batcher._waiting) == 4)
        for state, reply in zip(by_name.values(), replies, strict=True):
            expected = confidence(module, state, frames[:2])
            assert [p.confidence for p in reply.result()] == pytest.approx(expected, abs=1e-4)
            assert {p.version for p in reply.result()} == {state.version}
    assert batches == [[2], [2, 2, 2, 2]]


def test_live_cameras_and_their_regions_share_batches_and_take_fair_turns(
    bundle, states, batches, tmp_path
):
    program("gst-launch-1.0")
    (regions := tmp_path / "regions.yaml").write_text(
        "regions: {a: [0, 0, 40, 40], b: [20, 0, 64, 48]}"
    )
    pipeline = "videotestsrc is-live=true ! video/x-raw,width=64,height=48,framerate=100/1"
    folder, by_name = states
    with (
        Classifier(bundle, method="none", state=folder, batch_size=6) as classifier,
        closing(classifier.run(*(f"{n}={pipeline}" for n in by_name), regions=regions)) as results,
    ):
        seen = set()
        while len(seen) < 5:
            seen |= {result.source for result in islice(results, 2)}
        served = []
        for result in islice(results, 120):
            threading.Event().wait(0.004)  # a consumer slower than the cameras
            served.append(result)
    assert [result.region for result in served] == ["a", "b"] * 60
    assert all(r.prediction.version == by_name[r.source].version for r in served)
    assert min(sum(r.source == name for r in served) for name in by_name) >= 16
    assert [2, 2, 2] in batches
    assert max(map(sum, batches)) == 6


def test_each_box_gets_the_answer_of_its_crop_and_an_empty_one_gets_none(bundle):
    frame = np.concatenate(list(PICTURES[:3]), axis=1)
    boxes = np.array([[0, 0, 36, 36], [50, 9, 50, 20], [72, 0, 108, 36]])
    with Classifier(bundle, method="none") as classifier:
        first, _, third = classifier.predict_batch(PICTURES[:3])
        assert classifier.predict(frame, boxes=boxes) == [first, None, third]
        assert classifier.predict(frame, boxes=boxes[1:2]) == [None]
        assert classifier.predict(frame, boxes=np.empty((0, 4))) == []


def test_a_frame_without_pixels_costs_its_batch_nothing(bundle):
    empty = np.zeros((0, 7, 3), np.uint8)
    with Classifier(bundle, method="none") as classifier:
        first, second = classifier.predict_batch(PICTURES[:2])
        mixed = [PICTURES[0], empty, Image.new("RGB", (0, 0)), PICTURES[1]]
        assert classifier.predict_batch(mixed) == [first, None, None, second]
        assert (classifier.summary().frames, classifier.summary().unreadable) == (4, 2)
        for call in (lambda: classifier.predict(empty), lambda: classifier.predict_batch([empty])):
            with pytest.raises(InputError, match=r"\(0, 7, 3\)"):
                call()


class DividesByContrast(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = nets.build("plain")

    def forward(self, pixels):
        contrast = pixels.amax((2, 3), keepdim=True) - pixels.amin((2, 3), keepdim=True)
        return self.network(pixels / contrast)


@pytest.mark.parametrize("engine", ["onnxruntime", "pytorch"])
def test_a_frame_with_no_finite_answer_gets_an_error_and_the_run_goes_on(tmp_path, engine):
    bundle = export_bundle(DividesByContrast(), tmp_path / "bundle", preprocessing=nets.SMALL)
    pictures = [PICTURES[0], np.zeros_like(PICTURES[0]), PICTURES[1]]
    with Classifier(bundle, engine=engine, precision="fp32") as classifier:
        first, blank, last = classifier.run(saved(pictures, tmp_path / "stills"))
        assert (blank.prediction, "not finite" in blank.error) == (None, True)
        prepared = np.stack([prepare(picture, nets.SMALL) for picture in pictures])
        assert classifier.predict_prepared(prepared) == [first.prediction, None, last.prediction]
        assert (classifier.summary().frames, classifier.summary().unreadable) == (4, 2)
