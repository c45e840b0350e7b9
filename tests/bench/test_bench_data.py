"""Data set layouts, corruptions and scenarios."""

import itertools
from collections import Counter

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from acclimate.bench.corruptions import CORRUPTIONS, corrupt
from acclimate.bench.datasets import Dataset, Photo, read_strays
from acclimate.bench.rendering import render
from acclimate.bench.scenarios import Scenario, Shot, plan_stream
from acclimate.bundle.reference import probe_frames
from acclimate.errors import InputError
from acclimate.files import cache_folder
from tests import nets

STRAYS = [Photo(f"stray{index}", None) for index in range(7)]


@pytest.fixture(scope="module")
def imagenet(exported):
    return exported("resnet18")[1].manifest


def make(root, *folders, files=1):
    for folder, index in itertools.product(folders, range(files)):
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / f"{index}.JPEG").touch()
    return str(root)


def labels(dataset, shift="clean"):
    return sorted(photo.label for photo in dataset.photos(shift, 5))


def test_folders_go_by_id_name_or_synonym(tmp_path, imagenet):
    root = make(
        tmp_path, "n01440764", "Goldfish", "great_white_shark", "Galeocerdo cuvieri", ".git"
    )
    (tmp_path / "README.txt").touch()
    assert labels(Dataset(root, imagenet)) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("goldfishh", "match no class of the model: goldfishh"),
        ("7", "no class"),
        ("crane", "several"),
    ],
)
def test_a_folder_is_never_given_a_guessed_label(tmp_path, imagenet, folder, message):
    with pytest.raises(InputError, match=message):
        labels(Dataset(make(tmp_path, "tench", folder), imagenet))


@pytest.mark.parametrize("layout", ["", "noise/", "ImageNet-C/"])
def test_imagenet_c(tmp_path, imagenet, layout):
    make(tmp_path, f"{layout}shot_noise/5/n01443537", f"{layout}shot_noise/4/n01440764")
    dataset = Dataset(str(tmp_path), imagenet)
    (shot,) = plan_stream(Scenario(shifts=("shot_noise",)), dataset, [], 0)
    assert (shot.photo.label, shot.corruption, shot.cropped) == (1, None, True)
    with pytest.raises(InputError, match="has no fog at severity 5; it has shot_noise"):
        dataset.photos("fog", 5)


def test_imagenet_r_is_masked_and_sketch_is_not(tmp_path, imagenet):
    rendition = make(tmp_path / "r", *(f"imagenet-r/{id_}" for id_ in imagenet.class_ids[::5]))
    sketch = make(tmp_path / "s", *(f"sketch/{id_}" for id_ in imagenet.class_ids))
    assert Dataset(rendition, imagenet).class_mask() == list(range(0, 1000, 5))
    assert Dataset(sketch, imagenet).class_mask() is None
    assert labels(Dataset(sketch, imagenet)) == list(range(1000))


def test_a_downloaded_imagenette_gives_its_validation_photos(imagenet):
    make(cache_folder("imagenette") / "imagenette2-320", "train/n01440764", "val/n02102040")
    assert labels(Dataset("imagenette", imagenet)) == [217]


def test_strays(tmp_path, imagenet):
    parts = "NINCO_OOD_classes/donuts", "NINCO_OOD_unit_tests/black", "NINCO_popular_datasets/x"
    (ninco,) = read_strays(make(tmp_path / "a", *(f"NINCO/{part}" for part in parts)), imagenet)
    assert "donuts" in ninco.file
    assert len(read_strays(make(tmp_path / "ssb", "n00470682", "n01548865"), imagenet)) == 2
    with pytest.raises(InputError, match="the model knows n01440764"):
        read_strays(make(tmp_path / "ssb", "n01440764"), imagenet)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_corruptions_are_seeded_and_grow_with_severity(name):
    frames = probe_frames((96, 128), 4)

    def corrupted(severity, seed=0):
        random = np.random.default_rng(seed)
        return np.stack([corrupt(frame, name, severity, random) for frame in frames])

    results = [corrupted(severity) for severity in range(1, 6)]
    assert all((result.shape, result.dtype) == (frames.shape, np.uint8) for result in results)
    np.testing.assert_array_equal(corrupted(5), results[-1])
    # Up to an offset, as frost first brightens and then hides.
    changes = [np.std(result - frames.astype(float)) for result in results]
    assert 0 < changes[0] < changes[-1]


def test_a_shot_is_rendered_once_and_follows_its_photo(stills):
    shots = [Shot(Photo(str(stills / "frame0.png"), 3), "fog", 2, take) for take in (0, 1, 2)]
    first = render(shots, nets.SMALL, lambda: None)
    made = {frame.file: frame.load(nets.SMALL).tobytes() for frame in first.values()}
    assert len(set(made.values())) == 3
    times = [path.stat().st_mtime_ns for path in cache_folder("frames").rglob("*.jpg")]
    assert render(shots, nets.SMALL, lambda: None) == first
    assert [path.stat().st_mtime_ns for path in cache_folder("frames").rglob("*.jpg")] == times
    Image.new("RGB", (40, 40)).save(stills / "frame0.png")
    assert render(shots, nets.SMALL, lambda: None)[shots[0]].file not in made


@pytest.fixture(scope="module")
def dataset(bundle, tmp_path_factory):
    manifest = msgspec.structs.replace(bundle.manifest, class_names=tuple("abcdefghij"))
    return Dataset(make(tmp_path_factory.mktemp("data"), *"abcdefghij", files=6), manifest)


@given(
    shifts=st.lists(st.sampled_from(["clean", "fog", "snow"]), min_size=1, max_size=3),
    cycles=st.integers(1, 3),
    frames=st.integers(10, 150),
    ratio=st.floats(0, 0.9),
    shifted=st.booleans(),
    order=st.sampled_from(["shuffled", "imbalanced", "sorted"]),
    scenes=st.none() | st.integers(1, 4),
)
def test_scenario_parts_compose(dataset, shifts, cycles, frames, ratio, shifted, order, scenes):
    scenario = Scenario(
        shifts=tuple(shifts),
        cycles=cycles,
        frames=frames,
        order=order,
        scenes=scenes,
        stray_ratio=ratio,
        shifted_strays=shifted,
    )
    stream = plan_stream(scenario, dataset, STRAYS, seed=1)
    assert stream == plan_stream(scenario, dataset, STRAYS, seed=1)
    assert len(stream) == frames * len(shifts) * cycles
    for number, shift in enumerate(shifts * cycles):
        segment = stream[number * frames : (number + 1) * frames]
        wanted = [shot for shot in segment if shot.photo.label is not None]
        assert abs(len(wanted) - frames * (1 - ratio)) <= 1
        for shot in segment:
            is_shifted = shift != "clean" and (shifted or shot.photo.label is not None)
            assert shot.corruption == (shift if is_shifted else None)
        runs = [label for label, _ in itertools.groupby(shot.photo.label for shot in wanted)]
        if scenes:
            assert len(runs) <= scenes
        elif order == "sorted":
            assert len(runs) == len(set(runs))


def test_whole_data_sets_and_imbalance(dataset):
    whole = plan_stream(Scenario(shifts=("clean",), stray_ratio=None), dataset, STRAYS, 0)
    assert Counter(Counter(shot.photo for shot in whole).values()) == {1: 60 + len(STRAYS)}
    skewed = plan_stream(
        Scenario(shifts=("clean",), frames=2000, order="imbalanced"), dataset, [], 0
    )
    counts = Counter(shot.photo.label for shot in skewed).values()
    assert max(counts) > 6 * min(counts)
