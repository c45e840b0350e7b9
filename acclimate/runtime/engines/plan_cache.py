"""Build products on disk. A changed key or a damaged file reads as a miss."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock

from acclimate.files import cache_errors, cache_folder, replace_file

_log = logging.getLogger(__name__)
_DIGEST_BYTES = 32


class CacheEntry:
    def __init__(self, kind: str, *key: str | bytes) -> None:
        parts = (part.encode() if isinstance(part, str) else part for part in key)
        name = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts))
        self.path = cache_folder("tensorrt") / f"{name.hexdigest()}.{kind}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """For building, so that runs which start together build once."""
        with cache_errors(), FileLock(f"{self.path}.lock"):
            yield

    def read(self) -> bytes | None:
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return None
        digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(payload).digest() == digest:
            return payload
        _log.warning("%s is damaged, and will be made again", self.path)
        return None

    def write(self, payload: bytes) -> None:
        with cache_errors():
            replace_file(self.path, hashlib.sha256(payload).digest() + payload)

    def discard(self) -> None:
        with cache_errors():
            self.path.unlink(missing_ok=True)
