"""How a run over files goes on from the lines that an interrupted one left."""

import hashlib
import json
import os
import secrets
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from acclimate.checksums import code_digest
from acclimate.errors import InputError
from acclimate.runtime.sources.streams import Stream


def job_key(streams: list[Stream], settings: object) -> str:
    """Equal for two runs only if their code, `settings`, sources, regions and files are."""
    regions = list(dict.fromkeys(stream.regions for stream in streams))
    digest = hashlib.sha256(ascii((code_digest(), settings, regions)).encode())
    try:
        for source in (source for stream in streams for source in stream.sources):
            for file in source.files:
                digest.update(ascii((source.name, file, _version(file))).encode())
    except InputError:  # they are another machine's, so nothing says that they are unchanged
        return secrets.token_hex(8)
    return digest.hexdigest()[:16]


def _version(file: str) -> tuple[int, ...] | None:
    """Reading hours of video would hold up the start. No write keeps the time of change."""
    try:
        status = os.stat(file)  # noqa: PTH116 (several times quicker)
    except OSError:  # the run gives it an error line
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass
class EarlierLines:
    count: int = 0  # of lines
    readable: int = 0
    # For each source's name, the frames that were done each time that it was named.
    passes: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def skipped(self, streams: list[Stream]) -> list[Stream]:
        """The streams, without the frames that have their lines."""
        left = {name: deque(counts) for name, counts in self.passes.items()}
        return [
            replace(s, done=sum(left[a.name].popleft() for a in s.addresses if left.get(a.name)))
            for s in streams
        ]


def read_earlier_lines(file: BinaryIO, lines_per_frame: int) -> EarlierLines:
    """It cuts the file after the last frame whose lines are all there, as after a kill."""
    earlier, end = EarlierLines(), file.seek(0)
    while records := _read_frame(file, lines_per_frame):
        passes = earlier.passes[records[0]["source"]]
        if records[0]["frame"] == 0 or not passes:
            passes.append(0)
        passes[-1] += 1
        earlier.count += len(records)
        earlier.readable += sum("error" not in record for record in records)
        end = file.tell()
    file.truncate(file.seek(end))
    return earlier


def _read_frame(file: BinaryIO, count: int) -> list[dict[str, Any]] | None:
    lines = [file.readline() for _ in range(count)]
    try:
        return [json.loads(line) for line in lines] if lines[-1].endswith(b"\n") else None
    except ValueError:
        return None
