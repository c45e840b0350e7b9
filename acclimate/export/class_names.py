"""The user's class names in class order, from a Python value or a file."""

import json
import os
from collections.abc import Iterable, Mapping, MappingView, Set
from contextlib import suppress
from enum import Enum, EnumMeta
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from acclimate.errors import InputError, first_line
from acclimate.export.class_lines import names_in_lines
from acclimate.export.class_table import Row, as_index, as_name, names_in_table
from acclimate.files import read_list

ClassNames = Iterable[Any] | str | os.PathLike[str]

# Where Ultralytics, Hugging Face, torchvision, COCO and others keep them in a larger file.
_KEYS = (
    *("names", "class_names", "classes", "labels", "label_names", "categories"),
    *("id2label", "label2id", "idx_to_class", "class_to_idx"),
)


class _Entries(list[Row]):
    """A mapping's keys and values. Unlike a dict, it keeps a key that a file repeats."""


def ordered_class_names(given: ClassNames, class_count: int) -> tuple[str, ...]:
    source, read = "class_names", partial(_in_value, given)
    if isinstance(given, str | os.PathLike):
        path = Path(given)
        text = read_list(path, "class names")
        source, read = str(path), partial(_in_file, text, path.suffix.lower(), class_count)
    try:
        names = read()
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    if len(names) != class_count:
        raise InputError(
            f"{source}: got {len(names)} class names for {class_count} classes, beginning with "
            f"{names[:3]!r:.200}. Give one for each of the model's outputs"
        )
    return tuple(names)


def _in_file(text: str, suffix: str, class_count: int) -> list[str]:
    if not text.strip():
        raise InputError("it is empty")
    if suffix in (".json", ".yaml", ".yml"):
        document = _parse_json(text) if suffix == ".json" else _parse_yaml(text)
        if suffix == ".json" or not isinstance(document, str):
            return _in_value(document)
    elif text.lstrip().startswith(("[", "{")):
        # A printed list or dict, which YAML reads too; or else names in brackets.
        document = None
        with suppress(InputError):
            document = _parse_yaml(text.replace("\t", " "))
        if document:
            return _in_value(document)
    return names_in_lines(text, class_count, is_spreadsheet=suffix in (".csv", ".tsv"))


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_entries, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON: {first_line(error)}") from error


class _NamesLoader(yaml.BaseLoader):
    """Leaves on, no and 007 as they are written, where YAML's usual rules make values of them."""

    def construct_scalar(self, node: Any) -> Any:
        index = as_index(node.value)
        return index if not node.style and str(index) == node.value else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _Entries(
            Row(
                [self.construct_object(part) for part in pair],
                f"line {pair[0].start_mark.line + 1}",
            )
            for pair in node.value
        )


def _parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _NamesLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"it is not valid YAML: {' '.join(str(error).split()):.300}") from error


def _entries(pairs: Iterable[tuple[Any, Any]]) -> _Entries:
    return _Entries(Row((_plain(k), _plain(v)), f"the entry {k!r:.60}") for k, v in pairs)


def _plain(value: Any) -> Any:
    """Without the types of NumPy, PyTorch and enums."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name
    if isinstance(value, Mapping):
        return _entries(value.items())
    return value.decode() if isinstance(value, bytes) else value


def _in_value(value: Any) -> list[str]:
    if isinstance(value, EnumMeta):
        members: list[Enum] = list(value)
        if all(isinstance(member.value, int) for member in members):
            value = {member.name: member.value for member in members}
    value = _plain(value)
    if isinstance(value, _Entries):
        return _in_mapping(value)
    if isinstance(value, Set) and not isinstance(value, MappingView):
        raise InputError("a set has no order: pass a list, in the order of the model's outputs")
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise InputError(f"{value!r:.60} is neither a list of names nor a mapping")
    items = {f"item {number}": _plain(item) for number, item in enumerate(value, 1)}
    if items and all(isinstance(item, _Entries) for item in items.values()):
        return _in_records(items)
    if items and all(isinstance(item, list | tuple) for item in items.values()):
        return names_in_table([Row([*map(_plain, item)], place) for place, item in items.items()])
    return [as_name(item, place) for place, item in items.items()]


def _in_mapping(entries: _Entries) -> list[str]:
    nested = [row for row in entries if row[0] in _KEYS and isinstance(row[1], list | tuple)]
    if nested:
        first, *others = (_in_value(row[1]) for row in nested)
        for row, names in zip(nested[1:], others, strict=True):
            if names != first:
                raise InputError(f"{nested[0][0]} and {row[0]} name other classes: keep one")
        return first
    # Keras has {"0": ["n01440764", "tench"]}.
    rows = [
        Row((row[0], *row[1]), row.place) if type(row[1]) in (list, tuple) else row
        for row in entries
    ]
    return names_in_table(rows, needs_indices=True)


def _in_records(items: dict[str, _Entries]) -> list[str]:
    """[{"id": 0, "name": "free"}, ...], or YAML's "- 0: free"."""
    records = {place: {str(row[0]): row[1] for row in item} for place, item in items.items()}
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    if len(header) > 1 and all(len(item) == 1 for item in items.values()):
        return _in_mapping(_Entries(item[0] for item in items.values()))
    rows = [Row([record.get(key, "") for key in header], at) for at, record in records.items()]
    return names_in_table(rows, header)
