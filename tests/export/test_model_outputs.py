"""Whatever follows the head, the confidence is the model's own probability or there is none."""

import numpy as np
import pytest
import torch
from torch import nn

from acclimate import Classifier, export_bundle
from acclimate.errors import ModelError
from tests import nets


class Net(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
        self.body = nets.as_if_trained(nn.Sequential(*layers, nn.Conv2d(8, nets.CLASSES, 1)))
        self.finish = finish

    def forward(self, pixels):
        return self.finish(self.body(pixels))


@pytest.mark.parametrize(
    ("finish", "gain", "to_probabilities"),
    [
        (lambda z: z.softmax(1).flatten(1), 1, torch.clone),
        (nn.Sequential(nn.Flatten(), nn.LogSoftmax(-1)), 1, torch.exp),
        (lambda z: z.softmax(1).squeeze(), 1, torch.clone),
        (lambda z: z.log_softmax(1)[:, :, 0, 0].exp(), 1, torch.clone),
        # So sure of itself that the other classes' probabilities are zero.
        (lambda z: (p := (200 * z).softmax(1)).view(p.size(0), -1), 200, torch.clone),
    ],
    ids=["flatten", "log-softmax module", "squeeze", "exp", "saturated"],
)
@torch.no_grad()
def test_a_final_softmax_is_served_once(tmp_path, frames, finish, gain, to_probabilities):
    module, frames = Net(finish).eval(), frames[:5]
    bundle = export_bundle(module, tmp_path / "bundle", preprocessing=nets.SMALL)
    confidence, classes = to_probabilities(module(nets.normalized(frames))).max(1)
    with Classifier(bundle, method="none") as classifier:
        predictions = classifier.predict_prepared(frames[:1]) + classifier.predict_prepared(
            frames[1:]
        )
    assert [p.label for p in predictions] == list(map(str, classes.tolist()))
    np.testing.assert_allclose([p.confidence for p in predictions], confidence, rtol=1e-3)
    logits = gain * module.body(nets.normalized(bundle.reference.frames)).flatten(1)
    np.testing.assert_allclose(bundle.reference.logits, logits, atol=1e-4 * gain)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda z: z.sigmoid().flatten(1), "followed by Sigmoid"),
        (lambda z: (z.exp() / z.exp().sum(1, keepdim=True)).flatten(1), "followed by Exp and Div"),
        (lambda z: 100 * z.flatten(1).softmax(1), "followed by Softmax"),
        (lambda z: z.flatten(1).softmax(1) @ torch.ones(nets.CLASSES, 2), "followed by Softmax"),
        (lambda z: z.softmax(0).flatten(1), "Softmax along dim 0"),
        (lambda z: (z.flatten(1), z.mean()), "one tensor"),
    ],
)
def test_an_output_that_is_no_logits_is_refused(tmp_path, finish, message):
    with pytest.raises(ModelError, match=message):
        export_bundle(Net(finish), tmp_path / "bundle", preprocessing=nets.SMALL)
