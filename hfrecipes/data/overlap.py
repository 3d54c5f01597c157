"""Finds rows that are the same or nearly so: within a table, between tables, or as a whole."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hfrecipes.data.duplicates import near_duplicates
from hfrecipes.data.messages import Turns
from hfrecipes.data.spec import PROMPT_COLUMNS, Data
from hfrecipes.data.table import Table


def source_column(columns: Sequence[str], spec: Data) -> str | None:
    """The column whose near-duplicates stay on one side of a split. Keywords, facts and `group_by` have none."""
    if spec.group_by:
        return None
    if spec.prompt and spec.columns.keys() & PROMPT_COLUMNS:
        return "prompt"
    first = next(name for name in spec.columns if name in columns)
    return first if _is_prose(first, spec) else None


def _is_prose(column: str, spec: Data) -> bool:
    kind = spec.columns.get(column, str)
    return spec.unit == "poem" if kind is list else kind not in (dict, object)


def prose(cell: Any) -> str:
    """A text, a poem's lines or a conversation's turns as one text."""
    if not isinstance(cell, list):
        return cell or ""
    return "\n".join(each if isinstance(each, str) else each["content"] for each in cell if not _is_system(each))


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn["role"] == "system"


def cells_of(table: Table, column: str) -> Iterable[Any]:
    at_once = 32 if table.running_text else 1000  # A document may have a megabyte.
    for batch in table.rows.select_columns(column).with_format("arrow").iter(at_once):
        yield from batch.column(0).to_pylist()


def row_keys(tables: Sequence[Table], spec: Data) -> NDArray[np.int64]:
    """A number for each row, which near-duplicates share. A text under another label or title is no new text."""
    names, answers = (*spec.required, "text_pair", "prompt"), ("label", *spec.annotations)
    count, keys = sum(len(table.rows) for table in tables), []
    for name in dict.fromkeys(names):
        if name in answers or not all(name in table.rows.column_names for table in tables):
            continue
        cells = itertools.chain(*(cells_of(table, name) for table in tables))
        if _is_prose(name, spec):
            keys.append(near_duplicates(map(prose, cells), count))
        else:
            keys.append(np.fromiter((hash(" ".join(str(cell).casefold().split())) for cell in cells), np.int64, count))
    return _joint(keys) if keys else np.arange(count)


def _joint(keys: Sequence[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Equal where all of the keys are."""
    joint = np.zeros(len(keys[0]), np.int64)
    for each in keys:
        joint = np.unique(joint * len(joint) + np.unique(each, return_inverse=True)[1], return_inverse=True)[1]
    return joint


def leaked_rows(seen: Sequence[Table], scored: Table, spec: Data) -> NDArray[np.bool_]:
    """Which of the scored rows the others have too, or nearly.

    A conversation is leaked with its last exchange, which gives the verdict, or with most of them.
    """
    if exchanges := leaked_exchanges(seen, scored, spec):
        return np.array([any(row[-1:]) or sum(row) > len(row) / 2 for row in exchanges])
    own, others = np.split(row_keys([scored, *seen], spec), [len(scored.rows)])
    return np.isin(own, others)


def leaked_exchanges(seen: Sequence[Table], scored: Table, spec: Data) -> list[list[bool]]:
    """For each scored conversation, which of its exchanges the others have too, or nearly. Empty for other data."""
    column = next((name for name, kind in spec.columns.items() if kind == list[dict]), None)
    if column is None or not all(column in table.rows.column_names for table in (scored, *seen)):
        return []

    def conversations(tables: Sequence[Table]) -> Iterable[list[tuple[str, str]]]:
        return (_exchanges(turns) for table in tables for turns in cells_of(table, column))

    lengths = [len(each) for each in conversations([scored])]
    count = sum(lengths) + sum(map(len, conversations(seen)))
    if not count:
        return []
    sides = [
        near_duplicates((exchange[side] for each in conversations([scored, *seen]) for exchange in each), count)
        for side in range(2)
    ]
    own, others = np.split(_joint(sides), [sum(lengths)])
    return [row.tolist() for row in np.split(np.isin(own, others), np.cumsum(lengths)[:-1])]


def _exchanges(turns: Turns | None) -> list[tuple[str, str]]:
    """Each learned reply with the turn before it."""
    pairs = itertools.pairwise(turns or ())
    return [(asked["content"], reply["content"]) for asked, reply in pairs if reply["role"] == "assistant"]


def content_fingerprint(table: Table) -> str:
    """The same for the same rows in the same order, whatever file or settings they came by."""
    digest = hashlib.sha256()
    for row in table.rows:
        cells = {
            name: value
            for name, value in row.items()
            if value is not None and not name.startswith("_") and name != "prompt"
        }
        digest.update(json.dumps(cells, sort_keys=True).encode())
    return digest.hexdigest()[:32]
