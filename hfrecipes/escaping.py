"""Keeps users' text from being obeyed by a terminal or a spreadsheet."""

import re
from typing import Any

from hfrecipes.data.values import is_formula
from hfrecipes.runs.writing import to_json

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: str) -> str:
    """Text that a terminal shows and does not obey. The escapes are JSON's, so JSON stays what it was."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_cell(value: Any) -> str:
    """A value as text that a spreadsheet will not run as a formula."""
    text = "" if value is None else to_json(value) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if is_formula(text) else text
