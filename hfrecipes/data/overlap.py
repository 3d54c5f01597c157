"""Finds rows that are the same: within a table, between two, or as a whole."""

import hashlib
import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from hfrecipes.data.messages import Turns
from hfrecipes.data.spec import Data
from hfrecipes.data.table import Table

NEARLY = 0.8
"""The share of their pairs of adjacent words that two exchanges have in common."""
_WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")


def row_keys(table: Table, spec: Data) -> NDArray[np.int64]:
    """A number for each row, within this process. A text under another label, title or keywords is no new text."""
    names, answers = (*spec.required, "text_pair", "prompt"), ("label", *spec.annotations)
    columns = [name for name in dict.fromkeys(names) if name in table.rows.column_names and name not in answers]
    texts = (
        [" ".join(str(value).casefold().split(maxsplit=100_000)) for value in row.values()]
        for row in table.rows.select_columns(columns)
    )
    return np.fromiter((hash(tuple(each)) for each in texts), np.int64, len(table.rows))


def leaked_rows(train: Table, scored: Table, spec: Data) -> NDArray[np.bool_]:
    """Which of the scored rows are also training rows, or have an exchange that one of those has."""
    leaked = np.isin(row_keys(scored, spec), row_keys(train, spec))
    return leaked | np.array([any(row) for row in leaked_exchanges(train, scored, spec)] or False)


def leaked_exchanges(train: Table, scored: Table, spec: Data) -> list[list[bool]]:
    """For each scored conversation, which of its exchanges training has too, or nearly. Empty for other data."""
    column = next((name for name, kind in spec.columns.items() if kind == list[dict]), None)
    if column not in train.rows.column_names or column not in scored.rows.column_names:
        return []
    rows = [list(_exchanges(turns)) for turns in scored.rows[column]]
    index: dict[int, set[frozenset[int]]] = defaultdict(set)
    for pairs in set(itertools.chain(*rows)):
        for key in _smallest(pairs):
            index[key].add(pairs)
    found: set[frozenset[int]] = set()
    for turns in train.rows[column]:
        for pairs in _exchanges(turns):
            candidates = set().union(*(index.get(key, ()) for key in _smallest(pairs))) - found
            found |= {each for each in candidates if len(each & pairs) >= NEARLY * len(each | pairs)}
    return [[pairs in found for pairs in row] for row in rows]


def _exchanges(turns: Turns | None) -> Iterator[frozenset[int]]:
    """Each learned reply with the turn before it, as its pairs of adjacent words."""
    for asked, reply in itertools.pairwise(turns or ()):
        if reply["role"] == "assistant":
            words = _WORD.findall(f"{asked['content'][:10_000]} {reply['content'][:10_000]}".casefold())
            yield frozenset(map(hash, itertools.pairwise(["", *words, ""])))


def _smallest(pairs: frozenset[int]) -> list[int]:
    """Two sets that are nearly the same share one of these."""
    return sorted(pairs)[: math.ceil((1 - NEARLY) * len(pairs)) + 1]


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
