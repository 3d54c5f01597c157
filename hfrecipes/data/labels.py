"""Reads labels. Where a cell such as 1,200 can be read in several ways, the rest of its column decides."""

import difflib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from hfrecipes.data.columns import header_key, usual_names
from hfrecipes.data.records import Part, Request, SheetCell, Unusable, as_text, is_empty, listing, written_list
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError

_STREAMED_ROWS = 100_000
_LONGEST = 500
"""A longer label is just text."""
_LONGEST_NUMBER = 40
_QUANTITY = re.compile(r"([-+]?[$€£¥]? ?[-+]?)([\d.,][\d.,'’ ]*?)((?:[eE][-+]?\d+)? ?[%$€£¥]?)")
_AMOUNT = r"[$€£¥]? *[\d.,][\d.,'’ ]*?(?:[eE][-+]?\d+)? *[%$€£¥]?"
_MINUS = "[-−–‐‒—]"
# (27.74), $ (27.74), (27.74) €, −27.74, $-27.74, 27.74- and 27.74- €
_NEGATIVE = re.compile(rf"([$€£¥]?) *(?:\( *({_AMOUNT}) *\)|{_MINUS} *({_AMOUNT})|({_AMOUNT}) *{_MINUS}) *([%$€£¥]?)")
_ACCOUNTING_ZERO = re.compile("([$€£¥]) *-|- *([$€£¥])")
_IDS = re.compile(r"(0|[1-9]\d*)(, ?(0|[1-9]\d*))+")
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_MARKS = {"decimal_point": (".", ","), "decimal_comma": (",", ".")}
_SEVERAL = "several"

_FLAGS = dict.fromkeys(["1", "1.0", "true", "yes", "y", "x", "✓", "✔", "是"], True)
_FLAGS |= dict.fromkeys(["", "0", "0.0", "false", "no", "n", "-", "否"], False)
_ROWS_READ = 1000
_STRAY = 0.1
"""The share of a label's cells that may be something else. Their rows are dropped, and not the label."""


def stored_labels(label: object) -> list[str] | None:
    """A table keeps no label, or more than one, as a JSON list. None for a lone label."""
    if isinstance(label, str) and (label == "[]" or label.startswith('["')):
        label = written_list(label)
    return [str(each) for each in label] if isinstance(label, list | tuple) else None


def as_stored(labels: Iterable[str]) -> str:
    found = sorted(set(labels) - {""})
    return found[0] if len(found) == 1 else json.dumps(found, ensure_ascii=False)


def readings(cell: str) -> dict[str, str]:
    """What a cell comes to under each reading that fits it. There is none for a word."""
    found = {}
    if quantity := _QUANTITY.fullmatch(cell):
        before, digits, after = quantity.groups()
        for name, (decimal, thousands) in _MARKS.items():
            whole, mark, fraction = digits.partition(decimal)
            grouped = rf"[1-9]\d{{0,2}}([{thousands}'’ ])\d{{3}}(\1\d{{3}})*"
            indian = r"[1-9]\d?(,\d\d)+,\d{3}" if decimal == "." else "(?!)"
            if re.fullmatch(rf"\d*|{grouped}|{indian}", whole) and re.fullmatch(r"\d*", fraction) and whole + fraction:
                found[name] = before + re.sub(r"\D", "", whole) + ("." if mark else "") + fraction + after
    if _IDS.fullmatch(cell):
        found[_SEVERAL] = " and ".join(_SEPARATOR.split(cell))
    return found


@lru_cache(maxsize=4096)
def with_minus(cell: str) -> str:
    """A negative number with a plain minus before it, however a sheet shows it. Any other cell stays."""
    bare = re.sub("[\u200e\u200f\u061c]", "", cell)  # Right-to-left sheets mark which way a number runs.
    if _ACCOUNTING_ZERO.fullmatch(bare):
        return "0"
    negative = _NEGATIVE.fullmatch(bare) if len(bare) <= _LONGEST_NUMBER else None
    if negative is None:
        return cell
    signed = "-" + "".join(piece.strip() for piece in negative.groups(""))
    return signed if readings(signed) else cell


class LabelReader:
    """For one column of one part. `spellings` holds those seen so far, across parts."""

    def __init__(self, part: Part, column: str, request: Request, spellings: dict[str, str]) -> None:
        self._part, self._column, self._request, self._spellings = part, column, request, spellings

    def read(self, value: Any) -> str | None:
        if self._request.is_version_1:
            return (
                None
                if is_empty(value)
                else self._first_spelling(re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", label_text(value)))
            )
        if self._is_declared(value):
            return self._first_spelling(label_text(value))
        items = _items(value)
        is_lone = (
            len(items) == 1 if items is not None else not (is_empty(value) or self._splitter.search(label_text(value)))
        )
        if not is_lone and self._has_several:
            pieces = self._splitter.split(label_text(value)) if items is None else items
            return as_stored(self._first_spelling(piece.strip()) for piece in pieces)
        if is_empty(value):
            return None
        if items is not None:
            if not items:
                return None
            value = ", ".join(items)
        if isinstance(value, SheetCell):
            if self._declared:
                return self._first_spelling(label_text(value))
            if not isinstance(value.value, int | float):
                return label_text(value)
            is_negative = value.value < 0 and self._request.reading.version > 4
            return (with_minus(label_text(value)) if is_negative else label_text(value)).replace(",", "")
        label = label_text(value)
        if isinstance(value, str) and len(label) <= _LONGEST and self._request.spec.label_format != "as_written":
            label = self._as_one_label(label)
        return self._first_spelling(label)

    def read_if_filled(self, value: Any) -> str | None:
        """In a sheet that asks for labels, an empty cell is still to do, so one with no label has to say so."""
        says_none = label_text(value).lower() == "none" and not self._is_declared(value) and self._has_several
        if says_none or value in ("[]", []):
            return as_stored([])
        return None if is_empty(value) else self.read(value)

    def _is_declared(self, value: Any) -> bool:
        return bool(self._request.spec.declared_labels) and folded(label_text(value)) in self._declared

    @cached_property
    def _declared(self) -> set[str]:
        return {folded(name) for name, _ in self._request.spec.declared_labels}

    def _as_one_label(self, cell: str) -> str:
        cell = self._signed(cell)
        found = readings(cell.replace("−", "-"))
        if chosen := self._request.spec.label_format:
            return cell if chosen == _SEVERAL else found.get(chosen, cell)
        if len(set(found.values())) > 1 or _SEVERAL in found:
            found = {name: value for name, value in found.items() if name in self._readings} or found
            if len(set(found.values())) > 1 or _SEVERAL in found:
                raise self._ambiguous(cell, found)
        if found.keys() == {"decimal_comma"} and "," in cell:
            self._request.warn(f"{self._part.name}: a comma between the digits of a label is read as a decimal point.")
        return next(iter(found.values()), cell)

    def _signed(self, cell: str) -> str:
        signed = with_minus(cell) if self._request.reading.version > 4 else cell
        return signed if signed != cell and self._has_amounts else cell

    @cached_property
    def _has_amounts(self) -> bool:
        """Whether (2) or 2- is a negative number. Among (1), (2) and (3), or 2-, 2 and 2+, it is a class."""
        if any(re.fullmatch(r"\d+\+", cell) for cell in self._cells):
            return False
        return not all(re.fullmatch(r"\(\d+\)|\D*", cell) for cell in self._cells)

    def _ambiguous(self, cell: str, found: dict[str, str]) -> UserError:
        ways = [f"the number {value} (data.labels={name})" for name, value in found.items() if name != _SEVERAL]
        if _SEVERAL not in found:
            return UserError(f'{self._part.name}: the label "{cell}" may be {" or ".join(ways)}. Set one of the two.')
        ways += ["one class (data.labels=as_written)", f"several labels, {found[_SEVERAL]} (data.labels=several)"]
        return UserError(f'{self._part.name}: the label "{cell}" may be {", or ".join(ways)}. Set one of them.')

    @cached_property
    def _has_several(self) -> bool:
        if chosen := self._request.spec.label_format:
            return chosen == _SEVERAL
        if any(len(_items(value) or ()) > 1 for value in self._values()):
            return True
        if self._declared:
            joined = (self._splitter.split(cell) for cell in self._cells if not self._is_declared(cell))
            return any(len(pieces) > 1 and any(map(self._is_declared, pieces)) for pieces in joined)
        if example := self._combination:
            self._request.tell(
                f'{self._part.name}: "{example}" is read as several labels, {" and ".join(_SEPARATOR.split(example))}. '
                "If it is one, set data.labels=as_written."
            )
        return bool(example)

    @cached_property
    def _splitter(self) -> re.Pattern[str]:
        separator = self._request.spec.list_separator
        return re.compile(re.escape(separator)) if separator else _SEPARATOR

    def _values(self) -> Iterable[Any]:
        records = itertools.islice(self._part.records(), _STREAMED_ROWS if self._request.spec.streaming else None)
        return (record.cells.get(self._column) for record in records)

    @cached_property
    def _cells(self) -> set[str]:
        texts = (value for value in self._values() if isinstance(value, str) and 0 < len(value) <= _LONGEST)
        return {label_text(value) for value in texts if not isinstance(getattr(value, "value", ""), int | float)}

    @cached_property
    def _readings(self) -> set[str]:
        """Those that fit every number in the column. A lone whole number may be a list of one."""
        possible = set(_MARKS) if self._part.has_semicolons else {*_MARKS, _SEVERAL}
        for cell in map(self._signed, self._cells):
            if found := readings(cell):
                possible &= {*found, _SEVERAL} if re.fullmatch(r"0|[1-9]\d*", cell) else found.keys()
        return possible

    @cached_property
    def _combination(self) -> str | None:
        """A cell whose pieces also occur alone, or in another order."""
        cells, seen = {cell.casefold() for cell in self._cells}, set[frozenset[str]]()
        for cell in sorted({tuple(_SEPARATOR.split(each.casefold())): each for each in self._cells}.values()):
            pieces = frozenset(_SEPARATOR.split(cell.casefold())) - {""}
            if len(pieces) > 1 and not readings(self._signed(cell)) and (pieces & cells or pieces in seen):
                return cell
            seen.add(pieces)
        return None

    def _first_spelling(self, label: str) -> str:
        return first_spelling(label, self._spellings, self._request)


def first_spelling(label: str, spellings: dict[str, str], request: Request) -> str:
    """The label as it was declared, or else as it was first written."""
    if request.spec.declared_labels:
        first = _as_declared(label, spellings, request) if label else label
    elif label.lower() == label.upper():
        return label
    else:
        first = spellings.setdefault(folded(label), label)
    if first != label:
        request.tell(f'The label "{label}" is read as "{first}".')
    return first


class UndeclaredLabel(UserError):
    """Its message goes on from the row's place."""


def _as_declared(label: str, spellings: dict[str, str], request: Request) -> str:
    names = [name for name, _ in request.spec.declared_labels] if not spellings else []
    spellings |= {folded(name): name for name in names}
    if folded(label) in spellings:
        return spellings[folded(label)]
    names = list(spellings.values())
    if re.fullmatch(r"\d{1,9}(\.0)?", label) and not any(map(readings, names)):
        if int(float(label)) < len(names):
            return names[int(float(label))]
        raise UndeclaredLabel(
            f"has the label {label}, and the {len(names)} labels that you gave name the numbers 0 to {len(names) - 1}. "
            "For other numbers, give a table with each under label, and its name under description."
        )
    [nearest] = difflib.get_close_matches(folded(label), spellings, n=1, cutoff=0)
    raise UndeclaredLabel(
        f'has the label "{listing([label])}", which is not among the labels that you gave. '
        f'The nearest is "{spellings[nearest]}". Correct it, or add it to the labels if it is meant.'
    )


def folded(label: str) -> str:
    return label.casefold().removesuffix(".")


def label_text(value: Any) -> str:
    return unicodedata.normalize("NFKC", as_text(value).strip())  # Full-width letters and digits.


def _items(value: Any) -> list[str] | None:
    """The labels of a list, which a table may have written out."""
    if isinstance(value, str) and re.fullmatch(r"\[[\d\s,]*\]", value.strip()):
        value = re.findall(r"\d+", value)
    value = written_list(value)
    return sorted({label_text(item) for item in value} - {""}) if isinstance(value, list | tuple) else None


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
    if "label" not in spec.required or request.for_inputs or "label" in spec.names or part.plain:
        return None
    if {"label", *usual_names("label", spec)} & set(map(header_key, part.columns)) and spec.label_format != "several":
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
