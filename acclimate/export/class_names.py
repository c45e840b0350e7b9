"""The user's list of class names."""

import os
from pathlib import Path

import msgspec

from acclimate.errors import InputError, first_line
from acclimate.files import read_lines, read_list


def read_class_names(file: str | os.PathLike[str]) -> tuple[str, ...]:
    """One name a line in class order, or a JSON list of names in a .json file."""
    path = Path(file)
    if path.suffix.lower() != ".json":
        return tuple(read_lines(path, "class names"))
    try:
        return msgspec.json.decode(read_list(path, "class names"), type=tuple[str, ...])
    except msgspec.DecodeError as error:
        raise InputError(f"can't read class names from {path}: {first_line(error)}") from error
