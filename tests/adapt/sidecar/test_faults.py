"""A real sidecar that is killed, stopped or starved."""

import os
import signal
import sys

import psutil
import pytest

from acclimate import Classifier
from acclimate.adapt.sidecar import process, supervisor
from acclimate.errors import InputError, SidecarError
from acclimate.runtime.backoff import Backoff
from tests.running import EAGER, eventually, serve_until


def sidecar_pid(classifier):
    return eventually(lambda: classifier._cameras.context.adaptation.sidecar.pid)


def test_lockstep_loses_nothing_with_its_sidecar_until_it_keeps_dying(bundle, stills, monkeypatch):
    monkeypatch.setattr("acclimate.runtime.backoff.FIRST_SECONDS", 0.01)
    for index in range(60):
        os.link(stills / f"frame{index % 12}.png", stills / f"more{index}.png")
    with Classifier(bundle, method="motta", options=EAGER, lockstep=True) as classifier:
        expected, results = list(classifier.run(stills)), []
        for result in classifier.run(stills):
            results.append(result)
            if result.frame == 20:
                os.kill(sidecar_pid(classifier), signal.SIGKILL)
        assert classifier.status().sidecar_restarts == 1
        monkeypatch.setattr(process, "_START", "raise SystemExit(3)")
        os.kill(sidecar_pid(classifier), signal.SIGKILL)
        with pytest.raises(SidecarError, match="status 3, 3 times in a row"):
            list(classifier.run(stills))
    assert results == expected
    assert (len(results), results[-1].prediction.version) == (72, 8)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda pid: os.kill(pid, signal.SIGKILL), "killed by signal 9"),
        (lambda pid: os.kill(pid, signal.SIGSTOP), "hung"),
    ],
    ids=["killed", "hung"],
)
def test_the_last_good_state_serves_until_learning_resumes(
    bundle, frames, monkeypatch, fault, cause
):
    monkeypatch.setattr(process, "MOST_IDLE_SECONDS", 2)
    with Classifier(bundle, method="motta", options=EAGER) as classifier:
        serve_until(classifier, frames, lambda p: p[-1].version >= 2)
        fault(first := sidecar_pid(classifier))
        good = serve_until(classifier, frames, lambda _: classifier.status().sidecar_failure)[-1]
        assert cause in classifier.status().sidecar_failure
        assert good.version >= 2
        later = serve_until(classifier, frames, lambda p: p[-1].version != good.version)
        assert later[-1].version > good.version
        assert classifier.status().sidecar_failure is None
        second = sidecar_pid(classifier)
    assert not any(map(psutil.pid_exists, (first, second)))
    with pytest.raises(InputError, match="closed"):
        classifier.predict(frames[0])


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
def test_a_sidecar_without_memory_is_replaced(exported):
    bundle = exported("mobilenetv3")[1]
    frames = bundle.reference.frames[[0, 1, 2] * 3]
    with Classifier(bundle, method="motta", options=EAGER) as classifier:
        classifier.wait_until_ready()
        starved = psutil.Process(sidecar_pid(classifier))
        starved.rlimit(psutil.RLIMIT_AS, [starved.memory_info().vms + (32 << 20)] * 2)
        serve_until(classifier, frames, lambda _: classifier.status().sidecar_restarts)
        assert "memory" in classifier.status().sidecar_failure.lower()
        assert classifier.predict_prepared(frames)[-1].version == 0


def test_a_sidecar_that_is_busy_for_too_long_is_given_longer(bundle, monkeypatch):
    monkeypatch.setattr(supervisor, "FIRST_TIMEOUT_SECONDS", 0.5)
    with Classifier(bundle) as classifier:
        # On a quick machine it would answer before the watchdog's first tick.
        os.kill(sidecar_pid(classifier), signal.SIGSTOP)
        assert "hung" in eventually(lambda: classifier.status().sidecar_failure)
        assert classifier._cameras.context.adaptation.sidecar._timeout == 1


def test_a_sidecar_that_can_never_start_is_an_error(bundle, frames, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with (
        Classifier(bundle, sidecar_device="cuda") as classifier,
        pytest.raises(SidecarError, match="can't use the GPU"),
    ):
        serve_until(classifier, frames, lambda _: False)


def test_waits_double_and_start_over_after_a_good_run(monkeypatch):
    now = 0
    monkeypatch.setattr("time.monotonic", lambda: now)
    backoff = Backoff(3)
    assert [backoff.after_failure() for _ in range(5)] == [0.5, 1, 2, 3, 3]
    now = 10
    assert backoff.after_failure() == 0.5
