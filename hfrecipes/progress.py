"""The progress bar."""

import sys

from tqdm.auto import tqdm

from hfrecipes.ranks import is_main

_BAR = "{desc:<22}{percentage:3.0f}%|{bar:24}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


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
