"""The published methods' gate and buffers."""

from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from acclimate.adapt.evidence.buffer import BalancedBuffer, RecentBuffer
from acclimate.adapt.evidence.gates import passes_gate
from acclimate.bundle.manifest import ODP_DEGREES
from acclimate.runtime.engines.onnx_runtime import OnnxRuntimeEngine
from tests.adapt.builders import recipe, served_batch


@given(st.lists(st.integers(0, 4), max_size=60), st.integers(2, 9), st.integers(0, 99))
def test_the_balanced_buffer_evicts_from_a_largest_class(classes, capacity, seed):
    storage = np.zeros(capacity, int)
    buffer = BalancedBuffer(storage, seed)
    for number, predicted in enumerate(classes):
        before = Counter(buffer.classes)
        buffer.add(np.array(number), predicted)
        evicted = before + Counter([predicted]) - Counter(buffer.classes)
        assert evicted.total() == (number >= capacity)
        assert all(before[c] == max(before.values()) for c in evicted)
        assert [classes[held] for held in storage[: len(buffer)]] == buffer.classes


@given(st.integers(0, 30), st.integers(2, 9))
def test_the_recent_buffer_holds_the_newest_frames(count, capacity):
    storage = np.zeros(capacity, int)
    buffer = RecentBuffer(storage, 0)
    for _ in range(2):
        for number in range(count):
            buffer.add(np.array(number), 0)
        assert sorted(storage[: len(buffer)]) == list(range(count))[-capacity:]
        buffer.after_update()


def test_the_gate_needs_both_confidence_and_a_low_odp_score(bundle, frames):
    confidence = np.resize([0.32, 0.33, 0.9], len(frames))
    batch = served_batch(frames, confidence=confidence)
    asked = np.ones(len(frames), bool)
    with OnnxRuntimeEngine(bundle.graph("odp")) as engine:
        (degrees,) = engine.run(frames, [ODP_DEGREES])
        limit = np.median(degrees)
        both = passes_gate(
            batch, asked, replace(recipe(bundle, "motta"), max_odp_degrees=limit), engine
        )
    np.testing.assert_array_equal(both, (confidence >= 0.33) & (degrees <= limit))
    no_odp = passes_gate(batch, asked, recipe(bundle, "motta", odp=False), None)
    np.testing.assert_array_equal(no_odp, confidence >= 0.33)
    assert passes_gate(
        batch, asked, recipe(bundle, "motta", odp=False, confidence_gate=False), None
    ).all()
