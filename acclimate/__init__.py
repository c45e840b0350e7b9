"""Keeps an image classifier accurate while the picture drifts, without labels."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from acclimate.adapt.events import Decision as Decision
    from acclimate.adapt.methods import MethodOptions as MethodOptions
    from acclimate.bundle.folder import Bundle as Bundle
    from acclimate.bundle.manifest import Preprocessing as Preprocessing
    from acclimate.calibration.calibrator import CalibrationReport as CalibrationReport
    from acclimate.calibration.calibrator import calibrate as calibrate
    from acclimate.classifier import Classifier as Classifier
    from acclimate.errors import AcclimateError as AcclimateError
    from acclimate.export.baking import bake_state as bake_state
    from acclimate.export.exporter import export_bundle as export_bundle
    from acclimate.runtime.results import FrameResult as FrameResult
    from acclimate.runtime.results import Prediction as Prediction
    from acclimate.runtime.results import Summary as Summary
    from acclimate.serving.camera import Camera as Camera
    from acclimate.view.live import LiveView as LiveView

# ONNX Runtime otherwise sends usage reports to its maker, from the moment that it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use: export needs torch, which serving must never load.
_HOMES = {
    "AcclimateError": "errors",
    "Bundle": "bundle.folder",
    "CalibrationReport": "calibration.calibrator",
    "Camera": "serving.camera",
    "Classifier": "classifier",
    "Decision": "adapt.events",
    "FrameResult": "runtime.results",
    "LiveView": "view.live",
    "MethodOptions": "adapt.methods",
    "Prediction": "runtime.results",
    "Preprocessing": "bundle.manifest",
    "Summary": "runtime.results",
    "bake_state": "export.baking",
    "calibrate": "calibration.calibrator",
    "export_bundle": "export.exporter",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'acclimate' has no attribute '{name}'")
    return getattr(importlib.import_module(f"acclimate.{_HOMES[name]}"), name)
