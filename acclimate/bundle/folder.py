"""Reading and writing a bundle's folder."""

import hashlib
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import onnx
import safetensors.numpy
from google.protobuf.message import DecodeError

from acclimate.bundle.manifest import FORMAT_VERSION, Manifest
from acclimate.bundle.norm_state import NormState, engine_weights, tensor_names
from acclimate.bundle.reference import Reference
from acclimate.errors import BundleError, first_line
from acclimate.files import write_durably
from acclimate.graph.structure import Array, Graph

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "weights.safetensors"
REFERENCE_FILE = "reference.safetensors"
FIGURE_FILE = "calibration.png"
MAX_MANIFEST_BYTES = 32 << 20


class _Header(msgspec.Struct):
    format_version: int


class Bundle:
    """An exported model. It is checked and read whole when opened, and never reads again."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.manifest = self._read_manifest()
        try:
            files = {name: self._read_verified(name) for name in self.manifest.sha256}
            self.weights: Mapping[str, Array] = safetensors.numpy.load(files.pop(WEIGHTS_FILE))
            self.reference = Reference.from_arrays(
                safetensors.numpy.load(files.pop(REFERENCE_FILE))
            )
            self._graph_files = files
            names = tensor_names(self.manifest.norms)
            self.source_state = NormState(0, {name: self.weights[name] for name in names})
        except KeyError as error:
            raise self._damaged(f"it has no {error}") from error
        except safetensors.SafetensorError as error:
            raise self._damaged(first_line(error)) from error
        if (size := self.reference.frames.shape[1:3]) != self.manifest.preprocessing.size_hw:
            raise self._damaged(f"{MANIFEST_FILE} has another size_hw than the graphs' {size}")
        named, classes = len(self.manifest.class_names), self.reference.logits.shape[-1]
        if named != classes:
            raise self._damaged(f"{MANIFEST_FILE} has {named} class names for {classes} classes")

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two bundles only if all their contents are."""
        return hashlib.sha256(msgspec.json.encode(self.manifest)).hexdigest()

    def graph(self, name: str) -> Graph:
        """One of the bundle's graphs, holding the source model's weights."""
        if name == "odp" and (reason := self.manifest.why_no_pruned_model):
            raise BundleError(f"the bundle {self.path} has no pruned model: {reason}")
        try:
            model = onnx.load_from_string(self._graph_files[f"{name}.onnx"])
            return Graph.from_onnx(model, {**self.weights, **self.source_engine_weights})
        except KeyError as error:
            raise self._damaged(f"it has no {error}") from error
        except (DecodeError, IndexError, ValueError) as error:
            raise self._damaged(f"{name}.onnx: {first_line(error)}") from error

    def engine_weights(self, state: NormState) -> dict[str, Array]:
        return engine_weights(self.manifest.norms, self.manifest.folds, self.weights, state.tensors)

    @cached_property
    def source_engine_weights(self) -> dict[str, Array]:
        return self.engine_weights(self.source_state)

    def _read_manifest(self) -> Manifest:
        path = self.path / MANIFEST_FILE
        if not path.is_file():
            raise BundleError(f"{self.path} is not a bundle: it has no {MANIFEST_FILE}")
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise self._damaged(f"{MANIFEST_FILE} is over {MAX_MANIFEST_BYTES >> 20} MB")
        try:
            text = path.read_text("utf-8-sig")
            version = msgspec.json.decode(text, type=_Header).format_version
            if version > FORMAT_VERSION:
                raise BundleError(
                    f"{self.path} has bundle format {version}, and this release reads up to "
                    f"{FORMAT_VERSION}: upgrade Acclimate"
                )
            return msgspec.json.decode(text, type=Manifest)
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise self._damaged(f"{MANIFEST_FILE}: {first_line(error)}") from error

    def _read_verified(self, name: str) -> bytes:
        path = self.path / name
        if path.parent != self.path or not path.is_file():
            raise self._damaged(f"{name} is missing")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != self.manifest.sha256[name]:
            raise self._damaged(f"{name} doesn't match its checksum")
        return content

    def _damaged(self, cause: str) -> BundleError:
        return BundleError(f"the bundle {self.path} is damaged: {cause}. Copy or export it again")


def is_replaceable(path: Path) -> bool:
    """Whether writing a bundle at `path` would destroy nothing but a bundle, sound or damaged."""
    if not path.is_dir():
        return not path.exists()
    names = {entry.name for entry in path.iterdir()} - {".DS_Store", FIGURE_FILE}
    own = {
        MANIFEST_FILE,
        WEIGHTS_FILE,
        REFERENCE_FILE,
        "trainable.onnx",
        "classifier.onnx",
        "odp.onnx",
    }
    return not names or (names <= own and len(names) > len(own) // 2)


def write_bundle(
    folder: Path,
    manifest: Manifest,
    graphs: Mapping[str, Graph],
    weights: Mapping[str, Array],
    reference: Reference,
) -> None:
    """Graphs leave out `weights` and whatever is folded from them."""
    external = {*weights, *manifest.folded_names}
    files = {f"{name}.onnx": g.to_onnx(external).SerializeToString() for name, g in graphs.items()}
    for name, arrays in ((WEIGHTS_FILE, weights), (REFERENCE_FILE, reference.to_arrays())):
        # safetensors writes an array's memory as it lies, whatever its strides say.
        files[name] = safetensors.numpy.save(
            {n: np.asarray(a, order="C") for n, a in arrays.items()}
        )
    for name, content in files.items():
        write_durably(folder / name, content)
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    write_manifest(folder, msgspec.structs.replace(manifest, sha256=checksums))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    text = msgspec.json.format(msgspec.json.encode(manifest), indent=1)
    write_durably(folder / MANIFEST_FILE, text)
