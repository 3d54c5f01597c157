"""A `dict` column: the user's other columns, each as a fact with its name."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hfrecipes.data.columns import find_column, name_key
from hfrecipes.data.records import Part, Request, TrainedColumns, Unusable, listing
from hfrecipes.data.values import as_text, is_empty, sheet_fault
from hfrecipes.errors import UserError

Facts = list[list[str]]
"""As a table stores them: pairs of a name and a value. A mapper gets a dict."""

_BRACKETED = re.compile(r"\s?([^\[\],]{1,200})\[([^\[\]]*)\]\s*(?:,|$)")


def fact_columns(part: Part, request: Request, taken: Iterable[str]) -> list[str]:
    """Those of `data.inputs`, or else all that the recipe does not read otherwise."""
    wanted = [name for name in request.spec.inputs if name not in request.spec.columns]
    if not wanted or request.for_inputs:
        others = [column for column in part.columns if column not in set(taken)]
        if absent := _absent(request.trained.used or wanted, others):
            raise UserError(
                f"{part.name} lacks {_named(absent)}, which the model was trained with. "
                f"Its columns are: {listing(part.columns)}.\n"
                "Give a table (--data) or a dict that has each under that name, empty where there is no value."
            )
        if not others and request.spec.facts in request.spec.required:
            raise UserError(f"{part.name} has no columns of facts, only {listing(part.columns)}. Add one for each.")
        return others
    found = {name: find_column(name, part.columns) for name in wanted}
    if absent := [name for name, column in found.items() if column is None]:
        raise UserError(
            f"{part.name} has no column {absent[0]!r} (data.inputs). Its columns are: {listing(part.columns)}."
        )
    return list(filter(None, found.values()))


def misnamed(facts: Facts, trained: TrainedColumns) -> Unusable | None:
    """One cell of facts may leave some out. With a strange name as well, it has probably renamed one."""
    names = [name for name, _ in facts]
    absent, unknown = _absent(trained.used, names), _absent(names, [*trained.used, *trained.unused])
    if absent and unknown:
        return Unusable(f"the model was trained with {_named(absent)}, and not with {listing(unknown)}")
    return None


def _absent(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    keys = set(map(name_key, names))
    return [name for name in wanted if name_key(name) not in keys]


def _named(columns: Sequence[str]) -> str:
    return f"the column{'s' if len(columns) > 1 else ''} {listing(columns)}"


def gathered(cells: Mapping[str, Any]) -> Facts | Unusable | None:
    """Empty cells are left out."""
    if fault := next(filter(None, (sheet_fault(name, value) for name, value in cells.items())), None):
        return fault
    return [[name, " ".join(as_text(value).split())] for name, value in cells.items() if not is_empty(value)] or None


def read_facts(value: Any) -> Facts | Unusable | None:
    """One cell that has them all: an object, `name: Zizzi | area: riverside` or `name[Zizzi], area[riverside]`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, Mapping):
        return gathered(value)
    text = as_text(value).strip()
    pairs = _BRACKETED.findall(text) if text.endswith("]") and not _BRACKETED.sub("", text) else []
    pairs = pairs or [part.split(":", 1) for part in re.split(r"[|\n]", text) if part.strip()]
    if any(len(pair) != 2 for pair in pairs):
        return Unusable("the facts are not named, as in 'name: Zizzi | area: riverside'")
    return gathered({name.strip(): value for name, value in pairs})


def is_facts(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], list))


def written_facts(facts: Mapping[str, str] | Sequence[Any]) -> str:
    return " | ".join(f"{name}: {value}" for name, value in dict(facts).items())
