import copy
import logging
from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

from acclimate import Bundle, Classifier, Preprocessing, export_bundle
from acclimate.errors import InputError, ModelError
from acclimate.export import exporter, loading
from acclimate.export.loading import load_model
from tests import nets


@pytest.mark.parametrize(
    ("name", "prefixes"),
    [
        ("resnet18", ("layer4.",)),
        ("resnet50", ("layer4.",)),
        ("resnet50-gn", ("layer4.",)),
        ("vit-tiny", ("blocks.9.", "blocks.10.", "blocks.11.", "norm")),
        (
            "mobilenetv3",
            ("blocks.5.0.bn2", "blocks.5.0.bn3", "blocks.5.1", "blocks.5.2", "blocks.6"),
        ),
    ],
)
def test_finds_every_norm_and_the_last_stage(exported, name, prefixes):
    module, bundle = exported(name)
    kinds = (nn.BatchNorm2d, nn.LayerNorm, nn.GroupNorm)
    expected = {
        n: n.startswith(prefixes) for n, m in module.named_modules() if isinstance(m, kinds)
    }
    assert {layer.name: layer.in_last_stage for layer in bundle.manifest.norms} == expected


def test_preprocessing_and_names_come_from_the_model(exported):
    manifest = exported("vit-tiny")[1].manifest
    assert manifest.preprocessing == Preprocessing(
        resize_hw=(248, 248), interpolation="bicubic", mean=(0.5,) * 3, std=(0.5,) * 3
    )
    assert (manifest.class_names[0], manifest.class_ids[0]) == ("tench, Tinca tinca", "n01440764")


def test_the_callers_model_and_random_state_are_untouched(tmp_path):
    module = nets.build("odd-norms").double().train()
    before, random_state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    export_bundle(nn.DataParallel(module), tmp_path / "bundle", preprocessing=nets.SMALL)
    assert all(layer.training for layer in module.modules())
    assert all(parameter.requires_grad for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["test_resnet", "torchvision/shufflenet_v2_x0_5"])
def test_own_checkpoint_and_class_names(tmp_path, name):
    build = torchvision.models.get_model if "/" in name else timm.create_model
    module = nets.as_if_trained(build(name.split("/")[-1], num_classes=3))
    state = {f"module.{key}": value for key, value in module.state_dict().items()}
    torch.save({"epoch": 7, "state_dict": state}, tmp_path / "best.pth")
    (tmp_path / "names.txt").write_text("2 fox\n0 cat\n1 dog\n")
    bundle = export_bundle(
        name, tmp_path / "b", checkpoint=tmp_path / "best.pth", class_names=tmp_path / "names.txt"
    )
    frames = bundle.reference.frames
    expected = nets.logits_with(module, bundle.source_state, frames, bundle.manifest.preprocessing)
    with Classifier(bundle, method="none") as classifier:
        predictions = classifier.predict_prepared(frames)
    assert [p.label for p in predictions] == [["cat", "dog", "fox"][i] for i in expected.argmax(1)]
    confidence = torch.tensor(expected).softmax(1).amax(1)
    np.testing.assert_allclose([p.confidence for p in predictions], confidence, rtol=1e-4)
    assert bundle.manifest.class_ids == ()
    source = ("torchvision", "IMAGENET1K_V1") if "/" in name else ("timm", "r160_in1k")
    assert (bundle.manifest.library, bundle.manifest.tag) == source


@pytest.mark.parametrize(
    ("name", "level", "words"),
    [
        ("resnet18", logging.WARNING, ["timm, tag a1_in1k", "bicubic", "torchvision/resnet18"]),
        ("torchvision/resnet18.IMAGENET1K_V1", logging.INFO, ["bilinear", "timm/resnet18"]),
    ],
)
def test_export_says_whose_preprocessing_it_takes(tmp_path, name, level, words):
    torch.save(torchvision.models.resnet18(num_classes=2).state_dict(), tmp_path / "w.pt")
    # Too few names end the export before it traces the model.
    with mock.patch.object(exporter._log, "log") as log, pytest.raises(InputError, match="names"):
        export_bundle(name, tmp_path / "b", checkpoint=tmp_path / "w.pt", class_names=["one"])
    ((logged_level, _, text),) = [call.args for call in log.call_args_list]
    assert (logged_level, [word for word in words if word in text]) == (level, words)


@pytest.mark.filterwarnings("ignore:auxiliary heads")
@pytest.mark.parametrize(
    ("name", "options", "head"),
    [
        ("googlenet", {}, None),
        ("googlenet", {"aux_logits": True}, "fc"),
        ("inception_v3", {}, "fc"),
        ("mnasnet0_5", {}, "classifier.1"),
    ],
)
@torch.no_grad()
def test_a_checkpoint_is_built_as_torchvisions_weights_were(tmp_path, name, options, head):
    weights = torchvision.models.get_model_weights(name).DEFAULT
    with (
        mock.patch.object(type(weights), "get_state_dict"),
        mock.patch.object(nn.Module, "load_state_dict"),
    ):
        module = torchvision.models.get_model(name, weights=weights, **options).eval()
    if head:
        module.set_submodule(head, nn.Linear(module.get_submodule(head).in_features, 3))
    torch.save(module.state_dict(), tmp_path / "w.pt")
    loaded = load_model(f"torchvision/{name}", tmp_path / "w.pt").module.eval()
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
    # Untrained, the picture has faded from the logits, so the first layer's input is compared.
    inputs, pixels = [], torch.linspace(-2, 2, 3 * 80 * 80).reshape(1, 3, 80, 80)
    for model in (loaded, module):
        next(model.children()).register_forward_pre_hook(lambda _, x: inputs.extend(x))
        model(pixels)
    assert torch.equal(*inputs)


def test_a_torchvision_tag_sets_a_transformers_picture_size():
    with torch.device("meta"):
        loaded = loading._build_torchvision("vit_b_16.IMAGENET1K_SWAG_E2E_V1", {})
    assert loaded.preprocessing.size_hw == (loaded.module.image_size,) * 2 == (384, 384)


def test_torchvision_name_uses_its_weights_and_transform(tmp_path, monkeypatch):
    """The hub's folder is filled beforehand, so this covers all but the download itself."""
    weights = torchvision.models.MobileNet_V3_Large_Weights.DEFAULT
    module = torchvision.models.mobilenet_v3_large()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(module.state_dict(), tmp_path / "hub/checkpoints" / weights.url.rsplit("/")[-1])
    loaded = load_model("mobilenet_v3_large")
    torch.testing.assert_close(loaded.module.state_dict(), module.state_dict())
    assert loaded.preprocessing == Preprocessing(resize_hw=(232, 232))
    assert loaded.class_names[1] == "goldfish"


def test_checkpoint_problems_are_named(tmp_path):
    torch.save(nn.Linear(2, 2), tmp_path / "whole.pt")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    for file, message in [
        ("whole.pt", "state_dict"),
        ("other.pt", "doesn't fit"),
        ("no", "No such"),
    ]:
        with pytest.raises(ModelError, match=message):
            load_model("test_resnet", tmp_path / file)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Flatten(), nn.Linear(3072, 4)], "no BatchNorm, LayerNorm or GroupNorm"),
        ([nn.BatchNorm2d(3, track_running_stats=False), nn.Flatten()], "no running statistics"),
        ([nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3072, 1)], "two classes or more"),
        ([nn.BatchNorm2d(1)], "fails on a batch"),
    ],
)
def test_unusable_models_are_refused(tmp_path, layers, message):
    with pytest.raises(ModelError, match=message):
        export_bundle(nn.Sequential(*layers), tmp_path / "bundle", preprocessing=nets.SMALL)
    assert not list(tmp_path.iterdir())


def test_wrong_arguments_are_refused(tmp_path):
    module = nets.build("plain")
    with pytest.raises(InputError, match="preprocessing="):
        export_bundle(module, tmp_path)
    with pytest.raises(InputError, match="2 class names for 10 classes"):
        export_bundle(module, tmp_path, class_names=["a", "b"], preprocessing=nets.SMALL)


def test_an_export_that_fails_its_check_leaves_the_old_bundle(tmp_path, monkeypatch):
    module, output = nets.build("plain"), tmp_path / "bundle"
    first = export_bundle(module, output, preprocessing=nets.SMALL)
    real_logits = exporter.module_logits
    with monkeypatch.context() as patch:
        patch.setattr(exporter, "module_logits", lambda *arguments: 1.01 * real_logits(*arguments))
        with pytest.raises(ModelError, match="logits as built differ from PyTorch's"):
            export_bundle(module, output, preprocessing=nets.SMALL)
    assert Bundle(output).fingerprint == first.fingerprint
    second = export_bundle(module, output, preprocessing=nets.SMALL, prune_ratio=0.25)
    assert second.manifest.prune_ratio == 0.25
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("file", ["thesis.txt", "manifest.json"])
def test_a_folder_of_other_things_is_never_replaced(tmp_path, file):
    (tmp_path / file).write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        export_bundle(nets.build("plain"), tmp_path, preprocessing=nets.SMALL)
    assert (tmp_path / file).read_text() == "mine"
