"""`calibrate`: measures a bundle on its camera's samples, and stores what follows in it."""

import logging
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from acclimate.bundle.calibration import Calibration
from acclimate.bundle.folder import FIGURE_FILE, Bundle, write_manifest
from acclimate.bundle.manifest import LOGITS
from acclimate.calibration import confidence, figure
from acclimate.calibration.agreement import Agreement
from acclimate.calibration.confidence import Reliability
from acclimate.calibration.gates import GateChoice, choose_gates
from acclimate.calibration.precisions import calibrate_int8, check_fp16
from acclimate.calibration.samples import read_samples, read_strays, run_all
from acclimate.errors import CalibrationError, InputError, first_line
from acclimate.export.exporter import odp_reference, write_networks
from acclimate.export.networks import networks_of
from acclimate.files import replacing_folder, write_durably
from acclimate.runtime.engines.choice import PRECISIONS, check_choice
from acclimate.runtime.sources.regions import read_regions

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationReport:
    sample_count: int
    gates: GateChoice
    temperature: float
    reliabilities: list[Reliability]  # empty without labels
    agreements: list[Agreement]
    figure: Path


def calibrate(
    bundle: str | os.PathLike[str] | Bundle,
    samples: str | os.PathLike[str],
    *,
    regions: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    strays: str | os.PathLike[str] | None = None,
) -> CalibrationReport:
    """`samples` is a folder or a video. If it raises, the bundle is as it was.

    With a `regions` file, the samples are its crops. The strays are never cropped.
    What this call can't measure, such as a temperature without labels, is kept from the last.
    """
    check_choice("precision", precision, PRECISIONS)
    path = bundle.path if isinstance(bundle, Bundle) else Path(bundle).absolute()
    if not path.exists():
        raise InputError(
            f"there is no bundle at {bundle}. To make one: acclimate export MODEL --output BUNDLE"
        )
    original = Bundle(path)
    earlier, manifest = original.manifest.calibration, original.manifest
    drawn = read_samples(samples, manifest, None if regions is None else read_regions(regions))
    stray_frames = None if strays is None else read_strays(strays, manifest)
    _log.info(
        "Calibrating on %d %slabelled samples", len(drawn.frames), "un" * (drawn.labels is None)
    )
    logits = run_all(original.graph("classifier"), drawn.frames, LOGITS)
    if not np.isfinite(logits).all():
        raise CalibrationError("the model's logits are not finite on some of the samples")
    agreements = [check_fp16(original, drawn.frames)] if precision == "fp16" else []
    choice = choose_gates(original, drawn.frames, logits, stray_frames)
    temperature, reliabilities = earlier.temperature if earlier else 1.0, []
    if drawn.labels is not None:
        temperature = confidence.fit_temperature(logits, drawn.labels)
    try:
        with replacing_folder(path) as staging:
            staged = _copy(original, staging, choice.prune_ratio)
            int8 = manifest.int8
            # A pruned network's ranges are of no use to another.
            if precision == "int8" or (int8 and choice.prune_ratio != manifest.prune_ratio):
                int8, more = calibrate_int8(staged, drawn.frames)
                agreements += more
            calibration = Calibration(gates=choice.gates, temperature=temperature, int8=int8)
            write_manifest(
                staging, msgspec.structs.replace(staged.manifest, calibration=calibration)
            )
            staged = Bundle(staging)
            if drawn.labels is not None:
                _log.info("Measuring confidence before and after adaptation")
                reliabilities = confidence.on_samples(logits, drawn.labels, temperature)
                reliabilities += confidence.under_shift(staged, drawn.frames, drawn.labels)
            write_durably(staging / FIGURE_FILE, figure.draw(choice, reliabilities))
    except OSError as error:
        raise InputError(f"can't write {path}: {first_line(error)}") from error
    return CalibrationReport(
        len(drawn.frames), choice, temperature, reliabilities, agreements, path / FIGURE_FILE
    )


def _copy(bundle: Bundle, folder: Path, prune_ratio: float) -> Bundle:
    """With whatever else the user keeps in its folder."""
    shutil.copytree(bundle.path, folder, dirs_exist_ok=True)
    if prune_ratio != bundle.manifest.prune_ratio:
        networks = networks_of(bundle.graph("trainable"), bundle.manifest.norms, prune_ratio)
        degrees = odp_reference(networks, bundle.reference.frames)
        manifest = msgspec.structs.replace(bundle.manifest, prune_ratio=prune_ratio)
        write_networks(folder, manifest, networks, replace(bundle.reference, odp_degrees=degrees))
    return Bundle(folder)
