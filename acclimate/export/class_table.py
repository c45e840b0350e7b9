"""Puts class names in order, from a table that may have a header and a column of indices."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from acclimate.errors import InputError

# Column titles, in lower case and without separators. Earlier ones win.
NAME_TITLES = (
    *("name", "names", "classname", "classnames", "labelname", "categoryname", "displayname"),
    *("label", "labels", "class", "classes", "category", "categories", "description"),
)
INDEX_TITLES = (
    *("index", "idx", "id", "classindex", "classidx", "classid", "labelindex", "labelid"),
    *("categoryid", "number", "no", "nr"),
)
_AS_JSON = 'To keep numbers or commas in the names, use a JSON list: ["1 car", "2 bikes"]'

_WORDNET_ID = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class Row:
    cells: Sequence[Any]
    place: str  # for messages: "line 3"

    def __getitem__(self, column: int) -> Any:
        return self.cells[column] if column < len(self.cells) else ""


def as_index(cell: Any) -> int | None:
    number = re.fullmatch(r"(-?\d{1,9})(?:\.0+)?", str(cell))
    return int(number[1]) if number else None


def as_name(cell: Any, place: str) -> str:
    if not isinstance(cell, str | int | float) or not str(cell).strip():
        raise InputError(f"{place} has {cell!r:.60} where a name belongs: give each class one name")
    return str(cell)


def title(cell: Any) -> str:
    return re.sub(r"[\W_]", "", str(cell)).lower()


def names_in_table(
    rows: Sequence[Row], header: Sequence[Any] = (), *, needs_indices: bool = False
) -> list[str]:
    width = max((len(row.cells) for row in rows), default=0)
    titles = {
        column: title(heading)
        for column, heading in enumerate([*header, *[""] * (width - len(header))])
        if title(heading) in NAME_TITLES or any(row[column] != "" for row in rows)
    }
    if not rows or not titles:
        return []
    readings = {
        tuple(_names(rows, column, {c: t for c, t in titles.items() if c != column}))
        for column in _index_columns(rows, titles)
    }
    if len(readings) > 1:
        raise InputError(
            f"more than one column could be the indices, as in {rows[0].place}: "
            "keep one, and title the columns index and name"
        )
    if not readings and needs_indices:
        raise InputError(
            f"{rows[0].place} has no class index: map indices to names or names to indices, "
            "or list the names in class order"
        )
    return list(readings.pop()) if readings else _names(rows, None, titles)


def _index_columns(rows: Sequence[Row], titles: dict[int, str]) -> list[int]:
    """The columns of whole numbers that are likeliest to be the indices."""

    def likelihood(column: int) -> tuple[bool, ...]:
        indices = {as_index(row[column]) for row in rows}
        from_zero, from_one = (indices == {*range(n, n + len(rows))} for n in (0, 1))
        # In ImageFolder's {"1": 0, "10": 1}, the names are text and the indices are not.
        typed = all(isinstance(row[column], int) for row in rows)
        titled = titles[column] in INDEX_TITLES
        return titled, titles[column] in NAME_TITLES, from_zero or from_one, from_zero, typed

    ranks = {
        column: likelihood(column)
        for column, heading in titles.items()
        if len(titles) > 1 and "name" not in heading and _is_numeric(rows, column)
    }
    return [column for column, rank in ranks.items() if rank == max(ranks.values())]


def _is_numeric(rows: Sequence[Row], column: int) -> bool:
    return 2 * sum(as_index(row[column]) is not None for row in rows) > len(rows)


def _names(rows: Sequence[Row], index_column: int | None, titles: dict[int, str]) -> list[str]:
    titled = [column for name in NAME_TITLES for column in titles if titles[column] == name]
    columns = titled or list(titles)
    words = [
        column
        for column in columns
        if not _is_numeric(rows, column) and not _WORDNET_ID.fullmatch(str(rows[0][column]))
    ]
    columns = words or columns
    if len(columns) > 1 and not titled:
        row = next((row for row in rows if row[columns[1]] != ""), rows[0])
        raise InputError(
            f"{row.place} has more than one name: title the right column name, "
            "or put a name that has commas in quotes"
        )
    ordered = rows if index_column is None else _in_index_order(rows, index_column)
    return [as_name(row[columns[0]], row.place) for row in ordered]


def _in_index_order(rows: Sequence[Row], column: int) -> list[Row]:
    fix = f"Number the classes from 0 or from 1, each once. {_AS_JSON}"
    by_index: dict[int, Row] = {}
    for row in rows:
        if (index := as_index(row[column])) is None or index < 0:
            raise InputError(f"{row.place} has {row[column]!r:.60} where an index belongs. {fix}")
        if index in by_index:
            raise InputError(
                f"{row.place} repeats the index {index} of {by_index[index].place}. {fix}"
            )
        by_index[index] = row
    for expected, index in enumerate(sorted(by_index), start=int(min(by_index) == 1)):
        if index != expected:
            raise InputError(
                f"{by_index[index].place} has the index {index}, and none has {expected}. {fix}"
            )
    return [by_index[index] for index in sorted(by_index)]
