"""A norm state as a file. docs/bundles.md describes the format."""

import hashlib
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy

from acclimate.bundle.folder import Bundle
from acclimate.bundle.norm_state import NormState
from acclimate.errors import StateError, first_line

FORMAT_VERSION = 1
SUFFIX = ".safetensors"

_KEY = "acclimate"
_LOGITS_KEPT, _LOGIT_TOLERANCE = 64, 1e-3


class _Version(msgspec.Struct):
    format_version: int


class _Header(_Version, kw_only=True):
    camera: str
    version: int
    model: str
    # These two identify the model. Calibrating, renaming classes or exporting again keeps them.
    source_sha256: str
    source_logits: list[float]
    sha256: str


def encode_state(state: NormState, bundle: Bundle, camera: str) -> bytes:
    header = _Header(
        FORMAT_VERSION,
        camera=ascii(camera)[1:-1],
        version=state.version,
        model=bundle.manifest.model,
        source_sha256=_digest(bundle.source_state),
        source_logits=bundle.reference.logits[0, :_LOGITS_KEPT].tolist(),
        sha256=_digest(state),
    )
    metadata = {_KEY: msgspec.json.encode(header).decode()}
    return safetensors.numpy.save(dict(state.tensors), metadata)


def read_state(path: Path, bundle: Bundle) -> NormState:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            if (text := (file.metadata() or {}).get(_KEY)) is None:
                raise StateError(f"{path} is not a saved state")
            if (found := msgspec.json.decode(text, type=_Version).format_version) > FORMAT_VERSION:
                raise StateError(
                    f"{path} has state format {found}, and this release reads up to "
                    f"{FORMAT_VERSION}: upgrade Acclimate"
                )
            header = msgspec.json.decode(text, type=_Header)
            if not _is_for(header, bundle):
                raise StateError(
                    f"{path} was made for another model ({header.model}, with other weights than "
                    "these). Use that model, or another folder for this one's states"
                )
            names = bundle.source_state.tensors
            state = NormState(header.version, {name: file.get_tensor(name) for name in names})
    except OSError as error:
        raise StateError(f"can't read {path}: {first_line(error)}") from error
    except (safetensors.SafetensorError, msgspec.DecodeError) as error:
        raise _damaged(path, first_line(error)) from error
    if _digest(state) != header.sha256:
        raise _damaged(path, "it doesn't match its checksum")
    return state if state.version else bundle.source_state


def _is_for(header: _Header, bundle: Bundle) -> bool:
    logits = bundle.reference.logits[0, :_LOGITS_KEPT]
    return (
        header.source_sha256 == _digest(bundle.source_state)
        and len(header.source_logits) == len(logits)
        and np.abs(logits - header.source_logits).max() <= _LOGIT_TOLERANCE * np.abs(logits).max()
    )


def _digest(state: NormState) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(state.tensors.items()):
        digest.update(f"{name}{value.shape}".encode() + value.tobytes())
    return digest.hexdigest()


def _damaged(path: Path, cause: str) -> StateError:
    return StateError(f"the state {path} is damaged: {cause}. Delete it to start from the source")
