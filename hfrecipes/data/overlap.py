"""Finds rows that are the same: within a table, between two, or as a whole."""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

from hfrecipes.data.spec import Data
from hfrecipes.data.table import Table


def row_keys(table: Table, spec: Data) -> NDArray[np.int64]:
    """A number for each row, within this process. A text under another label, title or keywords is no new text."""
    names = (*spec.required, "text_pair", "prompt")
    columns = [name for name in dict.fromkeys(names) if name in table.rows.column_names and name != "label"]
    texts = (
        [" ".join(str(value).casefold().split()) for value in row.values()]
        for row in table.rows.select_columns(columns)
    )
    return np.fromiter((hash(tuple(each)) for each in texts), np.int64, len(table.rows))


def leaked_rows(train: Table, scored: Table, spec: Data) -> NDArray[np.bool_]:
    """Which of the scored rows are also training rows."""
    return np.isin(row_keys(scored, spec), row_keys(train, spec))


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
