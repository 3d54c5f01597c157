"""What reaches a terminal or a spreadsheet: users' text made harmless, and the progress bar."""

import re
import sys
from typing import Any

from tqdm.auto import tqdm

from hfrecipes.data.records import is_formula
from hfrecipes.ranks import is_main
from hfrecipes.runs.writing import to_json

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_BAR = "{desc:<22}{percentage:3.0f}%|{bar:24}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


def plain(text: str) -> str:
    """Text that a terminal shows and does not obey. The escapes are JSON's, so JSON stays what it was."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_cell(value: Any) -> str:
    """A value as text that a spreadsheet will not run as a formula."""
    text = "" if value is None else to_json(value) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if is_formula(text) else text


def progress_bar(label: str, total: int | None, *, hidden: bool = False, done: int = 0) -> tqdm:
    """A bar on standard error. In a log file it is redrawn only twice a minute."""
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.2 if is_live else 30
    shape = _BAR if total else "{desc:<22}{n_fmt} rows in {elapsed}"
    timing = {"mininterval": interval, "maxinterval": max(10, interval), "smoothing": 0.05}
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        disable=hidden or not is_main(),
        leave=not is_live,
        bar_format=shape,
        **timing,
    )
