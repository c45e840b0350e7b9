import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from acclimate import Bundle, Classifier, MethodOptions
from acclimate.doctor import check_engines
from acclimate.errors import BundleError


@pytest.fixture
def copied(bundle, tmp_path):
    return shutil.copytree(bundle.path, tmp_path / "bundle")


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "file", ["manifest.json", "weights.safetensors", "classifier.onnx", "odp.onnx"]
)
@pytest.mark.parametrize("damage", ["delete", "truncate", "flip a byte"])
def test_damage_names_the_file(copied, file, damage):
    content = bytearray((copied / file).read_bytes())
    (copied / file).unlink()
    if damage == "truncate":
        (copied / file).write_bytes(content[: len(content) // 2])
    elif damage == "flip a byte":
        content[-1] ^= 1
        (copied / file).write_bytes(content)
    with pytest.raises(BundleError, match=file):
        Bundle(copied)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "upgrade Acclimate"),
        ({"norms": 3}, r"\$\.norms"),
        ({"class_names": ["only", "two"]}, "2 class names for 10"),
        ({"sha256": {}}, "no 'weights.safetensors'"),
        ({"sha256": {"../bundle/manifest.json": ""}}, "is missing"),
    ],
)
def test_a_wrong_manifest_is_explained(copied, changes, message):
    edit_manifest(copied, **changes)
    with pytest.raises(BundleError, match=message):
        Bundle(copied)


def test_a_norm_state_cannot_be_changed(bundle):
    name, tensor = next(iter(bundle.source_state.tensors.items()))
    with pytest.raises(ValueError, match="read-only"):
        tensor[0] = 1
    with pytest.raises(TypeError):
        bundle.source_state.tensors[name] = np.zeros(1)


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parents[1].glob("data/bundle-format-*")), ids=lambda p: p.name
)
def test_every_released_format_still_serves_and_adapts(folder):
    bundle = Bundle(folder)
    assert {finding.verdict for finding in check_engines(bundle)} <= {"ok", "unavailable"}
    options = MethodOptions(guard=False, buffer_size=2)
    with Classifier(bundle, method="motta", options=options, lockstep=True) as classifier:
        predictions = classifier.predict_prepared(bundle.reference.frames)
    assert [prediction.version for prediction in predictions] == [0, 0, 1]
