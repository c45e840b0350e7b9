"""The parts of a method, in this process."""

import copy
import math
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from acclimate import MethodOptions
from acclimate.adapt.learning.learner import Learner
from acclimate.adapt.learning.losses import frame_losses, sparse_cl
from acclimate.adapt.learning.objective import Objective
from acclimate.adapt.learning.steps import Evaluation, flatem
from acclimate.adapt.methods import recipe_for
from acclimate.adapt.policy.base import Blend
from acclimate.adapt.sidecar.messages import TrainingBatch
from acclimate.bundle.norm_state import NormState
from acclimate.errors import InputError
from acclimate.export.norms import find_norms
from tests import nets
from tests.adapt.builders import recipe


def learner(bundle, method, **changes):
    chosen = replace(recipe(bundle, method), **changes)
    return Learner(Objective(bundle.graph("trainable"), bundle.manifest.norms, chosen))


def test_sparse_cl_raises_the_top_class_spares_the_runners_up_and_lowers_the_next():
    logits = torch.tensor([[9.0, 8, 7, 5, 3, 1]], requires_grad=True)
    sparse_cl(logits, 0.75, skipped=2, negatives=2).backward()
    assert (-logits.grad.sign()).tolist() == [[1, 0, 0, -1, -1, 0]]


@given(st.integers(2, 40), st.floats(-20, 20))
def test_sparse_cl_fits_any_class_count_and_ignores_a_shift(bundle, classes, shift):
    manifest = msgspec.structs.replace(bundle.manifest, class_names=("x",) * classes)
    full = recipe_for("sparse-cl", manifest, MethodOptions())
    alone = recipe_for("sparse-cl", manifest, MethodOptions(knl=False))
    logits = torch.randn(
        3, classes, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    torch.testing.assert_close(frame_losses(logits + shift, full), frame_losses(logits, full))
    torch.testing.assert_close(frame_losses(logits, alone), -logits.amax(1))


def test_flatem_ablations(bundle):
    theta, source = torch.tensor([1.0, 2.0]).double(), torch.zeros(2).double()

    def direction(**options):
        points = []

        def quadratic(at, among=None, exact=False):
            points.append(at)
            return Evaluation(at * torch.tensor([1, 5]), None, None, None)

        return flatem(quadratic, theta, source, recipe(bundle, "motta", **options)).gradient, points

    full, points = direction()
    assert (len(points), len(direction(first_order=False)[1])) == (4, 2)
    torch.testing.assert_close(full - direction(regularizer=False)[0], 0.2 * (points[3] - source))


def test_the_last_stage_keeps_its_parameters_but_not_its_statistics(bundle, frames):
    changed = nets.updated(learner(bundle, "motta"), frames)
    for layer in bundle.manifest.norms:
        assert all((name in changed) != layer.in_last_stage for name in layer.parameters)
        assert all(name in changed for name in layer.statistics)
    assert all((changed[n] != bundle.source_state.tensors[n]).any() for n in changed)


def test_sar_does_not_step_on_an_empty_selection(bundle, frames):
    sar = learner(bundle, "sar", entropy_margin=math.inf, reset_below_entropy=None)
    nets.updated(sar, frames)
    after_one_step = sar.theta.clone()
    sar._objective.recipe = replace(sar._objective.recipe, entropy_margin=0.0)
    nets.updated(sar, frames)
    assert torch.equal(sar.theta, after_one_step)


def test_sar_resets_on_collapse_and_forgets_its_average(bundle, frames):
    sar = learner(bundle, "sar", entropy_margin=math.inf, reset_below_entropy=math.inf)
    source = sar.theta.clone()
    nets.updated(sar, frames)
    assert torch.equal(sar.theta, source)
    assert sar._averages is None


def test_a_non_finite_update_leaves_no_trace(bundle, frames):
    clean, poisoned = learner(bundle, "motta"), learner(bundle, "motta")
    checkpoint = clean.update([TrainingBatch(frames[:16])]).checkpoint
    assert nets.updated(poisoned, np.full(frames[:16].shape, np.nan, np.float32)) is None
    poisoned.resume(checkpoint)
    np.testing.assert_equal(nets.updated(poisoned, frames[16:]), nets.updated(clean, frames[16:]))


@pytest.mark.parametrize("name", ["plain", "transformer"])
def test_a_memory_cap_changes_no_result(exported, frames, name):
    bundle = exported(name)[1]
    parts = bundle.graph("trainable"), bundle.manifest.norms, recipe(bundle, "motta")
    expected = nets.updated(Learner(Objective(*parts)), frames)
    plans = set()
    with pytest.raises(InputError, match="lower --buffer-size"):
        for cap in np.geomspace(1e8, 1e5, 40):
            objective = Objective(*parts, memory_cap=cap)
            if (plan := tuple(objective.recompute_until[None])) not in plans:
                plans.add(plan)
                np.testing.assert_equal(nets.updated(Learner(objective), frames), expected)
    assert () in plans
    assert len(plans) > 1
    frugal = Objective(*parts, memory_cap=1e8, memory_goal=1)
    assert len(frugal.recompute_until[None]) >= max(map(len, plans))


@pytest.mark.parametrize("method", ["tent", "pl", "eta"])
def test_one_pass_methods_match_a_plain_pytorch_loop(exported, frames, method):
    module, bundle = exported("plain")
    module = copy.deepcopy(module)
    # Tints make the predictions differ enough for eta to choose among them.
    frames = (frames * np.random.default_rng(0).random((48, 1, 1, 3))).astype(np.uint8)
    for layer in module.modules():
        layer.train(isinstance(layer, torch.nn.BatchNorm2d))
    names = [name for layer in bundle.manifest.norms for name in layer.parameters]
    optimizer = torch.optim.SGD([module.get_parameter(n) for n in names], 0.01, momentum=0.9)
    changes = {"max_similarity": 0.99, "entropy_margin": 1.6} if method == "eta" else {}
    ours, usual, margin = (
        learner(bundle, method, learning_rate=0.01, **changes),
        None,
        1.6,
    )
    for batch in np.split(frames, 3):
        logits = module(nets.normalized(batch))
        losses = torch.distributions.Categorical(logits=logits).entropy()
        if method == "pl":
            losses = torch.nn.functional.cross_entropy(logits, logits.argmax(1))
        elif method == "eta":
            p, keep = logits.softmax(1).detach(), losses < margin
            if usual is not None:
                keep &= torch.cosine_similarity(p, usual[None]) < 0.99
                assert 0 < keep.sum() < (losses < margin).sum()
            usual = p[keep].mean(0) if usual is None else 0.9 * usual + 0.1 * p[keep].mean(0)
            losses = losses[keep] * (margin - losses[keep].detach()).exp()
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        changed = nets.updated(ours, batch)
    for name in names:
        np.testing.assert_allclose(changed[name], module.get_parameter(name).detach(), atol=1e-5)


def test_bn_stats_takes_the_batchs_statistics_and_no_step(exported, frames):
    module, bundle = exported("plain")
    changed, first = nets.updated(learner(bundle, "bn-stats"), frames), bundle.manifest.norms[0]
    mean = module[0](nets.normalized(frames)).mean((0, 2, 3)).detach()
    np.testing.assert_allclose(changed[first.statistics[0]], mean, atol=1e-5)
    for name in first.parameters:
        np.testing.assert_array_equal(changed[name], bundle.source_state.tensors[name])
    with pytest.raises(InputError, match="has none"):
        recipe(exported("transformer")[1], "bn-stats")


@pytest.mark.parametrize("name", ["plain", "odd-norms"])
def test_blending_spans_the_source_and_the_batch_and_serves_as_it_was_tried(exported, frames, name):
    module, bundle = exported(name)
    find_norms(module := copy.deepcopy(module))

    def blended(weight):
        blend = Blend(1.0, np.full(len(bundle.manifest.norms), weight))
        return learner(bundle, "auto").update([], TrainingBatch(frames, blend))

    for key, value in blended(0.0).checkpoint.tensors.items():
        np.testing.assert_array_equal(value, bundle.source_state.tensors[key])
    whole = nets.updated(learner(bundle, "bn-stats"), frames)
    for key, value in blended(1.0).checkpoint.tensors.items():
        # A layer of vectors has 48 values, so the unbiased variance is 2% larger.
        np.testing.assert_allclose(value, whole[key], rtol=0.03, atol=1e-4)
    partly = blended(0.3)
    logits = nets.logits_with(module, NormState(1, partly.checkpoint.tensors), frames)
    expected = torch.tensor(logits).softmax(1).amax(1)
    np.testing.assert_allclose(partly.scores.confidence, expected, rtol=1e-4)


def test_a_checkpoint_holds_all_of_a_streams_steps_and_their_schedule(bundle, frames):
    first, second, third = (
        TrainingBatch(part, Blend(0.5, np.full(4, 0.3))) for part in np.split(frames, 3)
    )
    straight, resumed = learner(bundle, "auto"), learner(bundle, "auto")
    straight.update([first])
    checkpoint = resumed.update([first]).checkpoint
    resumed.update([third, third], second)
    resumed.resume(checkpoint)
    np.testing.assert_equal(
        resumed.update([second]).checkpoint.tensors, straight.update([second]).checkpoint.tensors
    )


def test_a_memory_cap_changes_no_blended_step(bundle, frames):
    parts = bundle.graph("trainable"), bundle.manifest.norms, recipe(bundle, "auto")
    whole, recomputing = Objective(*parts), Objective(*parts)
    recomputing.recompute_until[None] = whole._program.cut_points[4::3]
    batches = [TrainingBatch(frames, Blend(0.5, np.full(4, 0.3)))]
    np.testing.assert_equal(
        *(Learner(o).update(batches).checkpoint.tensors for o in (whole, recomputing))
    )


@pytest.mark.parametrize("name", ["plain", "odd-norms"])
def test_strays_among_the_probes_are_scored_but_move_no_statistics(exported, frames, name):
    bundle = exported(name)[1]
    blend = Blend(1.0, np.full(len(bundle.manifest.norms), 0.3))
    wanted = np.arange(16) % 4 > 0
    probes = TrainingBatch(frames[:16], replace(blend, rows=wanted))
    masked = learner(bundle, "auto").update([], probes)
    alone = learner(bundle, "auto").update([], TrainingBatch(frames[:16][wanted], blend))
    assert len(masked.scores.confidence) == 16
    torch.testing.assert_close(masked.checkpoint.tensors, alone.checkpoint.tensors)
