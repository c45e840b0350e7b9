"""Keeps a command's output off the files that it, or another command, reads."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from acclimate.bundle.folder import FIGURE_FILE, MANIFEST_FILE, WEIGHTS_FILE, Bundle
from acclimate.errors import InputError
from acclimate.files import real_path


def check_output(output: Path, bundle: Bundle, inputs: Iterable[str | Path]) -> None:
    """Refuses `output` if it is, by any name or link, an input or a part of a bundle or a state."""
    real = real_path(output)
    in_a_bundle = os.path.lexists(real.parent / WEIGHTS_FILE)
    own = [bundle.path / name for name in (MANIFEST_FILE, FIGURE_FILE, *bundle.manifest.sha256)]
    if (
        real.suffix in (".onnx", ".safetensors")
        or (in_a_bundle and real.name in (MANIFEST_FILE, FIGURE_FILE))
        or _is_among(output, own)
    ):
        raise InputError(f"{output} names a part of a bundle or a state: write to another file")
    if _is_among(output, inputs):
        raise InputError(f"{output} names a file that this command reads: write to another file")


def _is_among(output: Path, files: Iterable[str | Path]) -> bool:
    if not os.path.exists(output):  # noqa: PTH110 (never raises)
        return False
    for file in files:
        with suppress(OSError):
            if output.samefile(file):
                return True
    return False
