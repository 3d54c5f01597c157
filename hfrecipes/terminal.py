"""What reaches a terminal or a spreadsheet: users' text made harmless, and the progress bar."""

import re
import sys
from typing import Any

from tqdm.auto import tqdm

from hfrecipes.clock import run_clock
from hfrecipes.data.records import is_formula
from hfrecipes.ranks import is_main
from hfrecipes.runs.writing import to_json

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_BAR = "{desc:<22}{percentage:3.0f}%|{bar:24}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_OF_THE_RUN = "{desc:<34}{percentage:3.0f}%|{bar:20}| {left} left in all"


def plain(text: str) -> str:
    """Text that a terminal shows and does not obey. The escapes are JSON's, so JSON stays what it was."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_cell(value: Any) -> str:
    """A value as text that a spreadsheet will not run as a formula."""
    text = "" if value is None else to_json(value) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if is_formula(text) else text


class _Bar(tqdm):
    """Once a run's end is known, each of its parts shows the progress of the whole."""

    def __init__(self, **options: Any) -> None:
        self.clock = run_clock()  # tqdm also draws from a thread of its own.
        super().__init__(**options)

    @property
    def format_dict(self) -> dict[str, Any]:
        own, clock = dict(super().format_dict), self.clock
        if not (clock.expected and self.total):
            return own
        left = max(0.0, clock.expected - clock.spent)
        part = ", ".join(filter(None, [f"{self.desc} {self.n}/{self.total}", self.postfix]))
        whole = {"n": clock.spent, "total": clock.spent + left + 1, "left": self.format_interval(left)}
        return own | whole | {"prefix": part, "bar_format": _OF_THE_RUN}


def progress_bar(label: str, total: int | None, *, hidden: bool = False, done: int = 0) -> tqdm:
    """A bar on standard error. In a log file it is redrawn only twice a minute."""
    is_live = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.2 if is_live else 30
    shape = _BAR if total else "{desc:<22}{n_fmt} rows in {elapsed}"
    timing = {"mininterval": interval, "maxinterval": max(10, interval), "smoothing": 0.05}
    return _Bar(
        position=0,
        desc=label,
        total=total,
        initial=done,
        disable=hidden or not is_main(),
        leave=not is_live,
        bar_format=shape,
        **timing,
    )
