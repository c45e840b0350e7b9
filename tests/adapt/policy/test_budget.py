"""The budget holds whatever the cameras ask for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from acclimate.adapt.policy.budget import SAVING_SECONDS, Budget


def budget_for(cameras, share):
    budget = Budget(share, now=0)
    for camera in range(cameras):
        budget.join(camera, now=0)
    return budget


@given(st.floats(0.01, 1), st.lists(st.tuples(st.floats(0, 20), st.floats(0, 5)), max_size=200))
def test_a_greedy_camera_spends_its_savings_and_its_share_and_no_more(share, waits_and_jobs):
    budget, now, spent = budget_for(1, share), 0.0, 0.0
    for wait, job in waits_and_jobs:
        now += wait
        if budget.level(0, now) > 0:
            budget.spend(0, job)
            now, spent = now + job, spent + job
    assert spent <= share * (SAVING_SECONDS + now) + 5 + 1e-6
    assert budget.level(0, now + (SAVING_SECONDS + 5) / share) == 1


@given(st.lists(st.floats(0.1, 3), min_size=1, max_size=5), st.integers(0, 3))
def test_greedy_cameras_split_the_whole_share_evenly_however_long_their_jobs(jobs, sleepers):
    budget, now, spent = budget_for(len(jobs) + sleepers, 0.2), 0.0, [0.0] * len(jobs)
    while now < 1000:
        now += 0.2
        for camera, job in enumerate(jobs):
            if budget.level(camera, now) > 0:
                budget.spend(camera, job)
                now, spent[camera] = now + job, spent[camera] + job
    assert spent == pytest.approx([0.2 * now / len(jobs)] * len(jobs), abs=0.2 * SAVING_SECONDS + 3)


def test_a_new_camera_brings_no_savings():
    budget = budget_for(1, 0.1)
    budget.spend(0, 10)
    budget.leave(0, now=10)
    budget.join(1, now=10)
    assert budget.level(1, now=10) < 0
