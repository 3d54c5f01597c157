"""Turns the user's cells into a row of the recipe's columns, with its prompt and its group."""

import ast
import hashlib
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any

from hfrecipes.data.columns import choose_columns, find_column, name_key, usual_names
from hfrecipes.data.json_files import WrittenNumber
from hfrecipes.data.messages import Unusable, read_messages
from hfrecipes.data.plain import LongText
from hfrecipes.data.records import Part, Request, listing
from hfrecipes.data.spec import PROMPT_COLUMNS, TEXT_OR_TURNS, Row
from hfrecipes.errors import UserError

_MARK = re.compile(r"[,，、;；\n]")
# The comma in "1,000 ml" belongs to the number.
_AT_MARKS = re.compile(r"[，、;；\n]|(?<!\d),|,(?!\d{3}(?!\d))")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_LIST = re.compile(r"""\[\s*(['"].*)?\]""", re.DOTALL)
_QUOTED = r"""'[^']*'|"[^"]*\""""
_NUMPY_LIST = re.compile(rf"\[({_QUOTED})(\s+({_QUOTED}))+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple):
        return all(map(is_empty, value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_encodable(value: Any) -> bool:
    """False where a text in it holds half of a surrogate pair."""
    if isinstance(value, str):
        return value.isascii() or not _SURROGATE.search(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(map(is_encodable, items))


def as_text(value: Any, separator: str = ", ") -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if isinstance(value, list | tuple):
        return separator.join(as_text(item) for item in value)
    if is_empty(value):
        return ""
    if isinstance(value, WrittenNumber):
        return value.written
    if isinstance(value, bool | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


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


def _written_list(value: Any) -> Any:
    """The list in a cell such as "['a', 'b']", which is how pandas saves one to CSV."""
    if not isinstance(value, str) or len(value) > 100_000 or not _LIST.fullmatch(text := value.strip()):
        return value
    if _NUMPY_LIST.fullmatch(text):  # It has no commas, and Python would join its items into one string.
        return [item[1:-1] for item in re.findall(_QUOTED, text)]
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                items = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(items, list):
            return items
    return value


class RowMaker:
    """Makes rows from the records of one part. `labels` holds the spellings seen so far, across parts."""

    def __init__(self, part: Part, request: Request, labels: dict[str, str] | None = None) -> None:
        self._part, self._request, self._spec = part, request, request.spec
        self._labels = {} if labels is None else labels
        self.columns = choose_columns(part, request)
        self._splitters = {
            name: self._find_splitter(name, theirs)
            for name, theirs in self.columns.items()
            if self._spec.columns[name] is list
        }
        fields = [match[1] for match in _FIELD.finditer(self._spec.prompt or "") if match[1] is not None]
        self._fields = {field: self._find(field.strip(), f"{{{field}}} in data.prompt") for field in fields}
        group_by = None if request.for_inputs else self._spec.group_by
        self._group_by = self._find(group_by, "data.group_by") if group_by else None

    def row(self, cells: Mapping[str, Any]) -> Row:
        row = {name: self._value(name, cells.get(theirs)) for name, theirs in self.columns.items()}
        if self._spec.prompt:

            def fill(match: re.Match[str]) -> str:
                return (
                    match[0][0] if match[1] is None else as_text(self._get(self._fields[match[1]], row, cells)).strip()
                )

            row["prompt"] = _FIELD.sub(fill, self._spec.prompt)
        return row

    def problem(self, row: Row) -> str | None:
        if unusable := [value for value in row.values() if isinstance(value, Unusable)]:
            return unusable[0].reason
        return next((f"{name} is empty" for name in self._request.needed if row.get(name) is None), None)

    def group(self, row: Row, cells: Mapping[str, Any]) -> str:
        value = self._get(self._group_by, row, cells) if self._group_by else None
        if is_empty(value) and self._spec.columns.keys() & PROMPT_COLUMNS:
            value = row.get("prompt")
        if is_empty(value):
            value = next(row[name] for name in self.columns if row[name] is not None)
        return group_of(value)

    def _get(self, column: str, row: Row, cells: Mapping[str, Any]) -> Any:
        """A column that the recipe reads is taken as the recipe sees it, so its keywords are already split."""
        return next((row[name] for name, theirs in self.columns.items() if theirs == column), cells.get(column))

    def _find(self, wanted: str, setting: str) -> str:
        column = find_column(wanted, self._part.columns)
        if column is not None:
            return column
        for name, theirs in self.columns.items():
            if name_key(wanted) in (name_key(name), name_key(self._spec.names.get(name, name))):
                return theirs
            if self._request.for_inputs and name_key(wanted) in usual_names(name, self._spec):
                return theirs
        fix = " Give the inputs as a table that has it, with --data." if self._request.for_inputs else ""
        raise UserError(
            f"{self._part.name} has no column {wanted!r} for {setting}. "
            f"Its columns are: {listing(self._part.columns)}.{fix}"
        )

    def _find_splitter(self, name: str, theirs: str) -> re.Pattern[str]:
        if self._spec.list_separator:
            return re.compile(re.escape(self._spec.list_separator))
        if self._spec.unit == "poem":
            return re.compile("\n")
        lists, has_bars, has_spaces = 0, False, False
        for record in self._part.records():
            value = _written_list(record.cells.get(theirs))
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
                f"{self._part.name}: {name} has no commas, so it is split at {'|' if has_bars else 'spaces'}. "
                "To keep each whole, set data.list_separator=comma."
            )
        return re.compile(r"\|" if has_bars else r"\s+")

    def _value(self, name: str, value: Any) -> Any:
        if isinstance(value, LongText):
            return value
        is_verse = self._spec.unit == "poem" and name in self._spec.required
        if is_verse or name in self._splitters:
            value = _written_list(value)
        if is_empty(value):
            return None
        if self._spec.columns[name] == list[dict]:
            return read_messages(value, text_role="user" if self._request.for_inputs else None)
        if self._spec.columns[name] == TEXT_OR_TURNS:
            return read_messages(value, text_role="user" if name in self._spec.input_columns else "assistant")
        if name in self._splitters:
            items = value if isinstance(value, list | tuple) else self._splitters[name].split(as_text(value))
            texts = (as_text(item) for item in items if not is_empty(item))
            return [text.rstrip() if is_verse else text.strip() for text in texts] or None
        if is_verse:
            return "\n".join(line.rstrip() for line in as_text(value, "\n").split("\n")).strip("\n")
        if self._spec.is_running_text:
            return as_text(value, "\n")
        text = as_text(value, "\n" if name == "text" else ", ").strip()
        return self._label(text) if name == "label" else text

    def _label(self, label: str) -> str:
        label = unicodedata.normalize("NFKC", label)  # Full-width letters and digits.
        if _DECIMAL_COMMA.fullmatch(label):
            self._request.warn(f"{self._part.name}: a comma between the digits of a label is read as a decimal point.")
            return label.replace(",", ".")
        if label.lower() == label.upper():
            return label
        first = self._labels.setdefault(label.casefold().removesuffix("."), label)
        if first != label:
            self._request.tell(f'The label "{label}" is read as "{first}".')
        return first
