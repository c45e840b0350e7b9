"""Stills, videos and folders of them, as frames in order."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import natsort

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array
from acclimate.redaction import redacted
from acclimate.runtime.addresses import Address, parse_address
from acclimate.runtime.pictures import read_still

# HEIC is listed so that such photos are reported as unreadable, not passed over.
STILL_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
VIDEO_SUFFIXES = {
    *(".3gp", ".avi", ".flv", ".h264", ".h265", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv"),
    *(".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".webm", ".wmv"),
}


@dataclass(frozen=True)
class Place:
    """Where a frame came from."""

    source: str  # as the user gave it or named it, without any password
    frame: int  # counted from 0 within the source
    file: str | None
    time: float | None = None  # seconds into a video
    # For a live source:
    timestamp: float | None = None
    dropped: int | None = None


@dataclass(frozen=True)
class PendingFrame:
    place: Place
    load: Callable[[], Array]  # the costly part, safe to call from any thread; raises InputError


class Source:
    """One still, one video or one folder. Opening it lists the files, and reads none."""

    def __init__(self, location: str | os.PathLike[str] | Address) -> None:
        address = location if isinstance(location, Address) else parse_address(location)
        self.name, target = address.name, address.target
        if address.kind != "path":
            raise InputError(f"{self.name} is a live source, and this needs files")
        if not os.path.exists(target):  # noqa: PTH110 (never raises)
            raise InputError(f"the source '{redacted(target)}' doesn't exist")
        self.files = _media_files(target) if Path(target).is_dir() else [target]
        if not self.files:
            raise InputError(f"the folder {self.name} holds no pictures or videos")

    def frame_count(self) -> int | None:
        """None if a video doesn't state its length."""
        videos = [Path(file) for file in self.files if is_video(file)]
        if not videos:
            return len(self.files)
        from acclimate.runtime.video import count_frames

        counts = [count_frames(video) or 0 for video in videos]
        return len(self.files) - len(videos) + sum(counts) if all(counts) else None

    def frames(self, preprocessing: Preprocessing) -> Iterator[PendingFrame]:
        loaders = (item for file in self.files for item in _loaders(file, preprocessing))
        for index, (file, time, load) in enumerate(loaders):
            yield PendingFrame(Place(self.name, index, file, time), load)


def _loaders(
    file: str, preprocessing: Preprocessing
) -> Iterator[tuple[str, float | None, Callable[[], Array]]]:
    if not is_video(file):
        yield file, None, partial(read_still, Path(file), preprocessing)
        return
    # FFmpeg takes a while to import, and stills don't need it.
    from acclimate.runtime.video import prepare_frame, read_video

    for time, frame in read_video(Path(file)):
        yield file, time, partial(prepare_frame, frame, preprocessing)


def is_media(file: str) -> bool:
    return _suffix(file) in STILL_SUFFIXES or is_video(file)


def is_video(file: str) -> bool:
    return _suffix(file) in VIDEO_SUFFIXES


def _suffix(file: str) -> str:
    return os.path.splitext(file)[1].lower()  # noqa: PTH122 (several times quicker)


def _media_files(root: str) -> list[str]:
    """In natural name order, subfolders included, hidden files and other kinds left out."""
    name_order = natsort.natsort_keygen(lambda name: name.casefold().rsplit(".", 1))

    def walk(folder: str, ancestors: frozenset[Path]) -> Iterator[str]:
        if (real := Path(folder).resolve()) in ancestors:
            return  # a link back up the tree
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: (name_order(entry.name), entry.name))
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk(entry.path, ancestors | {real})
            elif is_media(entry.name):
                yield entry.path

    try:
        return list(walk(root, frozenset()))
    except OSError as error:
        raise InputError(f"can't list {error.filename}: {first_line(error)}") from error
