"""Stills, videos and folders of them, as frames in order."""

import logging
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import natsort

from acclimate.bundle.manifest import Preprocessing
from acclimate.errors import InputError, first_line
from acclimate.graph.structure import Array
from acclimate.redaction import redacted
from acclimate.runtime.sources.addresses import Address, parse_address
from acclimate.runtime.sources.crops import load_still
from acclimate.runtime.sources.regions import Regions

# HEIC is listed so that such photos are reported as unreadable, not passed over.
STILL_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
VIDEO_SUFFIXES = {
    *(".264", ".265", ".3g2", ".3gp", ".asf", ".av1", ".avc", ".avi", ".dav", ".divx", ".dv"),
    *(".f4v", ".flv", ".h264", ".h265", ".hevc", ".ivf", ".m1v", ".m2t", ".m2ts", ".m2v", ".m4v"),
    *(".mj2", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut"),
    *(".obu", ".ogv", ".qt", ".rm", ".rmvb", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
}
_MOST_ENDINGS_SHOWN = 10

_name_order = natsort.natsort_keygen(lambda name: name.casefold().rsplit(".", 1))
_log = logging.getLogger(__name__)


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
    regions: Regions | None = None  # if any, `load` gives a stack of their crops


class Source:
    """One still, one video or one folder. Opening it lists the files, and reads none."""

    def __init__(self, location: str | os.PathLike[str] | Address) -> None:
        address = location if isinstance(location, Address) else parse_address(location)
        self.name, target = address.name, address.target
        if address.kind != "path":
            raise InputError(f"{self.name} is a live source, and this needs files")
        self._unlisted: dict[str, OSError] = {}
        self._skipped: Counter[str] = Counter()
        try:
            is_folder = stat.S_ISDIR(os.stat(target).st_mode)  # noqa: PTH116 ('' is not '.')
            self.files = list(self._walk(target, frozenset())) if is_folder else [target]
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise InputError(f"the source '{redacted(target)}' doesn't exist") from None
        except OSError as error:
            raise InputError(f"can't read '{redacted(target)}': {first_line(error)}") from None
        if not self.files:
            others = f", only {self._describe_skipped()}" if self._skipped else ""
            raise InputError(f"the folder {self.name} holds no pictures or videos{others}")

    def frame_count(self) -> int | None:
        """None if a video doesn't state its length."""
        videos = [Path(file) for file in self.files if is_video(file)]
        if not videos:
            return len(self.files)
        from acclimate.runtime.sources.video import count_frames

        counts = [count_frames(video) or 0 for video in videos]
        return len(self.files) - len(videos) + sum(counts) if all(counts) else None

    def frames(
        self, preprocessing: Preprocessing, regions: Regions | None = None
    ) -> Iterator[PendingFrame]:
        """The same files give the same sequence. A still is not opened until it is loaded."""
        if self._skipped:
            _log.warning("%s: passed over %s", self.name, self._describe_skipped())
            self._skipped.clear()
        loaders = (
            item for file in self.files for item in self._loaders(file, preprocessing, regions)
        )
        for index, (file, time, load) in enumerate(loaders):
            yield PendingFrame(Place(self.name, index, file, time), load, regions)

    def _loaders(
        self, file: str, preprocessing: Preprocessing, regions: Regions | None
    ) -> Iterator[tuple[str, float | None, Callable[[], Array]]]:
        if file in self._unlisted:
            yield file, None, partial(_fail, self._unlisted[file])
        elif not is_video(file):
            yield file, None, partial(load_still, Path(file), preprocessing, regions)
        else:
            # FFmpeg takes a while to import, and stills don't need it.
            from acclimate.runtime.sources.video import read_video
            from acclimate.runtime.sources.video_frames import prepare_frame

            for time, frame in read_video(Path(file)):
                yield file, time, partial(prepare_frame, frame, preprocessing, regions)

    def _walk(self, folder: str, ancestors: frozenset[Path]) -> Iterator[str]:
        """In natural name order. A link or subfolder that can't be followed counts as a file."""
        if (real := Path(folder).resolve()) in ancestors:
            return  # a link back up the tree
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: (_name_order(entry.name), entry.name))
        for entry in entries:
            if entry.name.startswith("."):
                continue
            try:
                if entry.is_symlink():
                    entry.stat()  # a broken one may stand for a whole folder
                if entry.is_dir():
                    yield from self._walk(entry.path, ancestors | {real})
                elif is_media(entry.name):
                    yield entry.path
                else:
                    self._skipped[_suffix(entry.name) or "with no ending"] += 1
            except OSError as error:
                self._unlisted[entry.path] = error
                yield entry.path

    def _describe_skipped(self) -> str:
        commonest = self._skipped.most_common(_MOST_ENDINGS_SHOWN)
        endings = ", ".join(f"{count:,} {ending}" for ending, count in commonest)
        total, more = self._skipped.total(), ", ..." if len(self._skipped) > len(commonest) else ""
        return f"{total:,} other file{'s' if total > 1 else ''} ({endings}{more})"


def is_media(file: str) -> bool:
    return _suffix(file) in STILL_SUFFIXES or is_video(file)


def is_video(file: str) -> bool:
    return _suffix(file) in VIDEO_SUFFIXES


def _suffix(file: str) -> str:
    return os.path.splitext(file)[1].lower()  # noqa: PTH122 (several times quicker)


def _fail(error: OSError) -> Array:
    raise InputError(f"can't open the link or folder: {first_line(error)}")
