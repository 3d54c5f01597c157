"""Process-wide settings, which only the command line may make and an import never does."""

import atexit
import ctypes
import gc
import importlib
import logging
import os
import platform
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any, TextIO, cast

from hfrecipes import ranks
from hfrecipes.terminal import plain

_QUIET = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
GARBAGE_THRESHOLD = 50_000
"""At Python's own, reading rows would set off a collection every few hundred."""


def discard(stream: TextIO) -> None:
    """What is written to it from now on goes nowhere. Python would otherwise complain again on its way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Expendable:
    """Standard error, as a stream whose failure ends no run: its reader may have left, or its disk be full."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            discard(self._stream)
        return len(text)


class _Notices(logging.Handler):
    """Prints each notice once, and above any progress bar."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        message = ("Warning: " if record.levelno >= logging.WARNING else "") + plain(record.getMessage())
        if message not in self.seen:
            self.seen.add(message)
            tqdm.write(message, file=sys.stderr)


@contextmanager
def prepared(*, verbose: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("hfrecipes"), _Notices()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if ranks.is_main() else logging.ERROR)
    tune_allocator()
    gc.set_threshold(GARBAGE_THRESHOLD)
    linger_at_exit()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A console that cannot show a character must not end the run.
            stream.reconfigure(errors="backslashreplace")
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)) if in_main_thread else None
    try:
        with warnings.catch_warnings(), redirect_stderr(cast(TextIO, _Expendable(sys.stderr))):
            if not verbose:
                warnings.simplefilter("ignore")
                # On import, which peft does in any run, it asks for an optional kernel that training does not use.
                logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
                os.environ.update({name: value for name, value in _QUIET.items() if name not in os.environ})
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def import_libraries() -> None:
    """transformers' own bars for loading and saving are switched off, and the Hub's for downloads are kept."""
    # What the libraries hold is never garbage. Walking it would take a second now, and two more at the exit.
    gc.disable()
    try:
        importlib.import_module("hfrecipes.api.request")
    finally:
        gc.freeze()
        gc.enable()
    from huggingface_hub.utils import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    keep_downloads = sys.stderr.isatty() and not are_progress_bars_disabled()
    disable_progress_bar()
    if keep_downloads:
        enable_progress_bars()


@cache
def linger_at_exit() -> None:
    """Under a launcher, a gloo thread that is still freeing its last tensors when Python ends aborts the process."""
    if "RANK" in os.environ:
        atexit.register(time.sleep, 0.5)


def tune_allocator() -> None:
    """glibc returns each large block to the system, and every step then faults the same pages in again.

    With huge pages that is cheap for the very largest, which would otherwise fragment the heap.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    huge = os.access(setting, os.R_OK) and "[never]" not in setting.read_text()
    huge = huge and os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1") == "1"  # torch then asks for them.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25 if huge else 2**30)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
