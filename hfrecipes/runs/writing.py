"""Writes files and folders so that a kill or a full disk leaves the old one or the new one, and never a part."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hfrecipes.errors import writing_to

Json = dict[str, Any]
"""A JSON object, as a run's files hold it or `--json` prints it."""


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""
    finite = json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent, ensure_ascii=False)


def write_atomically(path: Path, content: str | bytes) -> None:
    aside = aside_of(path)
    try:
        aside.write_bytes(content.encode() if isinstance(content, str) else content)
        _sync(aside)
        aside.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        aside.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if path.is_dir():
        with suppress(OSError):  # Windows cannot open a folder, and some file systems cannot sync one.
            _flush(os.open(path, os.O_RDONLY))
    else:
        _flush(os.open(path, os.O_RDWR))


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def folder_written_aside(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` once the block has ended without an error."""
    aside = aside_of(path)
    shutil.rmtree(aside, ignore_errors=True)
    aside.mkdir(parents=True)
    try:
        with writing_to(path):
            yield aside
            for each in [*aside.rglob("*"), aside]:
                _sync(each)
        remove_folder(path)
        aside.rename(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def aside_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove_folder(path: Path) -> None:
    """It loses its name first, so that a kill cannot leave half of it there."""
    old = path.with_name(f".{path.name}.old")
    shutil.rmtree(old, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(old), ignore_errors=True)
