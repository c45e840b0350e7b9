"""How a run over files goes on from the lines that an interrupted one left."""

import hashlib
import json
import os
import secrets
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import BinaryIO

from acclimate.checksums import code_digest
from acclimate.errors import InputError
from acclimate.runtime.sources.streams import Stream


def job_key(streams: list[Stream], settings: object) -> str:
    """Equal for two runs only if their code, `settings`, sources and files are."""
    digest = hashlib.sha256(ascii((code_digest(), settings)).encode())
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
    count: int = 0
    readable: int = 0
    # For each source's name, the frames that were done each time that it was named.
    passes: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    def skipped(self, streams: list[Stream]) -> list[Stream]:
        """The streams, without the frames that have a line."""
        left = {name: deque(counts) for name, counts in self.passes.items()}
        return [
            replace(s, done=sum(left[a.name].popleft() for a in s.addresses if left.get(a.name)))
            for s in streams
        ]


def read_earlier_lines(file: BinaryIO) -> EarlierLines:
    """It cuts the file at the first line that isn't whole, as after a kill or a power cut."""
    earlier, end = EarlierLines(), file.seek(0)
    for line in file:
        try:
            record = json.loads(line)
        except ValueError:
            break
        if not line.endswith(b"\n"):
            break
        passes = earlier.passes[record["source"]]
        if record["frame"] == 0 or not passes:
            passes.append(0)
        passes[-1] += 1
        earlier.count += 1
        earlier.readable += "error" not in record
        end += len(line)
    file.truncate(file.seek(end))
    return earlier
