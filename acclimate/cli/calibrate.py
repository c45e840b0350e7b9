"""acclimate calibrate"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from acclimate.cli import shared
from acclimate.cli.console import console

if TYPE_CHECKING:
    from acclimate.calibration.calibrator import CalibrationReport


def calibrate(
    bundle: Annotated[Path, Argument(help="A bundle's folder. The results are stored in it.")],
    samples: Annotated[
        Path, Argument(help="A video or a folder from the camera. Class folders give labels.")
    ],
    regions: shared.RegionsFile = None,
    precision: Annotated[
        str | None, Option(help="int8 adds INT8 to the bundle; fp16 checks that FP16 is safe.")
    ] = None,
    strays: Annotated[
        Path | None, Option(help="Frames of classes that the model lacks, to choose gates by.")
    ] = None,
) -> None:
    """Fit a bundle to its camera: INT8, gate thresholds and honest confidence."""
    from acclimate.calibration import calibrator

    report = calibrator.calibrate(
        bundle, samples, regions=regions, precision=precision, strays=strays
    )
    print("\n".join(_describe(report)))
    console.print(f"Stored in {bundle}. The plots are in {report.figure}")


def _describe(report: "CalibrationReport") -> list[str]:
    lines = [f"Gates, from {report.sample_count} samples"]
    for score in report.gates.scores:
        quality = "" if score.strays is None else f"AUROC {score.auroc:.2f}"
        if score.name in report.gates.in_use:
            use = f"admits {'up to' if score.lower_is_better else 'from'} {score.threshold:.3g}"
        elif score.strays is None or score.beats_chance:
            use = "not used"
        else:
            use = "off: no better than chance"
        lines.append(f"  {score.name:<24}{quality:<12}{use}")
    if report.reliabilities:
        lines.append(f"Confidence, at a temperature of {report.temperature:.2f}")
    else:
        lines.append(f"Confidence: no labels, so the temperature stays {report.temperature:.2f}")
    for each in report.reliabilities:
        error = 100 * (1 - each.correct.mean())
        lines.append(f"  {each.name:<24}ECE {each.calibration_error:.1f}%, error {error:.1f}%")
    for agreement in report.agreements:
        lines.append(
            f"{agreement.name}: "
            + (f"refused, as {agreement.fault}" if agreement.fault else "passed")
        )
        lines.append(
            f"  FP32's class for {agreement.same_class:.1f}% of held-out samples; expected loss "
            f"{agreement.loss:.1f} points, {agreement.shifted_loss:.1f} under shift"
        )
        if not agreement.fault and agreement.name != "FP16":
            fallback = "" if agreement.suits_low_contrast else ", where floating point may serve"
            lines.append(f"  {agreement.low_contrast_loss:.1f} in darkness or glare{fallback}")
        if agreement.float_layers:
            lines.append(f"  {agreement.float_layers} sensitive layers stay in float")
        if agreement.speed and not agreement.fault:
            advice = "" if agreement.speed > 1 else ": here, serve with --precision fp32"
            lines.append(f"  {agreement.speed:.1f} times FP32's rate on this CPU{advice}")
    return lines
