"""Short ways to write adaptation's inputs."""

import numpy as np

from acclimate import MethodOptions, Preprocessing
from acclimate.adapt.evidence.batch import ServedBatch
from acclimate.adapt.evidence.scores import Scores
from acclimate.adapt.methods import recipe_for
from acclimate.bundle.manifest import Manifest, NormLayer


def manifest(norm="batch", classes=1000, calibration=None):
    layer = NormLayer(name="norm", kind=norm, parameters=(), epsilon=1e-5, in_last_stage=False)
    return Manifest(
        model="net",
        preprocessing=Preprocessing(),
        class_names=("x",) * classes,
        norms=(layer,),
        folds=(),
        prune_ratio=0.5,
        calibration=calibration,
    )


def recipe_for_model(method, model, **options):
    return recipe_for(method, model, MethodOptions(**options))


def recipe(bundle, method, **options):
    return recipe_for_model(method, bundle.manifest, **options)


def scores(classes, confidence):
    return Scores(np.array(classes), np.resize(confidence, len(classes)))


def served_batch(frames, *, class_index=0, confidence=1.0, region=0, frame_numbers=None):
    numbers = np.arange(len(frames)) if frame_numbers is None else frame_numbers
    numbers, class_index, confidence, entropy, region = (
        np.resize(column, len(frames)) for column in (numbers, class_index, confidence, 1.0, region)
    )
    return ServedBatch(numbers, frames, class_index, confidence, entropy, confidence, region)
