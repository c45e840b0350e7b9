"""Saved states: resuming, refusing, surviving a crash, and baking."""

import copy
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch

from acclimate import Bundle, Classifier, bake_state, export_bundle
from acclimate.bundle.saved_state import encode_state, read_state
from acclimate.errors import InputError, ModelError, StateError
from acclimate.export.norms import find_norms
from tests import nets
from tests.running import EAGER, acclimate, background, eventually

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture(scope="module")
def learned(bundle, frames, tmp_path_factory):
    """A folder of states, and each camera's last prediction."""
    folder, last = tmp_path_factory.mktemp("states"), {}
    with Classifier(bundle, method="motta", options=EAGER, lockstep=True, state=folder) as learner:
        for name, stream in {"gate": frames, "../Gate 2": frames[:24] // 4}.items():
            learner.camera(name).predict_prepared(stream)
            last[name] = learner.camera(name).predict(frames[0])
    return folder, last


@pytest.fixture
def folder(learned, tmp_path):
    return shutil.copytree(learned[0], tmp_path / "states")


def test_each_camera_resumes_and_goes_on_from_its_own_state(bundle, frames, learned, folder):
    assert len(list(folder.glob("*.safetensors"))) == 2
    with Classifier(bundle, method="motta", options=EAGER, lockstep=True, state=folder) as again:
        assert {n: again.camera(n).predict(frames[0]) for n in learned[1]} == learned[1]
        assert again.predict(frames[0]).version == 0
        assert again.camera("gate").predict_prepared(frames[:8])[-1].version == 7
        with pytest.raises(StateError, match="another run"):
            Classifier(bundle, method="none", state=folder)
        again.reset("../Gate 2")
    with Classifier(bundle, method="none", state=folder) as frozen:
        assert [frozen.camera(name).predict(frames[0]).version for name in learned[1]] == [7, 0]
    saved, before = (read_state(f / "gate.safetensors", bundle) for f in (folder, learned[0]))
    one_step, all_steps = (
        np.abs(saved.tensors["1.weight"] - other.tensors["1.weight"]).mean()
        for other in (before, bundle.source_state)
    )
    assert 0 < one_step < all_steps


def test_another_head_is_another_model_and_other_class_names_are_not(exported, folder, tmp_path):
    module = copy.deepcopy(exported("plain")[0])
    module[-1].bias.data += 0.1
    other = export_bundle(module, tmp_path / "other", preprocessing=nets.SMALL)
    before = (folder / "gate.safetensors").read_bytes()
    for bundle in (other, exported("odd-norms")[1]):
        with (
            Classifier(bundle, method="none", state=folder) as classifier,
            pytest.raises(StateError, match="made for another model"),
        ):
            classifier.camera("gate")
    assert (folder / "gate.safetensors").read_bytes() == before
    renamed = shutil.copytree(exported("plain")[1].path, tmp_path / "renamed") / "manifest.json"
    renamed.write_text(
        json.dumps(json.loads(renamed.read_text()) | {"class_names": list("abcdefghij")})
    )
    assert read_state(folder / "gate.safetensors", Bundle(renamed.parent)).version == 6


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "is damaged"),
        (lambda content: b"", "is damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (
            lambda content: content.replace(b'format_version\\":1', b'format_version\\":2'),
            "upgrade",
        ),
        (lambda content: content.replace(b"acclimate", b"something"), "not a saved state"),
    ],
)
def test_a_damaged_state_is_refused_by_name(bundle, folder, damage, message):
    path = folder / "gate.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StateError, match=f"gate.safetensors.*{message}"):
        read_state(path, bundle)


def test_a_state_of_format_1_opens_whole():
    bundle = Bundle(DATA / "bundle-format-1")
    state = read_state(DATA / "state-format-1.safetensors", bundle)
    assert state.version == 1
    np.testing.assert_equal(dict(state.tensors), dict(bundle.reference.perturbed_state.tensors))


def test_a_run_that_is_killed_during_a_save_leaves_the_last_state(bundle, stills, folder):
    """The disk is made to stall with half of the new file written, as a slow card might."""
    script = (
        "import os, sys, time, acclimate\n"
        "from tests.running import EAGER\n"
        "os.fsync = lambda fd: (os.ftruncate(fd, 1000), time.sleep(300))\n"
        "c = acclimate.Classifier(sys.argv[1], method='motta', options=EAGER, state=sys.argv[2])\n"
        "while not time.sleep(0.02):\n"
        "    c.camera('gate').predict_prepared(c.bundle.reference.frames)\n"
    )
    with background([sys.executable, "-c", script, bundle.path, folder], cwd=DATA.parents[1]):
        eventually(lambda: [p for p in folder.glob("*.partial") if p.stat().st_size == 1000])
    result = acclimate("run", bundle.path, f"gate={stills}", "--method", "none", "--state", folder)
    assert json.loads(result.stdout.splitlines()[0])["version"] == 6
    assert not list(folder.glob("*.partial"))


def test_a_state_that_cannot_be_saved_is_an_error(bundle, folder):
    classifier = Classifier(bundle, method="none", state=folder)
    camera = classifier.camera("gate")
    shutil.rmtree(folder)
    camera.reset()
    with pytest.raises(StateError, match="can't save states"):
        classifier.close()


@pytest.mark.parametrize("name", ["odd-norms", "transformer"])
def test_a_baked_bundle_and_onnx_file_answer_as_the_state_does(exported, frames, tmp_path, name):
    module, bundle = exported(name)
    find_norms(module := copy.deepcopy(module))
    state = bundle.source_state.perturbed(3, spread=0.2)
    (tmp_path / "a.safetensors").write_bytes(encode_state(state, bundle, "a"))
    expected = nets.logits_with(module, state, frames)
    bake_state(bundle, tmp_path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {"pixels": nets.normalized(frames).numpy()})
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    bake_state(bundle.path, tmp_path, tmp_path / "baked")
    with Classifier(tmp_path / "baked", method="none") as classifier:
        confidences = [p.confidence for p in classifier.predict_prepared(frames)]
    np.testing.assert_allclose(confidences, torch.tensor(expected).softmax(1).amax(1), atol=1e-3)
    with pytest.raises(InputError, match="what the export reads"):
        bake_state(bundle, tmp_path, tmp_path / "a.safetensors")
    with pytest.raises(ModelError, match="needs the bundle's own model"):
        bake_state(bundle, tmp_path, tmp_path / "model.pt")


def test_a_baked_state_dict_loads_into_the_architecture(tmp_path):
    module = timm.create_model("test_resnet", num_classes=3)
    torch.save(module.state_dict(), tmp_path / "w.pt")
    bundle = export_bundle("test_resnet", tmp_path / "bundle", checkpoint=tmp_path / "w.pt")
    state = bundle.reference.perturbed_state
    (tmp_path / "gate.safetensors").write_bytes(encode_state(state, bundle, "gate"))
    options = "--state gate.safetensors --checkpoint w.pt --output baked.pt"
    assert acclimate("export", "bundle", *options.split(), cwd=tmp_path).returncode == 0
    bake_state(bundle, tmp_path, tmp_path / "baked.safetensors", checkpoint=tmp_path / "w.pt")
    pixels = nets.normalized(bundle.reference.frames, bundle.manifest.preprocessing)
    for load, file in (
        (torch.load, "baked.pt"),
        (safetensors.torch.load_file, "baked.safetensors"),
    ):
        fresh = timm.create_model("test_resnet", num_classes=3).eval()
        fresh.load_state_dict(load(tmp_path / file))
        np.testing.assert_allclose(
            fresh(pixels).detach(), bundle.reference.perturbed_logits, atol=1e-4
        )
