"""Reads labels. Where a cell such as 1,200 can be read in several ways, the rest of its column decides."""

import difflib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from hfrecipes.data.records import (
    Part,
    Request,
    RowError,
    SheetCell,
    as_text,
    is_empty,
    listing,
    sheet_value,
    written_list,
)
from hfrecipes.data.versions import Since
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
SEPARATOR = re.compile(r"\s*[,;|]\s*")
_JSON = re.compile(r"""\{\s*["'].*:.*\}|\[\s*[\[{].*\]""", re.DOTALL)
_MARKS = {"decimal_point": (".", ","), "decimal_comma": (",", ".")}
_SEVERAL = "several"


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
        found[_SEVERAL] = " and ".join(SEPARATOR.split(cell))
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


class LabelColumn(NamedTuple):
    texts: set[str]
    has_lists: bool
    """Whether some cell lists more than one label."""


class LabelReader:
    """Reads a cell of one column as one label."""

    def __init__(self, part: Part, column: str, request: Request) -> None:
        self._part, self._column, self._request = part, column, request
        self.declared = {folded(name) for name, _ in request.spec.declared_labels}

    def read(self, value: Any) -> str | None:
        request, label = self._request, label_text(sheet_value("label", value, self._request))
        if is_empty(value):
            return None
        if not request.has(Since.WHOLE_COLUMNS):
            return first_spelling(re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", label), request)
        if self.is_declared(value) or (self.declared and isinstance(value, SheetCell)):
            return first_spelling(label, request)
        if (items := label_items(value)) is not None:
            if not items:
                return None
            label = value = ", ".join(items)
        if isinstance(value, SheetCell):
            if not isinstance(value.value, int | float):
                return label
            is_negative = value.value < 0 and request.has(Since.SHEET_SIGNS)
            return (with_minus(label) if is_negative else label).replace(",", "")
        if isinstance(value, str) and len(label) <= _LONGEST and request.spec.label_format != "as_written":
            label = self._as_one_label(label)
        return first_spelling(label, request)

    def is_declared(self, value: Any) -> bool:
        return bool(self.declared) and folded(label_text(value)) in self.declared

    @cached_property
    def column(self) -> LabelColumn:
        texts, has_lists = set(), False
        for record in itertools.islice(self._part.records(), _STREAMED_ROWS if self._request.spec.streaming else None):
            cell = record.cells.get(self._column)
            is_number = isinstance(cell, SheetCell) and isinstance(cell.value, int | float)
            if isinstance(cell, str) and 0 < len(cell) <= _LONGEST and not is_number:
                texts.add(label_text(cell))
            has_lists = has_lists or len(label_items(cell) or ()) > 1
        return LabelColumn(texts, has_lists)

    def _as_one_label(self, cell: str) -> str:
        cell = self.signed(cell)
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

    def signed(self, cell: str) -> str:
        signed = with_minus(cell) if self._request.has(Since.SHEET_SIGNS) else cell
        return signed if signed != cell and self._has_amounts else cell

    @cached_property
    def _has_amounts(self) -> bool:
        """Whether (2) or 2- is a negative number. Among (1), (2) and (3), or 2-, 2 and 2+, it is a class."""
        if any(re.fullmatch(r"\d+\+", cell) for cell in self.column.texts):
            return False
        return not all(re.fullmatch(r"\(\d+\)|\D*", cell) for cell in self.column.texts)

    def _ambiguous(self, cell: str, found: dict[str, str]) -> UserError:
        ways = [f"the number {value} (data.labels={name})" for name, value in found.items() if name != _SEVERAL]
        if _SEVERAL not in found:
            return UserError(f'{self._part.name}: the label "{cell}" may be {" or ".join(ways)}. Set one of the two.')
        ways += ["one class (data.labels=as_written)", f"several labels, {found[_SEVERAL]} (data.labels=several)"]
        return UserError(f'{self._part.name}: the label "{cell}" may be {", or ".join(ways)}. Set one of them.')

    @cached_property
    def _readings(self) -> set[str]:
        """Those that fit every number in the column. A lone whole number may be a list of one."""
        possible = set(_MARKS) if self._part.has_semicolons else {*_MARKS, _SEVERAL}
        for cell in map(self.signed, self.column.texts):
            if found := readings(cell):
                possible &= {*found, _SEVERAL} if re.fullmatch(r"0|[1-9]\d*", cell) else found.keys()
        return possible


def spelled(labels: Iterable[Any], request: Request) -> str:
    """A row's labels as a table keeps them."""
    return as_stored(first_spelling(label_text(label), request) for label in labels if not is_empty(label))


def first_spelling(label: str, request: Request) -> str:
    """The label as it was declared, or else as it was first written."""
    if _JSON.fullmatch(label) and request.has(Since.FIELD_LAYOUTS):
        raise RowError(f"has the label {listing([label])}, which is JSON: the file is in a layout that cannot be read.")
    if request.spec.declared_labels:
        first = _as_declared(label, request)
    elif label.lower() == label.upper():
        return label
    else:
        first = request.spellings.setdefault(folded(label), label)
    if first != label:
        request.tell(f'The label "{label}" is read as "{first}".')
    return first


def named_by_number(label: str, request: Request) -> str | None:
    """The declared label that a number stands for, counting from 0. None where the labels are numbers themselves."""
    declared = request.spec.declared_labels
    if not re.fullmatch(r"\d{1,9}(\.0)?", label) or any(name[0].isdecimal() and readings(name) for name, _ in declared):
        return None
    if int(float(label)) >= len(declared):
        raise RowError(
            f"has the label {label}, and the {len(declared)} that you gave name the numbers 0 to {len(declared) - 1}. "
            "Add the missing ones, or give a table with each number under label and its name under description."
        )
    return declared[int(float(label))][0]


def _as_declared(label: str, request: Request) -> str:
    spellings = request.spellings
    for name, _ in () if spellings else request.spec.declared_labels:
        name = re.sub("^[BIMELSU][-_]|-[BIMELSU]$", "", name) if "spans" in request.spec.annotations else name
        spellings[folded(name)] = name
    if found := spellings.get(folded(label)) or named_by_number(label, request):
        return found
    [nearest] = difflib.get_close_matches(folded(label), spellings, n=1, cutoff=0)
    raise RowError(
        f'has the label "{listing([label])}", which is not among the labels that you gave. '
        f'The nearest is "{spellings[nearest]}". Correct it, or add it to the labels if it is meant.'
    )


def folded(label: str) -> str:
    return label.casefold().removesuffix(".")


def label_text(value: Any) -> str:
    return unicodedata.normalize("NFKC", as_text(value).strip())  # Full-width letters and digits.


def label_items(value: Any) -> list[str] | None:
    """The labels of a list, which a table may have written out."""
    if isinstance(value, str) and re.fullmatch(r"\[[\d\s,]*\]", value.strip()):
        value = re.findall(r"\d+", value)
    value = written_list(value)
    return sorted({label_text(item) for item in value} - {""}) if isinstance(value, list | tuple) else None
