"""Class names from lines of text: a plain list, a numbered one, or a spreadsheet."""

import csv
import re
from collections.abc import Sequence

from acclimate.errors import InputError
from acclimate.export.class_table import (
    INDEX_TITLES,
    NAME_TITLES,
    Row,
    as_index,
    names_in_table,
    title,
)

_DELIMITERS = "\t;,|"
# "0: free", "1. free", "[0] free" and "free=0", but not "4:3" or "1.5 kg".
_MARKED = (
    r"[\[(]?(?P<index>-?\d+)(\s*[:=,;|)\]\t](?!\d+$)|\.\s|\s+[-–]\s)\s*(?P<name>.+)",
    r"(?!\d+:)(?P<name>.+?)\s*[:=,;|\t]\s*(?P<index>\d+)",
)
# These may as well be names with a number in them.
_SPACED = (r"(?P<index>\d+)\s+(?P<name>.+)", r"(?P<name>.+?)\s+(?P<index>\d+)")


def names_in_lines(text: str, class_count: int, *, is_spreadsheet: bool) -> list[str]:
    lines = {
        f"line {number}": line
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip(f" {_DELIMITERS}") and not line.startswith("# ")
    }
    if len(lines) == 1:
        lines = _split_line(next(iter(lines.values())), class_count) or lines
    tables = [_rows(lines, delimiter) for delimiter in _DELIMITERS]
    for rows in tables:
        if names := _table(rows, class_count, is_spreadsheet):
            return names
    if names := _numbered(lines, class_count):
        return names
    names = [line.strip() for line in lines.values()]
    if is_spreadsheet:  # one column, perhaps in quotes or with empty ones beside it
        for rows in tables:
            cells = [cell for row in rows for cell in row.cells if cell]
            if len(cells) == len(rows) and len("".join(cells)) < len("".join(names)):
                names = cells
    may_have_header = names and (is_spreadsheet or len(names) == class_count + 1)
    return names[1:] if may_have_header and title(names[0]) in NAME_TITLES else names


def _rows(lines: dict[str, str], delimiter: str) -> list[Row]:
    def cells(place: str) -> list[str]:
        try:
            return next(csv.reader([lines[place]], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{place} is no list of names: {error}") from error

    return [Row([cell.strip() for cell in cells(place)], place) for place in lines]


def _split_line(line: str, class_count: int) -> dict[str, str]:
    for delimiter in _DELIMITERS:
        (row,) = _rows({"the line": line}, delimiter)
        if len(names := list(filter(None, row.cells))) == class_count:
            return {f"item {number}": name for number, name in enumerate(names, 1)}
    return {}


def _table(rows: Sequence[Row], class_count: int, is_spreadsheet: bool) -> list[str]:
    """Commas also occur in names, so columns need a header or numbers to prove them."""
    for at, row in enumerate(rows):
        if _has_index(row):
            body = rows[at:]
            is_even = all(_has_index(r) and _width(r) == _width(row) for r in body)
            is_body = _is_body(sum(map(_has_index, body)), len(rows), class_count)
            return names_in_table(body) if is_body and (is_even or is_spreadsheet) else []
        titles = set(map(title, row.cells))
        if len(row.cells) > 1 and titles.intersection(NAME_TITLES):
            fits = len(rows) - at - 1 == class_count
            if fits or titles.intersection(INDEX_TITLES) or (is_spreadsheet and _width(row) > 1):
                return _under_header(row, rows[at + 1 :])
    return []


def _under_header(header: Row, rows: Sequence[Row]) -> list[str]:
    for row in rows:
        if any(row.cells[len(header.cells) :]):
            raise InputError(
                f"{row.place} has more columns than the header: put a name with commas in quotes"
            )
    return names_in_table(rows, header.cells)


def _width(row: Row) -> int:
    return sum(map(bool, row.cells))


def _has_index(row: Row) -> bool:
    return _width(row) > 1 and any(as_index(cell) is not None for cell in row.cells)


def _is_body(count: int, total: int, class_count: int) -> bool:
    """Whether so many lines are the list itself, and the others a title or a header."""
    return count == class_count or 2 * count > total


def _numbered(lines: dict[str, str], class_count: int) -> list[str]:
    for pattern in (*_MARKED, *_SPACED):
        matches = {place: re.fullmatch(pattern, line.strip()) for place, line in lines.items()}
        rows = [Row(m.group("index", "name"), place) for place, m in matches.items() if m]
        if not rows or not _is_body(len(rows), len(lines), class_count):
            continue
        places = list(lines)
        start = places.index(rows[0].place)
        unnumbered = [place for place in places[start:] if not matches[place]]
        if pattern in _SPACED:
            words = {title(word) for place in places[:start] for word in lines[place].split()}
            has_header = words.intersection(INDEX_TITLES) and words.intersection(NAME_TITLES)
            is_whole = len(rows) in (len(lines), class_count) or has_header
            if not is_whole or _are_quantities(rows):
                continue
        if unnumbered:
            raise InputError(f"{unnumbered[0]} has no index, and the other lines do: give it one")
        return names_in_table(rows, ("index", "name"))
    return []


def _are_quantities(rows: Sequence[Row]) -> bool:
    """As in "1 car", "2 cars" or "grade 1", "grade 2". A long list may repeat a name by chance."""
    units = {row[1].removesuffix("s") for row in rows}
    return len(units) < 0.9 * len(rows) or min(int(row[0]) for row in rows) > 1
