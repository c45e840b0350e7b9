"""One request, answered in this process; and the sidecar's settings for CUDA."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from acclimate.adapt.evidence.collectors import SceneCollector
from acclimate.adapt.learning import hardware
from acclimate.adapt.learning.learner import Learner
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.learning.worker import answer
from acclimate.adapt.policy.auto import AutoPolicy
from acclimate.adapt.policy.base import History
from acclimate.adapt.sidecar.messages import Request, Setup, SidecarSettings
from tests.adapt.builders import recipe, served_batch


@pytest.mark.parametrize(("level", "steps"), [(0.5, 0), (2.0, 2)])
def test_one_request_brings_every_score_and_steps_only_on_a_shift(bundle, frames, level, steps):
    policy = AutoPolicy(recipe(bundle, "auto"), 1000, 4)
    collector = SceneCollector(policy.recipe)
    collector.add(served_batch(frames, class_index=range(48), region=range(1, 49)), 0)
    check, _ = policy.schedule(collector.end_round(16), History(checks=1, is_shifted=True))
    probes = collector.memory.frames(scene.number for scene in check.probes)
    request = Request(check, probes, list(map(collector.training_frames, check.batches)), None)
    learner = Learner(Objective(bundle.graph("trainable"), bundle.manifest.norms, policy.recipe))
    with mock.patch("acclimate.adapt.policy.guard.shift_level", return_value=level):
        reply = answer(request, policy, learner)
    assert (len(request.batches), len(reply.plan.guard.source.confidence)) == (2, 16)
    assert learner._steps == steps
    assert (len(reply.candidate.scores.confidence) if reply.candidate else 0) == 16 * bool(steps)


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_fake_gpu_is_capped_and_in_lockstep_made_deterministic_first(bundle, lockstep):
    fake, workspaces = mock.create_autospec(torch.cuda.set_per_process_memory_fraction), []

    def is_available():
        workspaces.append(os.environ.get("CUBLAS_WORKSPACE_CONFIG"))
        return True

    settings = SidecarSettings("cuda", "mixed", 2.0, lockstep)
    with (
        mock.patch.dict(os.environ, clear=True),
        mock.patch.multiple(hardware, Objective=mock.MagicMock(), Learner=mock.MagicMock()),
        mock.patch.multiple(
            torch,
            backends=(backends := mock.MagicMock()),
            use_deterministic_algorithms=(deterministic := mock.Mock()),
            set_num_threads=mock.Mock(),
        ),
        mock.patch.multiple(
            torch.cuda,
            is_available=is_available,
            get_device_properties=lambda _: SimpleNamespace(total_memory=8e9),
            set_per_process_memory_fraction=fake,
        ),
    ):
        policy = AutoPolicy(recipe(bundle, "auto"), 10, 4)
        hardware.learner_for_this_machine(Setup(None, (), policy, settings))
    fake.assert_called_once_with(0.25)
    assert workspaces == [":4096:8" if lockstep else None]
    assert deterministic.called == backends.cuda.enable_flash_sdp.called == lockstep
