"""A classifier that is dropped, forked or given a wrong name, and its ONNX Runtime."""

import subprocess
import sys

import psutil
import pytest

from acclimate import Classifier
from acclimate.errors import InputError
from tests.running import EAGER, acclimate, eventually


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


def test_a_dropped_classifier_saves_its_states_and_frees_its_sidecar_and_lock(
    bundle, frames, tmp_path
):
    classifier = Classifier(bundle, method="motta", options=EAGER, lockstep=True, state=tmp_path)
    sidecar = eventually(lambda: classifier._cameras.context.adaptation.sidecar.pid)
    camera = classifier.camera("gate")
    assert classifier.camera("gate") is camera
    classifier = None
    assert camera.predict_prepared(frames[:17])[-1].version == 2
    del camera
    assert not psutil.pid_exists(sidecar)
    assert (
        Classifier(bundle, method="none", state=tmp_path).camera("gate").predict(frames[0]).version
        == 2
    )


def test_a_forked_child_gets_a_clear_error_and_leaves_the_parent_whole(bundle, tmp_path):
    script = """
import os, sys, acclimate, numpy
frame = numpy.zeros((40, 40, 3), numpy.uint8)
with acclimate.Classifier(sys.argv[1], state=sys.argv[2]) as classifier:
    camera = classifier.camera()
    classifier.wait_until_ready()
    if not os.fork():
        for call in (classifier.predict, camera.predict, lambda _: camera.reset()):
            try:
                call(frame)
            except acclimate.AcclimateError as error:
                print(error, flush=True)
        sys.exit()
    os.wait()
    classifier.wait_until_ready()
    print(classifier.predict(frame).version, classifier.status().sidecar_restarts)
    try:
        acclimate.Classifier(sys.argv[1], method="none", state=sys.argv[2])
    except acclimate.AcclimateError as error:
        print(error)
"""
    *refusals, parent, lock = python(script, bundle.path, tmp_path).stdout.splitlines()
    assert ["after the fork" in line for line in refusals] == [True] * 3
    assert (parent, "another run keeps its states" in lock) == ("0 0", True)


def test_controls_never_open_a_camera_by_mistake(bundle, frames, tmp_path):
    with Classifier(
        bundle, method="motta", options=EAGER, lockstep=True, state=tmp_path
    ) as classifier:
        classifier.pause_learning(True)
        assert classifier.predict_prepared(frames[:9])[-1].version == 0
        classifier.pause_learning(False)
        assert classifier.predict_prepared(frames[:9])[-1].version == 1
        for call in (classifier.reset, classifier.pause_learning):
            with pytest.raises(InputError, match=r"no camera 'typo'\. The cameras are default"):
                call("typo")
        with pytest.raises(InputError, match="must be text"):
            classifier.camera(0)
        assert [camera.name for camera in classifier.status().cameras] == ["default"]

        classifier.camera("gate").predict_prepared(frames[:9])
        classifier.camera("gate").close()
        classifier.reset("gate")  # it has a saved state
        assert classifier.camera("gate").predict(frames[0]).version == 0


def test_without_onnx_runtime_pytorch_serves_and_says_so(bundle, samples, tmp_path):
    script = """
import importlib.machinery, logging, shutil, sys
find = importlib.machinery.PathFinder.find_spec
importlib.machinery.PathFinder.find_spec = lambda name, *rest: (
    None if name == "onnxruntime" else find(name, *rest)
)
import acclimate
logging.basicConfig()
bundle = shutil.copytree(sys.argv[1], sys.argv[3])
acclimate.calibrate(bundle, sys.argv[2])
with acclimate.Classifier(bundle, method="none") as classifier:
    print(classifier.engine.name, len(list(classifier.run(sys.argv[2]))))
try:
    acclimate.calibrate(bundle, sys.argv[2], precision="int8")
except acclimate.AcclimateError as error:
    print(error)
"""
    result = python(script, bundle.path, samples, tmp_path / "bundle")
    assert result.stdout.startswith("pytorch 160\nINT8 can't be checked")
    assert "pip install '.[cpu]'" in result.stderr


def test_onnx_runtime_starts_no_telemetry(bundle, stills, tmp_path, monkeypatch):
    """With it on, the first thing that it does is to store an identifier of the machine."""
    for name in ("ORT_DISABLE_TELEMETRY", "CI"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    (tmp_path / "home").mkdir()
    assert acclimate("run", bundle.path, stills, "--method", "none").returncode == 0
    assert not list((tmp_path / "home").rglob("*onnxruntime*"))
