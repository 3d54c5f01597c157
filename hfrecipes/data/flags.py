"""Reads a table that has a column for each label, with a mark in the rows that have it."""

import itertools
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hfrecipes.data.columns import header_key, usual_names
from hfrecipes.data.labels import as_stored
from hfrecipes.data.records import Part, Request, Unusable
from hfrecipes.data.spec import Row
from hfrecipes.data.values import as_text

_FLAGS = dict.fromkeys(["1", "1.0", "true", "yes", "y", "x", "✓", "✔", "是"], True)
_FLAGS |= dict.fromkeys(["", "0", "0.0", "false", "no", "n", "-", "否"], False)
_ROWS_READ = 1000
_STRAY = 0.1
"""The share of a label's cells that may be something else. Their rows are dropped, and not the label."""


@dataclass(frozen=True)
class Flags:
    columns: list[str]

    @property
    def uses(self) -> dict[str, list[str]]:
        return {"label": self.columns}

    def read(self, cells: Mapping[str, Any]) -> Row:
        flags = {column: _flag(cells.get(column)) for column in self.columns}
        if unclear := [column for column, flag in flags.items() if flag is None]:
            return {"label": Unusable(f"{unclear[0]} is neither 1 nor 0")}
        return {"label": as_stored(column for column, flag in flags.items() if flag)}


def find_flags(part: Part, request: Request) -> Flags | None:
    """None unless the recipe wants a label, no column has one, and two or more hold only marks."""
    spec = request.spec
    if "label" not in request.needed or request.for_inputs or "label" in spec.names or part.plain:
        return None
    if {"label", *usual_names("label", spec)} & set(map(header_key, part.columns)) and spec.labels != "several":
        return None
    first = [record.cells for record in itertools.islice(part.records(), _ROWS_READ)]
    seen = {column: [_flag(cells.get(column)) for cells in first] for column in part.columns}
    unnamed = {f"column {number}" for number in range(1, len(part.columns) + 1)}
    columns = [
        column for column, flags in seen.items() if flags.count(None) <= _STRAY * len(first) and column not in unnamed
    ]
    return Flags(columns) if sum(True in seen[column] for column in columns) > 1 else None


def _flag(value: Any) -> bool | None:
    return _FLAGS.get(unicodedata.normalize("NFKC", as_text(value)[:10]).strip().lower())
