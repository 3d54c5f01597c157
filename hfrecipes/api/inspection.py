"""Describes a planned run's data, as the model will see it."""

import itertools
from dataclasses import dataclass

import numpy as np

from hfrecipes.api.plan import Plan
from hfrecipes.data.overlap import row_keys
from hfrecipes.data.spec import Row
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.dataset import preview_rows

SHOWN = 3
MAPPED = 5
LONGEST_FIELD = 2000
CUTS = 10


@dataclass(frozen=True)
class Inspection:
    name: str
    data: Json
    """As in `metrics.json`."""
    duplicates: int
    """Training rows that repeat an earlier one, or nearly."""
    tokens: dict[str, float]
    remarks: list[str]
    """What the objective has to say, such as the balance of labels."""
    examples: list[Row]
    """The file's first rows, after the mapper."""
    encoded: list[str]
    """The first training examples, with what is scored between ⟦ and ⟧."""
    cuts: list[str]
    """Where the first poems start."""


def inspect_data(plan: Plan) -> Inspection:
    train, recipe, table = plan.train, plan.recipe, plan.source.table
    keys, lengths = row_keys([train.table], recipe.data), np.array(train.stats.lengths)
    tokens = {
        "total": train.stats.tokens,
        "median": int(np.median(lengths)),
        "p95": int(np.percentile(lengths, 95, method="higher")),
        "longest": int(lengths.max()),
        "max_length": plan.task.encoder.window,
        "unknown_share": train.stats.unknown / train.stats.tokens,
    }
    first = list(itertools.islice(preview_rows(table, recipe, train.seed), CUTS))
    return Inspection(
        name=table.name,
        data=plan.data_counts(),
        duplicates=len(keys) - len(np.unique(keys)),
        tokens=tokens,
        remarks=plan.task.encoder.describe(train.mapped_rows()),
        examples=[_fields(row) for row in first[:MAPPED]],
        encoded=[plan.task.encoder.show(train[at]) for at in range(min(SHOWN, len(train)))],
        cuts=[_cut(row) for row in first] if recipe.data.unit == "poem" else [],
    )


def _fields(row: Row) -> Row:
    kept = {name: value for name, value in row.items() if not name.startswith("_")}
    return {name: value[:LONGEST_FIELD] if isinstance(value, str) else value for name, value in kept.items()}


def _cut(row: Row) -> str:
    lines = [line.strip() for line in row.get("lines") or row.get("text", "").splitlines() if line.strip()]
    title = row.get("title") or row.get("tune")
    opening = "".join(lines[:1])[:50]
    titled = f"{title}, " if title else ""
    return f'{row["_place"]}: {titled}{len(lines)} lines from "{opening}"'
