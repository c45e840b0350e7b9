"""Many cameras on one real sidecar. Their engines are fakes, which only hold a state."""

import os
import signal
import threading
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

from acclimate.adapt.adapter import Adapter
from acclimate.adapt.context import SWAP_THREADS, AdaptationContext
from acclimate.adapt.sidecar.messages import SidecarSettings
from acclimate.errors import EngineError
from tests.adapt.builders import recipe, served_batch
from tests.running import eventually


class FakeCamera:
    """Its `swap` runs each of `faults` once. A crop's class is its region."""

    def __init__(self, context, name, callback=lambda _: None):
        self.state, self.faults, self.decisions = context.bundle.source_state, [], []
        self.looked_at, self._callback = 0, callback
        self.adapter = Adapter(context, name, self, self._on_decision, self._on_gate)

    @property
    def version(self):
        return self.state.version

    def swap(self, state):
        if self.faults:
            self.faults.pop(0)()
        self.state = state
        return True

    def show(self, frames, batch_size=48):
        index = np.arange(len(frames))
        batch = served_batch(frames, class_index=index % 10, region=index + 1)
        while len(index):
            size = min(self.adapter.batch_limit() or batch_size, batch_size)
            self.adapter.observe(batch.take(index[:size]), self.version)
            index = index[size:]

    def show_until(self, frames, condition):
        eventually(lambda: self.show(frames) or condition())

    def close(self):
        self.adapter.close()

    def _on_decision(self, decision):
        self.decisions.append(decision)
        self._callback(decision)

    def _on_gate(self, event):
        self.looked_at += len(event.admitted)


def running(bundle, lockstep):
    """The tiny network's statistics fit no picture, so to `auto` every picture is shifted."""
    auto = recipe(bundle, "auto", guard=False, budget=1)
    settings = SidecarSettings("cpu", "fp32", None, lockstep)
    with closing(AdaptationContext(bundle, auto, settings, None, 0)) as context:
        context.sidecar.wait_until_ready()
        yield context


@pytest.fixture(scope="module")
def background(bundle):
    yield from running(bundle, lockstep=False)


@pytest.fixture(scope="module")
def lockstep(bundle):
    yield from running(bundle, lockstep=True)


@pytest.fixture
def camera():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(FakeCamera(*arguments)))


@contextmanager
def stalled(context, by, frames):
    """The sidecar is stopped, with a request of the camera `by` in it."""
    context.policy_thread.submit(int).result()  # any round in progress has made its request
    eventually(lambda: not context.sidecar.is_busy)
    os.kill(context.sidecar.pid, signal.SIGSTOP)
    try:
        by.show_until(frames, lambda: context.sidecar.is_busy)
        yield
    finally:
        os.kill(context.sidecar.pid, signal.SIGCONT)


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_camera_rolls_back_while_anothers_request_is_stuck(background, camera, frames):
    north, south = camera(background, "north"), camera(background, "south")
    north.show_until(frames, lambda: north.version)
    with stalled(background, south, frames):
        # By now its own next check is waiting for a turn.
        later = north.looked_at + 6 * 16
        north.show_until(frames, lambda: north.looked_at >= later)
        assert north.version
        north.show_until(frames // 8, lambda: "has changed" in north.decisions[-1].reason)
        assert (north.version, south.decisions) == (0, [])
    north.show_until(frames // 8, lambda: north.version and south.version)
    assert background.sidecar.restarts == 0


def test_a_change_of_picture_does_not_wait_for_the_cameras_own_update(background, camera, frames):
    north = camera(background, "north")
    north.show_until(frames, lambda: north.version)
    with stalled(background, north, frames):
        north.show_until(frames // 8, lambda: north.decisions[-1].verdict == "roll back")
        decided = len(north.decisions)
    # The stuck reply comes now, and was for the bright picture.
    eventually(lambda: not background.sidecar.is_busy)
    background.policy_thread.submit(int).result()
    assert all(d.frame >= north.decisions[decided - 1].frame for d in north.decisions[decided:])
    north.show_until(frames // 8, lambda: north.version)


def test_a_camera_adapts_while_anothers_swap_is_stuck(background, camera, frames):
    north, south = camera(background, "north"), camera(background, "south")
    released = threading.Event()
    south.faults = [released.wait]
    try:
        south.show_until(frames, lambda: not south.faults)
        north.show_until(frames, lambda: north.version)
        assert south.version == 0
    finally:
        released.set()
    assert eventually(lambda: south.version) == 1


def test_256_cameras_take_turns_on_a_few_threads(background, camera, frames):
    before, first = threading.active_count(), camera(background, "first")
    cameras = [camera(background, str(index)) for index in range(255)]
    with stalled(background, first, frames):
        for each in cameras:
            each.show(frames[:16])
        eventually(lambda: cameras[-1].looked_at)
    # However eager the first is, its second turn comes after everyone's first.
    first.show_until(frames, lambda: len(first.decisions) > 1)
    assert sum(not each.decisions for each in cameras) < SWAP_THREADS
    assert threading.active_count() <= before + SWAP_THREADS + 1


def test_lockstep_on_regions_does_not_depend_on_the_batch_size(lockstep, camera, frames):
    one, many = camera(lockstep, "gate"), camera(lockstep, "gate")
    for _ in range(3):
        one.show(frames, batch_size=1)
        many.show(frames, batch_size=11)
    assert one.decisions == many.decisions
    assert one.version > 1
    np.testing.assert_equal(dict(one.state.tensors), dict(many.state.tensors))


@pytest.mark.parametrize("error", [EngineError("refit failed"), MemoryError()])
def test_a_failed_swap_is_a_hold_and_leaves_no_trace(lockstep, camera, frames, error):
    gate = camera(lockstep, "gate")
    gate.faults = [lambda: None, raising(error)]
    gate.show(frames[:32])
    assert [(d.verdict, d.version) for d in gate.decisions] == [("publish", 1), ("hold", 1)]
    assert "couldn't load" in gate.decisions[-1].reason
    checkpoint = gate.adapter._loop.served.checkpoint
    for name, tensor in checkpoint.tensors.items():
        np.testing.assert_array_equal(tensor, gate.state.tensors[name])
    gate.show(np.concatenate([frames, frames[::-1]]))
    assert gate.version > 1


def test_a_failed_roll_back_is_tried_again(lockstep, camera, frames):
    gate = camera(lockstep, "gate")
    gate.show(frames[:16])
    gate.faults = [raising(EngineError("refit failed"))] * 2
    for _ in range(4):
        gate.show(frames[:16] // 8)
    verdicts = [(decision.verdict, decision.version) for decision in gate.decisions]
    assert verdicts == [("publish", 1), ("hold", 1), ("hold", 1), ("roll back", 0)]


def test_a_callback_that_raises_does_not_end_learning(lockstep, camera, frames):
    gate = camera(lockstep, "gate", raising(ValueError("the user's bug")))
    gate.show(frames[:32])
    assert [decision.version for decision in gate.decisions] == [1, 2]


def test_an_update_that_arrives_after_a_reset_is_dropped(background, camera, frames):
    north, south = camera(background, "north"), camera(background, "south")
    with stalled(background, north, frames):
        north.adapter.reset()
    south.show_until(frames, lambda: south.version)
    assert (north.version, north.decisions) == (0, [])
