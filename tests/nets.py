"""Small real networks that between them have every structure that export must handle."""

import timm
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from acclimate import Preprocessing
from acclimate.adapt.sidecar.messages import TrainingBatch
from acclimate.bundle.reference import probe_frames

SMALL = Preprocessing(size_hw=(32, 32), resize_hw=(36, 36))
CLASSES = 10


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(x + super().forward(x))


def _conv_norm(inputs, outputs, kernel=3, stride=1, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, **options)
    return [conv, nn.BatchNorm2d(outputs)]


def _head(channels):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, CLASSES)]


def _plain():
    return nn.Sequential(
        *_conv_norm(3, 16, bias=False),
        nn.ReLU(),
        Residual(*_conv_norm(16, 16), nn.ReLU(), *_conv_norm(16, 16)),
        *_conv_norm(16, 32, stride=2),
        nn.ReLU(),
        nn.Dropout(0.5),
        *_head(32),
    )


def _odd_norms():
    """BatchNorm on the pixels, after an activation, fused, without a scale, and on vectors."""
    return nn.Sequential(
        nn.BatchNorm2d(3),
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.PReLU(16),
        nn.BatchNorm2d(16, affine=False),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(16, 16, 3, 1, 1, groups=16),
        BatchNormAct2d(16, act_layer=nn.SiLU),
        nn.AvgPool2d(3, 1, 1),
        *_conv_norm(16, 24, groups=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(24, 12),
        nn.BatchNorm1d(12),
        nn.Linear(12, CLASSES),
    )


def _group_norm():
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 1, 1), nn.GroupNorm(4, 32), nn.ReLU()),
        Residual(nn.Conv2d(32, 32, 3, 1, 1), nn.GroupNorm(8, 32)),
        *(nn.Conv2d(32, 32, 3, 2, 1), nn.GroupNorm(1, 32), nn.ReLU()),
        *_head(32),
    )


def _transformer():
    return timm.models.VisionTransformer(
        img_size=32, patch_size=8, num_classes=CLASSES, embed_dim=32, depth=4, num_heads=2
    )


BUILDERS = {
    "plain": _plain,
    "odd-norms": _odd_norms,
    "group-norm": _group_norm,
    "transformer": _transformer,
}


def build(name):
    torch.manual_seed(0)
    return as_if_trained(BUILDERS[name]())


@torch.no_grad()
def untrained(architecture):
    """A full-size timm model that needs no download, with statistics that fit its activations."""
    torch.manual_seed(0)
    module = as_if_trained(timm.create_model(architecture))
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train().momentum = 1.0
    module(normalized(probe_frames((224, 224), 8)))
    return module.eval()


@torch.no_grad()
def as_if_trained(module):
    """Fresh norm layers are all ones and zeros, which would hide mistakes in folding them."""
    generator = torch.Generator().manual_seed(0)
    for tensor in module.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.4 * torch.rand(tensor.shape, generator=generator) - 0.2
        elif tensor.shape[:1] == (CLASSES,):
            tensor.normal_(0, 1, generator=generator)
    return module.eval()


def normalized(frames, preprocessing=SMALL):
    mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
    return ((torch.tensor(frames) / 255 - mean) / std).permute(0, 3, 1, 2)


def updated(learner, frames):
    """The tensors after one step on `frames`."""
    candidate = learner.update([TrainingBatch(frames)])
    return candidate and candidate.checkpoint.tensors


@torch.no_grad()
def logits_with(module, state, frames, preprocessing=SMALL):
    tensors = {name: torch.tensor(value) for name, value in state.tensors.items()}
    return torch.func.functional_call(module, tensors, normalized(frames, preprocessing)).numpy()
