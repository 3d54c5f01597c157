"""What a cell holds, whatever type the file gave it."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from hfrecipes.data.records import SheetCell, Unusable

_LIST = re.compile(r"""\[\s*(['"{\[].*)?\]""", re.DOTALL)
_QUOTED = r"""'[^']*'|"[^"]*\""""
_NUMPY_LIST = re.compile(rf"\[({_QUOTED})(\s+({_QUOTED}))+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_PARSED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_HARMLESS = re.compile(r"[-+][\d\s.,]*([eE][-+]?\d+)?%?")
_SHEET_ERRORS = {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}


class WrittenNumber(float):
    """A number that remembers its spelling, so that 1e5 and 2.50 stay those texts."""

    written: str

    def __new__(cls, written: str) -> "WrittenNumber":
        number = super().__new__(cls, written)
        number.written = written
        return number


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


def written_list(value: Any) -> Any:
    """The list in a cell such as "['a', 'b']", which is how pandas saves one to CSV. Any other cell stays."""
    if not isinstance(value, str) or not _LIST.fullmatch(text := value.strip()):
        return value
    if _NUMPY_LIST.fullmatch(text):  # It has no commas, and Python would join its items into one string.
        return [item[1:-1] for item in re.findall(_QUOTED, text)]
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                items = parse(text)
        except _NOT_PARSED:
            continue
        if isinstance(items, list):
            return items
    return value


def sheet_fault(column: str, value: Any) -> Unusable | None:
    """What a spreadsheet puts in place of a value, which its CSV files have too."""
    if isinstance(value, SheetCell) and value.is_unsaved_formula:
        return Unusable(f"{column} is a formula with no saved value: open the workbook in a spreadsheet, and save it")
    if isinstance(value, str) and len(value) < 12 and value.strip() in _SHEET_ERRORS:
        return Unusable(f"{column} is the spreadsheet error {value.strip()}")
    return None


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run it, once any apostrophes before it are gone. A CSV file gives it one more."""
    bare = text.lstrip("'")
    return bare.lstrip().startswith(("=", "+", "-", "@")) and not _HARMLESS.fullmatch(bare)


def read_object(column: str, value: Any) -> str | Unusable:
    """A cell as JSON text. A table has it written out, by pandas in Python's way. An empty cell is null."""
    if isinstance(value, str) and not is_empty(value):
        for parse in (json.loads, ast.literal_eval):
            with suppress(*_NOT_PARSED), warnings.catch_warnings(action="ignore"):
                return json.dumps(parse(value.strip()), ensure_ascii=False, allow_nan=False)
        return Unusable(f"{column} is not JSON")
    try:
        return json.dumps(None if is_empty(value) else value, ensure_ascii=False, allow_nan=False, default=str)
    except (ValueError, TypeError):
        return Unusable(f"{column} holds what JSON cannot, such as NaN")
