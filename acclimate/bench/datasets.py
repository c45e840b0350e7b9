"""Labelled photos and strays, in the folder layouts that their publishers use."""

import re
import tempfile
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from acclimate.bench.corruptions import CORRUPTIONS
from acclimate.bundle.manifest import Manifest
from acclimate.errors import InputError, first_line
from acclimate.files import cache_folder
from acclimate.runtime.sources.files import Source, is_video
from acclimate.runtime.sources.regions import Regions

MAX_FRAMES = 5_000_000

# Folders that archives wrap the wanted part in, or that name it among other parts.
_INNER_FOLDERS = {
    "val",
    "sketch",
    "imagenet-r",
    "imagenet-sketch",
    "imagenet-c",
    "ninco",
    "ninco_ood_classes",
}
_IMAGENET_C_GROUPS = ("", "noise", "blur", "weather", "digital")
_IMAGENET_R_CLASSES = 200


@dataclass(frozen=True)
class Photo:
    file: str
    label: int | None  # None for a stray
    region: Regions | None = None  # the one part of the file to show


class Dataset:
    """Class folders, or ImageNet-C's `corruption/severity/class` folders."""

    def __init__(self, location: str, manifest: Manifest, regions: Regions | None = None) -> None:
        """With `regions`, each region of each file counts as a photo."""
        self.root = _unwrapped(
            _download_imagenette() if location == "imagenette" else Path(location)
        )
        self._manifest = manifest
        self._regions: Sequence[Regions | None] = regions.split() if regions else [None]
        self._corrupted = {
            name: folder
            for group in _IMAGENET_C_GROUPS
            for name in CORRUPTIONS
            if any((folder := self.root / group / name).glob("[1-5]/"))
        }
        self._photos = cache(self._read_class_folders)

    @property
    def is_corrupted(self) -> bool:
        return bool(self._corrupted)

    def photos(self, shift: str, severity: int) -> list[Photo]:
        """The photos to show under a shift. Unless `is_corrupted`, it is still to be applied."""
        if not self.is_corrupted:
            return self._photos(self.root)
        if (
            shift not in self._corrupted
            or not (folder := self._corrupted[shift] / str(severity)).is_dir()
        ):
            present = ", ".join(self._corrupted)
            raise InputError(f"{self.root} has no {shift} at severity {severity}; it has {present}")
        return self._photos(folder)

    def class_mask(self) -> list[int] | None:
        """ImageNet-R is scored on its 200 classes alone, as is any 200 of ImageNet's 1,000."""
        if self.is_corrupted or len(self._manifest.class_ids) != 1000:
            return None
        classes = sorted(
            {photo.label for photo in self._photos(self.root) if photo.label is not None}
        )
        return classes if len(classes) == _IMAGENET_R_CLASSES else None

    def _read_class_folders(self, root: Path) -> list[Photo]:
        if not (folders := _subfolders(root)):
            raise InputError(
                f"{root} has no class folders: make one folder of photos for each class"
            )
        classes = _classes_by_name(self._manifest)
        if unknown := [folder.name for folder in folders if _plain(folder.name) not in classes]:
            raise InputError(
                f"these folders of {root} match no class of the model: {_some(unknown)}. Name each "
                f"by WordNet id or class name, such as '{self._manifest.class_names[0]}'"
            )
        photos: list[Photo] = []
        for folder in folders:
            label, *others = classes[_plain(folder.name)]
            if others:
                names = "; ".join(f"{i}: {self._manifest.class_names[i]}" for i in (label, *others))
                raise InputError(f"the folder {folder} matches several classes ({names})")
            files = _stills(folder)
            if len(photos) + len(files) * len(self._regions) > MAX_FRAMES:
                raise InputError(f"{root} gives over {MAX_FRAMES:,} frames: use a part of it")
            photos += [Photo(file, label, region) for file in files for region in self._regions]
        return photos


def has_class_folders(path: Path, manifest: Manifest) -> bool:
    """Whether any folder in it is named after one of the model's classes."""
    classes = _classes_by_name(manifest)
    return path.is_dir() and any(_plain(f.name) in classes for f in _subfolders(_unwrapped(path)))


def read_strays(location: str, manifest: Manifest) -> list[Photo]:
    """All photos under a folder; of NINCO's archive, only its out-of-distribution classes."""
    root = _unwrapped(Path(location))
    if known := [folder.name for folder in _subfolders(root) if folder.name in manifest.class_ids]:
        raise InputError(f"strays must be of unknown classes, and the model knows {_some(known)}")
    return [Photo(file, None) for file in _stills(root)]


def _classes_by_name(manifest: Manifest) -> dict[str, list[int]]:
    """A class goes by its id, its whole name, and each synonym that is no other's whole name."""
    whole, synonyms = defaultdict(list), defaultdict(list)
    for index, name in enumerate(manifest.class_names):
        whole[_plain(name)].append(index)
        for synonym in {_plain(part) for part in name.split(",")}:
            synonyms[synonym].append(index)
    return synonyms | whole | {_plain(id_): [index] for index, id_ in enumerate(manifest.class_ids)}


def _plain(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def _subfolders(root: Path) -> list[Path]:
    hidden = (".", "__MACOSX")
    return sorted(p for p in root.iterdir() if p.is_dir() and not p.name.startswith(hidden))


def _stills(folder: Path) -> list[str]:
    files = [file for file in Source(folder).files if not is_video(file)]
    if not files:
        raise InputError(f"the folder {folder} holds no pictures")
    return files


def _unwrapped(root: Path) -> Path:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder")
    folders = _subfolders(root)
    # Among many folders, one with such a name is a class.
    inner = [
        folder for folder in folders if folder.name.lower() in _INNER_FOLDERS and len(folders) <= 3
    ]
    return _unwrapped(inner[0]) if inner else root.absolute()


def _download_imagenette() -> Path:
    folder = cache_folder("imagenette") / "imagenette2-320"
    if not folder.is_dir():
        from torchvision.datasets import Imagenette

        try:
            # Staged, so that an interrupted download never passes for the data set.
            with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
                Imagenette(staging, split="val", size="320px", download=True)
                (Path(staging) / folder.name).rename(folder)
        except (OSError, RuntimeError) as error:
            raise InputError(f"can't download Imagenette: {first_line(error)}") from error
    return folder
