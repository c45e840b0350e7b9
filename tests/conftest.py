import functools
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
from filelock import FileLock
from hypothesis import settings
from PIL import Image

from acclimate import Bundle, calibrate, export_bundle
from acclimate.bundle.reference import probe_frames
from tests import nets
from tests.pictures import PICTURES, saved

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

PRETRAINED = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.tv_in1k",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "vit-tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}


def pytest_configure(config):
    """Workers that share cores spend much of their time in each other's way."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, worker = sorted(os.sched_getaffinity(0)), config.workerinput
        own = cores[int(worker["workerid"][2:]) :: worker["workercount"]] or cores
        os.sched_setaffinity(0, own)
        torch.set_num_threads(len(own))


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """One for all of this run's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base


@pytest.fixture(scope="session", autouse=True)
def _private_cache(run_folder):
    os.environ["ACCLIMATE_CACHE"] = str(run_folder / "cache")


@pytest.fixture(scope="session")
def sample_data():
    folder = Path(os.environ.get("ACCLIMATE_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("needs real photos and videos: see docs/development.md")
    return folder


@pytest.fixture(scope="session")
def exported(run_folder):
    """The module and the bundle for a name in `nets.BUILDERS` or `PRETRAINED`, or "resnet50-gn"."""

    @functools.cache
    def export(name):
        output, options = run_folder / name, {}
        if name in nets.BUILDERS:
            model = module = nets.build(name)
            options["preprocessing"] = nets.SMALL
        elif name in PRETRAINED and not os.environ.get("ACCLIMATE_TEST_RANDOM_WEIGHTS"):
            model = PRETRAINED[name]
            module = timm.create_model(model, pretrained=True).eval()
        else:
            model = module = nets.untrained(PRETRAINED.get(name, "resnet50_gn"))
        with FileLock(f"{output}.lock"):
            if output.exists():
                return module, Bundle(output)
            return module, export_bundle(model, output, **options)

    return export


@pytest.fixture(scope="session")
def bundle(exported):
    return exported("plain")[1]


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    return saved(PICTURES[:160], tmp_path_factory.mktemp("samples"))


@pytest.fixture(scope="session")
def quantized(exported, samples, tmp_path_factory):
    """The bundle for a name in `nets.BUILDERS`, calibrated for INT8."""

    @functools.cache
    def get(name):
        path = shutil.copytree(exported(name)[1].path, tmp_path_factory.mktemp("int8") / name)
        calibrate(path, samples, precision="int8")
        return Bundle(path)

    return get


@pytest.fixture(scope="session")
def frames():
    return probe_frames(nets.SMALL.size_hw, 48)


@pytest.fixture
def stills(tmp_path, frames):
    folder = tmp_path / "stills"
    folder.mkdir()
    for index, frame in enumerate(frames[:12]):
        Image.fromarray(frame).save(folder / f"frame{index}.png")
    return folder
