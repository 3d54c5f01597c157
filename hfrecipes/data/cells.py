"""Turns the user's cells into a row of the recipe's columns, with its prompt and its group."""

import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from hfrecipes.data.columns import (
    account_for_columns,
    find_column,
    matched_columns,
    missing_columns,
    name_key,
    usual_names,
)
from hfrecipes.data.conversations import UNLEARNED, read_messages, role_of
from hfrecipes.data.labels import LabelReader
from hfrecipes.data.layouts import laid_out, nearest_layout
from hfrecipes.data.plain import LongText
from hfrecipes.data.records import (
    Part,
    Request,
    TrainedColumns,
    Unusable,
    as_text,
    as_written,
    first_fault,
    is_empty,
    listing,
    read_object,
    sheet_fault,
    text_cell,
    written_list,
)
from hfrecipes.data.spec import PROMPT_COLUMNS, TEXT_OR_TURNS, Row
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError

Facts = list[list[str]]
"""As a table stores them: pairs of a name and a value. A mapper gets a dict."""

_BRACKETED = re.compile(r"\s?([^\[\],]{1,200})\[([^\[\]]*)\]\s*(?:,|$)")

_MARK = re.compile(r"[,，、;；\n]")
# The comma in "1,000 ml" belongs to the number.
_AT_MARKS = re.compile(r"[，、;；\n]|(?<!\d),|,(?!\d{3}(?!\d))")
_LINES = ("lines", "verses", "lyrics", "paragraphs", "sentences")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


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
    if fault := first_fault(sheet_fault(name, value) for name, value in cells.items()):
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


def group_of(value: Any) -> str:
    """A value up to case and spacing, and a list up to order. A long one is replaced by its digest."""
    if isinstance(value, LongText):
        digest = hashlib.sha256()
        for chunk in value.file.chunks():
            digest.update(chunk.encode())
        return digest.hexdigest()[:32]
    items = value if isinstance(value, list | tuple) else [value]
    key = "\n".join(sorted({" ".join(unicodedata.normalize("NFC", as_text(i)).casefold().split()) for i in items}))
    return key if len(key) <= 100 else hashlib.sha256(key.encode("utf-8", "replace")).hexdigest()[:32]


class RowMaker:
    """Makes rows from the records of one part, in whatever layout it is."""

    def __init__(self, part: Part, request: Request) -> None:
        self.part = part = laid_out(part, request)
        self._request, self._spec, uses = request, request.spec, dict(part.uses)
        self._filled = [name for name in request.needed if not (name == "label" and request.reading.keeps_unlabelled)]
        self.columns = matched_columns(part, request)
        if missing := missing_columns(part, request, self.columns):
            raise UserError(missing + nearest_layout(part, request))
        facts, taken = self._spec.facts, [*self.columns.values(), *itertools.chain(*uses.values())]
        self._facts = fact_columns(part, request, taken) if facts and facts not in self.columns else []
        uses = uses | ({facts: self._facts} if facts and self._facts else {})
        self.present = {*self.columns, *(name for name in uses if uses[name])}
        self._labels = LabelReader(part, self.columns.get("label", ""), request)
        self._splitters = {
            name: self._find_splitter(name, theirs)
            for name, theirs in self.columns.items()
            if self._spec.columns[name] is list
        }
        fields = [match[1] for match in _FIELD.finditer(self._spec.prompt or "") if match[1] is not None]
        self._fields = {field: self._find(field.strip(), f"{{{field}}} in data.prompt") for field in fields}
        group_by = None if request.for_inputs else self._spec.group_by
        self._group_by = self._find(group_by, "data.group_by") if group_by else None
        uses = uses | {name: [theirs] for name, theirs in self.columns.items()}
        uses |= {
            "data.prompt": list(self._fields.values()),
            "data.group_by": [self._group_by] if self._group_by else [],
        }
        account_for_columns(part, request, {name: columns for name, columns in uses.items() if columns})

    def row(self, cells: Row) -> Row:
        row = {name: self._value(name, cells.get(theirs)) for name, theirs in self.columns.items()}
        if self._spec.facts and self._facts:
            row[self._spec.facts] = gathered({column: cells.get(column) for column in self._facts})
        for make in self.part.makers:
            row |= make(cells)
        if self._spec.prompt:

            def fill(match: re.Match[str]) -> str:
                if match[1] is None:
                    return match[0][0]
                return as_text(self._get(self._fields[match[1]], row, cells)).strip()

            faults = (sheet_fault(column, cells.get(column)) for column in self._fields.values())
            fault = first_fault(faults) if self._request.has(Since.SHOWN_CELLS) else None
            row["prompt"] = fault or _FIELD.sub(fill, self._spec.prompt)
        return row

    def count_turns(self, row: Row) -> None:
        for turns in (row[name] for name, kind in self._spec.columns.items() if kind == list[dict] and row.get(name)):
            roles = list(map(role_of, turns))
            replies = [at for at, role in enumerate(roles) if role in ("assistant", UNLEARNED)]
            unlearned = self._request.unlearned
            unlearned["turn", "marked with the weight 0"] += roles.count(UNLEARNED)
            unlearned["turn", "the assistant speaks first, with nothing to prompt it"] += roles[0] == "assistant"
            unlearned["turn", "no reply follows"] += len(roles) - 1 - replies[-1] if replies else 0

    def problem(self, row: Row) -> str | None:
        if fault := first_fault(row.values()):
            return fault.reason
        return next((f"{name} is empty" for name in self._filled if row.get(name) is None), None)

    def group(self, row: Row, cells: Mapping[str, Any]) -> str:
        value = self._get(self._group_by, row, cells) if self._group_by else None
        if is_empty(value) and self._spec.columns.keys() & PROMPT_COLUMNS:
            value = row.get("prompt")
        if is_empty(value):
            value = next(row[name] for name in self._spec.columns if row.get(name) is not None)
        return group_of(value)

    def _get(self, column: str, row: Row, cells: Mapping[str, Any]) -> Any:
        """A column that the recipe reads is taken as the recipe sees it, so its keywords are already split."""
        return next((row[name] for name, theirs in self.columns.items() if theirs == column), cells.get(column))

    def _find(self, wanted: str, setting: str) -> str:
        column = find_column(wanted, self.part.columns)
        if column is not None:
            return column
        for name, theirs in self.columns.items():
            if name_key(wanted) in (name_key(name), name_key(self._spec.names.get(name, name))):
                return theirs
            if self._request.for_inputs and name_key(wanted) in usual_names(name, self._spec):
                return theirs
        fix = " Give the inputs as a table that has it, with --data." if self._request.for_inputs else ""
        raise UserError(
            f"{self.part.name} has no column {wanted!r} for {setting}. "
            f"Its columns are: {listing(self.part.columns)}.{fix}"
        )

    def _find_splitter(self, name: str, theirs: str) -> re.Pattern[str]:
        if self._spec.list_separator:
            return re.compile(re.escape(self._spec.list_separator))
        if self._spec.unit == "poem":
            return re.compile("\n")
        lists, has_bars, has_spaces = 0, False, False
        for record in self.part.records():
            value = written_list(record.cells.get(theirs))
            if isinstance(value, str):
                if _MARK.search(value):
                    return _AT_MARKS
                has_bars |= "|" in value
                has_spaces |= len(value.split()) > 1
            lists += isinstance(value, list)
            if lists > 100 and not (has_bars or has_spaces):
                return _AT_MARKS
        if has_bars or has_spaces:
            self._request.tell(
                f"{self.part.name}: {name} has no commas, so it is split at {'|' if has_bars else 'spaces'}. "
                "To keep each whole, set data.list_separator=comma."
            )
        return re.compile(r"\|" if has_bars else r"\s+")

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, LongText):
            return value
        if self._request.has(Since.SHOWN_CELLS) and (fault := sheet_fault(name, value)):
            return fault
        is_verse = self._spec.unit == "poem" and name in self._spec.required
        if is_verse or name in self._splitters:
            value = written_list(value)
        if self._spec.columns[name] is object:
            is_one_text = name == "negatives" and isinstance(written_list(value), str) and not is_empty(value)
            return read_object(name, [value] if is_one_text else value)
        if name != "label" and self._spec.columns[name] in (str, list) and not isinstance(value, str):
            is_lines = is_verse or name in self._splitters or name_key(self.columns[name]) in _LINES
            items = value if is_lines and isinstance(value, list | tuple) else [value]
            if fault := first_fault(text_cell(self.columns[name], item, self._request) for item in items):
                return fault
        if name == "text" and self._spec.annotations:
            return as_written(value) if self._request.for_inputs or not is_empty(value) else None
        if is_empty(value):
            return None
        if self._spec.columns[name] is dict:
            facts = read_facts(value)
            return (isinstance(facts, list) and misnamed(facts, self._request.trained)) or facts
        if self._spec.columns[name] == list[dict]:
            return read_messages(value, self._request, text_role="user" if self._request.for_inputs else None)
        if self._spec.columns[name] == TEXT_OR_TURNS:
            return read_messages(
                value, self._request, text_role="user" if name in self._spec.input_columns else "assistant"
            )
        if name in self._splitters:
            items = value if isinstance(value, list | tuple) else self._splitters[name].split(as_text(value))
            texts = (as_text(item) for item in items if not is_empty(item))
            return [text.rstrip() if is_verse else text.strip() for text in texts] or None
        if is_verse:
            return "\n".join(line.rstrip() for line in as_text(value, "\n").split("\n")).strip("\n")
        if self._spec.is_running_text:
            return as_text(value, "\n")
        if name == "label" and not self._request.for_inputs:
            return self._labels.read(value)
        return as_text(value, "\n" if name == "text" else ", ").strip()


def with_maker(part: Part, request: Request) -> tuple[Part, RowMaker | None]:
    """The records to make rows from, and what makes them. A part with no columns has only broken ones."""
    maker = RowMaker(part, request) if part.columns else None
    return maker.part if maker else part, maker
