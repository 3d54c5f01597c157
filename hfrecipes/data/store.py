"""Writes rows to a memory-mapped Arrow file, and keeps it under a key that changes with anything that made it."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.table import MemoryMappedTable

from hfrecipes.data.plain import LongText
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError, writing_to
from hfrecipes.limits import MAX_DOCUMENT_BYTES

UNUSED_DAYS = 30
VECTORS, SCORES = "vectors-", "scores-"
"""How the name of a folder of a model's vectors, or of its scores, begins."""
_BATCH_ROWS = 2000
_BATCH_CHARACTERS = 4_000_000


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cache_folder() -> Path:
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "hfrecipes"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"{folder} cannot be made ({error.strerror}). Set HF_DATASETS_CACHE to another folder."
        ) from None
    return folder


def load(key: str) -> tuple[datasets.Dataset, dict[str, Any]] | None:
    """The rows and facts that were kept under the key, unless they are missing or damaged."""
    folder = cache_folder() / key
    try:
        facts = json.loads((folder / "facts.json").read_text("utf-8"))
        if (folder / "rows.arrow").stat().st_size != facts["bytes"]:
            return None
        table = MemoryMappedTable.from_file(str(folder / "rows.arrow"))
    except (OSError, ValueError, KeyError):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder)
    return datasets.Dataset(table, fingerprint=key), facts


def write(
    rows: Iterable[Row], schema: pa.Schema, key: str | None, facts_of: Callable[[], Row] = dict
) -> tuple[datasets.Dataset, dict[str, Any]]:
    """Keeps the rows under the key, or else under the digest of their file. Their folder is named once it is whole.

    The facts are asked for after the last row, and gain `content`: a digest that is the same in any file format.
    """
    cache, content = cache_folder(), hashlib.sha256()
    _remove_unused(cache.iterdir())
    with writing_to(cache), tempfile.TemporaryDirectory(prefix="partial-", dir=cache) as folder:
        path = Path(folder, "rows.arrow")
        with pa.OSFile(str(path), "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for batch in _batches(rows, schema, content, path.with_name("document")):
                writer.write_batch(batch)
        facts = {**facts_of(), "content": content.hexdigest(), "bytes": path.stat().st_size}
        path.with_name("facts.json").write_text(json.dumps(facts), "utf-8")
        key = key or file_digest(path)[:32]
        if (cache / key).exists() and load(key) is None:
            shutil.rmtree(cache / key, ignore_errors=True)
        with contextlib.suppress(OSError):  # Another process may have prepared the same rows first.
            path.parent.rename(cache / key)
    if kept := load(key):
        return kept[0], facts
    raise UserError(f"The rows cannot be kept in {cache}. Set HF_DATASETS_CACHE to another folder.")


def _batches(rows: Iterable[Row], schema: pa.Schema, content: Any, scratch: Path) -> Iterator[pa.RecordBatch]:
    """A row whose first cell is a `LongText`, or UTF-8 in a mapped file, goes alone and is not copied into memory."""
    batch, size, names = list[Row](), 0, [name for name in schema.names if name != "_place"]
    for row in rows:
        text = row.get(names[0])
        is_long = isinstance(text, LongText | memoryview)
        if batch and (is_long or len(batch) >= _BATCH_ROWS or size >= _BATCH_CHARACTERS):
            yield pa.RecordBatch.from_pylist(batch, schema)
            batch, size = [], 0
        if isinstance(text, LongText):
            _copy(text, scratch, content)
            with pa.memory_map(str(scratch)) as mapped:
                yield _around(mapped.read_buffer(), row, schema)
            scratch.unlink()
        elif is_long:
            yield _around(pa.py_buffer(text), row, schema)
        else:
            cells = ("\x1f".join(_digested(row.get(name)) for name in names) + "\0").encode()
            content.update(cells)
            batch.append(row)
            size += len(cells)
    if batch:
        yield pa.RecordBatch.from_pylist(batch, schema)


def _digested(cell: Any) -> str:
    return "\x1d" if cell is None else cell if isinstance(cell, str) else "\x1e".join(map(str, cell))


def _around(text: pa.Buffer, row: Row, schema: pa.Schema) -> pa.RecordBatch:
    first = pa.Array.from_buffers(pa.string(), 1, [None, pa.py_buffer(np.array([0, text.size], np.int32)), text])
    return pa.RecordBatch.from_pylist([row | {schema.names[0]: None}], schema).set_column(0, schema.field(0), first)


def _copy(text: LongText, path: Path, content: Any) -> None:
    with path.open("wb") as stream:
        for chunk in map(str.encode, text.file.chunks()):
            content.update(chunk)
            stream.write(chunk)
            if stream.tell() > MAX_DOCUMENT_BYTES:
                raise UserError(f"{text.file.name} is over 2 GB, the limit for a document. Split it into files.")


def _remove_unused(entries: Iterable[Path]) -> None:
    oldest = time.time() - UNUSED_DAYS * 86_400
    for entry in entries:
        with contextlib.suppress(OSError):
            is_whole = entry.name.startswith((VECTORS, SCORES)) or (entry / "rows.arrow").exists()
            if is_whole and entry.stat().st_mtime < oldest:
                shutil.rmtree(entry)
