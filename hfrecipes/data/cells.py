"""Turns the user's cells into a row of the recipe's columns, with its prompt and its group."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from hfrecipes.data.blanks import with_blanks_unlabelled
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
    Unusable,
    as_text,
    as_written,
    is_empty,
    listing,
    read_object,
    sheet_value,
    text_cell,
    written_list,
)
from hfrecipes.data.spec import PROMPT_COLUMNS, TEXT_OR_TURNS, Row
from hfrecipes.errors import UserError

_BRACKETED = re.compile(r"\s?([^\[\],]{1,200})\[([^\[\]]*)\]\s*(?:,|$)")

_MARK = re.compile(r"[,，、;；\n]")
# The comma in "1,000 ml" belongs to the number.
_AT_MARKS = re.compile(r"[，、;；\n]|(?<!\d),|,(?!\d{3}(?!\d))")
_LINES = ("lines", "verses", "lyrics", "paragraphs", "sentences")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def _fact_columns(part: Part, request: Request, taken: Iterable[str]) -> list[str]:
    """Those of `data.inputs`, or else all that the recipe does not read otherwise."""
    wanted = [name for name in request.spec.inputs if name not in request.spec.columns]
    if wanted and not request.for_inputs:
        if absent := [name for name in wanted if not find_column(name, part.columns)]:
            raise part.lacks(f"{absent[0]!r} (data.inputs)")
        return [find_column(name, part.columns) for name in wanted]
    others = [column for column in part.free if column not in taken]
    if absent := _absent(request.trained.used or wanted, others):
        raise UserError(
            f"{part.name} lacks {_named(absent)}, which the model was trained with. "
            f"Its columns are: {listing(part.columns)}.\n"
            "Give a table (--data) or a dict that has each under that name, empty where there is no value."
        )
    if not others and request.spec.facts in request.spec.required:
        raise UserError(f"{part.name} has no columns of facts, only {listing(part.columns)}. Add one for each.")
    return others


def _absent(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    keys = set(map(name_key, names))
    return [name for name in wanted if name_key(name) not in keys]


def _named(columns: Sequence[str]) -> str:
    return f"the column{'s' if len(columns) > 1 else ''} {listing(columns)}"


def _gathered(cells: Mapping[str, Any], request: Request) -> list[list[str]] | None:
    """Facts as a table stores them: pairs of a name and a value, less the empty ones. A mapper gets a dict."""
    filled = {name: sheet_value(name, value, request) for name, value in cells.items() if not is_empty(value)}
    return [[name, " ".join(as_text(value).split())] for name, value in filled.items()] or None


def _with_facts(part: Part, name: str, columns: list[str], request: Request) -> Part:
    def make(cells: Row) -> Row:
        return {name: _gathered({column: cells.get(column) for column in columns}, request)}

    return part.making(make, **{name: columns}) if columns else part


def _read_facts(value: Any, request: Request) -> list[list[str]] | None:
    """One cell that has them all: an object, `name: Zizzi | area: riverside` or `name[Zizzi], area[riverside]`."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, Mapping):
        text = as_text(value).strip()
        pairs = _BRACKETED.findall(text) if text.endswith("]") and not _BRACKETED.sub("", text) else []
        pairs = pairs or [part.split(":", 1) for part in re.split(r"[|\n]", text) if part.strip()]
        if any(len(pair) != 2 for pair in pairs):
            raise Unusable("the facts are not named, as in 'name: Zizzi | area: riverside'")
        value = {name.strip(): fact for name, fact in pairs}
    facts, trained = _gathered(value, request), request.trained
    names = [name for name, _ in facts or ()]
    absent, unknown = _absent(trained.used, names), _absent(names, [*trained.used, *trained.unused])
    if absent and unknown:  # It may leave some out. With a strange name as well, it has probably renamed one.
        raise Unusable(f"the model was trained with {_named(absent)}, and not with {listing(unknown)}")
    return facts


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
        self._request, self._spec, self.part = request, request.spec, part
        self.columns: dict[str, str] = {}
        if not part.columns:  # Each of its records is empty or broken.
            return
        spec, part = request.spec, with_blanks_unlabelled(laid_out(part, request), request)
        self._filled = [name for name in request.needed if not (name == "label" and request.reading.keeps_unlabelled)]
        self.columns = matched_columns(part, request)
        if missing := missing_columns(part, request, self.columns):
            raise UserError(missing + nearest_layout(part, request))
        if spec.facts and spec.facts not in self.columns:
            part = _with_facts(part, spec.facts, _fact_columns(part, request, self.columns.values()), request)
        self.part = part
        self._makers: list[Callable[[Row], Row]] = [partial(self._own_column, name) for name in self.columns]
        self._makers += part.makers
        self._labels = LabelReader(part, self.columns.get("label", ""), request)
        self._splitters = {name: self._find_splitter(name) for name in self.columns if spec.columns[name] is list}
        fields = [match[1] for match in _FIELD.finditer(spec.prompt or "") if match[1] is not None]
        self._fields = {field: self._find(field.strip(), f"{{{field}}} in data.prompt") for field in fields}
        self._group_by = self._find(spec.group_by, "data.group_by") if spec.group_by and not request.for_inputs else ""
        uses = {**part.uses, **{name: [theirs] for name, theirs in self.columns.items()}}
        uses |= {"data.prompt": list(self._fields.values()), "data.group_by": [self._group_by]}
        account_for_columns(part, request, {name: columns for name, columns in uses.items() if any(columns)})

    def row(self, cells: Row) -> tuple[Row, str | None]:
        """The columns that can be made, and why the row cannot be used, if so."""
        row, faults = Row(), []
        makers = [*self._makers, lambda cells: self._prompt(row, cells)]  # The prompt is filled from what they made.
        for make in makers:
            try:
                row |= make(cells)
            except Unusable as fault:
                faults.append(str(fault))
        faults += [f"{name} is empty" for name in self._filled if row.get(name) is None]
        return row, faults[0] if faults else None

    def _own_column(self, name: str, cells: Row) -> Row:
        return {name: self._value(name, cells.get(self.columns[name]))}

    def _prompt(self, row: Row, cells: Row) -> Row:
        def fill(match: re.Match[str]) -> str:
            if match[1] is None:
                return match[0][0]
            column = self._fields[match[1]]
            sheet_value(column, cells.get(column), self._request)
            return as_text(self._get(column, row, cells)).strip()

        return {"prompt": _FIELD.sub(fill, self._spec.prompt)} if self._spec.prompt else {}

    def count_turns(self, row: Row) -> None:
        for turns in (row[name] for name, kind in self._spec.columns.items() if kind == list[dict] and row.get(name)):
            roles = list(map(role_of, turns))
            replies = [at for at, role in enumerate(roles) if role in ("assistant", UNLEARNED)]
            unlearned = self._request.unlearned
            unlearned["turn", "marked with the weight 0"] += roles.count(UNLEARNED)
            unlearned["turn", "the assistant speaks first, with nothing to prompt it"] += roles[0] == "assistant"
            unlearned["turn", "no reply follows"] += len(roles) - 1 - replies[-1] if replies else 0

    def group(self, row: Row, cells: Mapping[str, Any]) -> str:
        value = self._get(self._group_by, row, cells) if self._group_by else None
        if is_empty(value) and self._spec.columns.keys() & PROMPT_COLUMNS:
            value = row.get("prompt")
        if is_empty(value):
            value = next(row[name] for name in self._spec.columns if row.get(name) is not None)
        return group_of(value)

    def _get(self, column: str, row: Row, cells: Mapping[str, Any]) -> Any:
        """A column that the recipe reads is taken as the recipe sees it, so its keywords are already split."""
        return next((row.get(name) for name, theirs in self.columns.items() if theirs == column), cells.get(column))

    def _find(self, wanted: str, setting: str) -> str:
        if column := find_column(wanted, self.part.columns):
            return column
        for name, theirs in self.columns.items():
            if name_key(wanted) in (name_key(name), name_key(self._spec.names.get(name, name))):
                return theirs
            if self._request.for_inputs and name_key(wanted) in usual_names(name, self._spec):
                return theirs
        fix = " Give the inputs as a table that has it, with --data." if self._request.for_inputs else ""
        raise self.part.lacks(f"{wanted!r} for {setting}", fix)

    def _find_splitter(self, name: str) -> re.Pattern[str]:
        if self._spec.list_separator:
            return re.compile(re.escape(self._spec.list_separator))
        if self._spec.unit == "poem":
            return re.compile("\n")
        lists, has_bars, has_spaces = 0, False, False
        for record in self.part.records():
            value = written_list(record.cells.get(self.columns[name]))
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
        request, spec, kind = self._request, self._spec, self._spec.columns[name]
        if isinstance(sheet_value(name, value, request), LongText):
            return value
        is_verse = spec.unit == "poem" and name in spec.required
        if is_verse or kind is list:
            value = written_list(value)
        if kind is object:
            is_one_text = name == "negatives" and isinstance(written_list(value), str) and not is_empty(value)
            return read_object(name, [value] if is_one_text else value)
        if name != "label" and kind in (str, list) and not isinstance(value, str):
            is_lines = is_verse or kind is list or name_key(self.columns[name]) in _LINES
            for item in value if is_lines and isinstance(value, list | tuple) else [value]:
                text_cell(self.columns[name], item, request)
        if name == "text" and spec.annotations:
            return as_written(value) if request.for_inputs or not is_empty(value) else None
        if is_empty(value):
            return None
        if kind is dict:
            return _read_facts(value, request)
        if kind == list[dict]:
            return read_messages(value, request, text_role="user" if request.for_inputs else None)
        if kind == TEXT_OR_TURNS:
            return read_messages(value, request, text_role="user" if name in spec.input_columns else "assistant")
        if kind is list:
            items = value if isinstance(value, list | tuple) else self._splitters[name].split(as_text(value))
            texts = (as_text(item) for item in items if not is_empty(item))
            return [text.rstrip() if is_verse else text.strip() for text in texts] or None
        if is_verse:
            return "\n".join(line.rstrip() for line in as_text(value, "\n").split("\n")).strip("\n")
        if spec.is_running_text:
            return as_text(value, "\n")
        if name == "label" and not request.for_inputs:
            return self._labels.read(value)
        return as_text(value, "\n" if name == "text" else ", ").strip()
