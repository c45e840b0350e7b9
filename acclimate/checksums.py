"""Digests that say whether earlier work can be used again."""

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

# Those that decode, corrupt or classify a frame.
_LIBRARIES = ("av", "numpy", "pillow", "scipy", "timm", "torch", "torchvision")


def file_digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


@cache
def code_digest() -> str:
    """Of this package's source and its libraries' versions. A release number outlasts a change."""
    sources = map(file_digest, sorted(Path(__file__).parent.rglob("*.py")))
    versions = (found.version for n in _LIBRARIES for found in metadata.distributions(name=n))
    return hashlib.sha256(" ".join((*sources, *versions)).encode()).hexdigest()[:16]
