"""A small version of benchmarks/fp16_agreement.py, on real models and photos."""

import pytest

from benchmarks.fp16_agreement import agreements, sample_photos


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv3", "vit-tiny"])
def test_fp16_names_the_same_class_also_after_a_swap(exported, sample_data, name):
    bundle = exported(name)[1]
    assert min(agreements(bundle, sample_photos(bundle, sample_data / "imagenet", 16))) >= 15
