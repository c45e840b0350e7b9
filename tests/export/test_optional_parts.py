"""A network that can't be pruned, or that the graph runner can't run, still exports and serves."""

import numpy as np
import pytest
import torch
from torch import nn

from acclimate import Bundle, export_bundle
from acclimate.bench.class_mask import with_classes
from acclimate.bundle.folder import is_replaceable
from acclimate.bundle.manifest import LOGITS
from acclimate.calibration.gates import choose_gates
from acclimate.doctor import check_engines
from acclimate.errors import BundleError, EngineError, ModelError
from acclimate.export import pruning, runner, verification
from acclimate.export.baking import bake_state
from acclimate.runtime.engines import choice
from tests import nets


class Net(nn.Module):
    def __init__(self, head=lambda z, weights: z @ weights.T, layer=None):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3, 2), layer or nn.Identity(), nn.BatchNorm2d(8), nn.ReLU()
        self.body = nets.as_if_trained(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)))
        self.weights, self.head = nn.Parameter(torch.randn(nets.CLASSES, 8)), head
        self.eval()

    def forward(self, pixels):
        return self.head(self.body(pixels).flatten(1), self.weights)


def prototypes(z, weights):
    return -torch.cdist(z, weights).square()


def cosines(z, weights):
    return 10 * (z @ weights.T) / z.norm(dim=1, keepdim=True).clamp(min=1e-6) / weights.norm(dim=1)


@torch.no_grad()
def served_logits(bundle, module, frames):
    """After showing that they are the module's."""
    with choice.choose_engine("onnxruntime").open_classifier(bundle) as engine:
        (logits,) = engine.run(frames, [LOGITS])
    np.testing.assert_allclose(logits, module(nets.normalized(frames)), atol=1e-4)
    return logits


@pytest.mark.parametrize(
    ("options", "reason", "learns"),
    [
        ({"head": prototypes}, "needs a head that is a linear layer", True),
        ({"head": cosines}, "needs a head that is a linear layer", True),
        ({"layer": nn.SELU()}, "lacks these ONNX operators: Selu", False),
    ],
    ids=["prototypes", "cosines", "operator"],
)
def test_all_else_works_without_the_missing_part(tmp_path, frames, options, reason, learns):
    module = Net(**options)
    bundle = export_bundle(module, tmp_path / "bundle", preprocessing=nets.SMALL)
    logits = served_logits(bundle, module, frames)
    assert (bundle.manifest.why_no_learning is None) == learns
    with pytest.raises(BundleError, match=f"has no pruned model: .*{reason}"):
        bundle.graph("odp")
    assert is_replaceable(bundle.path)

    findings = {f.subject.split()[0]: f.verdict for f in check_engines(bundle)}
    assert "failed" not in findings.values()
    assert findings["pytorch"] == ("ok" if learns else "unavailable")
    if not learns:
        with pytest.raises(EngineError, match=reason):
            choice.choose_engine("pytorch").open_classifier(bundle)
    for strays in (None, 255 - frames):
        assert choose_gates(bundle, frames, logits, strays).gates.max_odp_degrees is None

    bake_state(bundle, None, tmp_path / "baked")
    (tmp_path / "masked").mkdir()
    masked = with_classes(Bundle(tmp_path / "baked"), [2, 5], tmp_path / "masked")
    served_logits(masked, lambda pixels: module(pixels)[:, [2, 5]], frames)
    assert masked.manifest.why_no_pruned_model == bundle.manifest.why_no_pruned_model


def test_a_prototype_head_that_ends_in_a_sigmoid_is_still_refused(tmp_path):
    module = Net(lambda z, weights: prototypes(z, weights).sigmoid())
    with pytest.raises(ModelError, match="followed by Sigmoid"):
        export_bundle(module, tmp_path / "bundle", preprocessing=nets.SMALL)


def halved(masked, *_):
    return masked.with_constants({n: v / 2 for n, v in masked.constants.items() if v.ndim == 4})


@pytest.mark.parametrize(
    ("compact", "reason"),
    [(lambda *_: [][0], "pruning failed: list index"), (halved, "failed its check: its ODP")],
)
def test_a_failure_in_pruning_is_reported(tmp_path, monkeypatch, frames, compact, reason):
    warnings, module = [], Net()
    monkeypatch.setattr(pruning, "compact", compact)
    monkeypatch.setattr(verification._log, "warning", lambda *words: warnings.append(words[-1]))
    bundle = export_bundle(module, tmp_path / "bundle", preprocessing=nets.SMALL)
    served_logits(bundle, module, frames)
    assert reason in bundle.manifest.why_no_pruned_model
    assert warnings == [bundle.manifest.why_no_pruned_model]
    assert not list(tmp_path.rglob("odp.onnx"))


@pytest.mark.parametrize("layer", [None, nn.SELU()], ids=["plain", "operator"])
def test_export_needs_no_onnx_runtime(tmp_path, monkeypatch, frames, layer):
    module = Net(layer=layer)
    with monkeypatch.context() as patch:
        patch.delattr("onnxruntime.InferenceSession")
        for asker in (choice, runner, verification):
            patch.setattr(asker, "has_onnx_runtime", lambda: False)
        bundle = export_bundle(module, tmp_path / "bundle", preprocessing=nets.SMALL)
    served_logits(bundle, module, frames)
    assert bool(bundle.manifest.why_no_pruned_model) == bool(layer)
