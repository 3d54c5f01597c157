"""Writes rows to a memory-mapped Arrow file, and keeps it under a key that changes with anything that made it."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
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
VECTORS = "vectors-"
"""How the name of a folder of a model's vectors begins."""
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


class RowWriter:
    """Collects rows in a folder of its own, which takes its final name only once it is whole."""

    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self._folder, self._schema = folder, schema
        self._sink = pa.OSFile(str(folder / "rows.arrow"), "wb")
        self._writer = pa.ipc.new_stream(self._sink, schema)
        self._batch: list[Row] = []
        self._characters = 0
        self._content = hashlib.sha256()

    def add(self, row: Row) -> None:
        pieces = []
        for name in self._schema.names:
            value = row.get(name)
            if isinstance(value, LongText):
                return self._add_long(row, name, value)
            if name != "_place":
                pieces.append(
                    "\x1d" if value is None else value if isinstance(value, str) else "\x1e".join(map(str, value))
                )
        content = ("\x1f".join(pieces) + "\0").encode()
        self._content.update(content)
        self._batch.append(row)
        self._characters += len(content)
        if len(self._batch) >= _BATCH_ROWS or self._characters >= _BATCH_CHARACTERS:
            self._flush()
        return None

    def add_bytes(self, row: Row, column: str, text: pa.Buffer) -> None:
        """Adds a row whose text is UTF-8 in a mapped file, without copying it into memory."""
        self._flush()
        offsets = pa.py_buffer(np.array([0, text.size], np.int32))
        arrays = [
            pa.Array.from_buffers(pa.string(), 1, [None, offsets, text])
            if field.name == column
            else pa.array([row.get(field.name)], field.type)
            for field in self._schema
        ]
        self._writer.write_batch(pa.record_batch(arrays, schema=self._schema))

    def _add_long(self, row: Row, column: str, text: LongText) -> None:
        path = self._folder / "document"
        with path.open("wb") as stream:
            for chunk in text.file.chunks():
                content = chunk.encode()
                self._content.update(content)
                stream.write(content)
                if stream.tell() > MAX_DOCUMENT_BYTES:
                    raise UserError(f"{text.file.name} is over 2 GB, the limit for a document. Split it into files.")
        with pa.memory_map(str(path)) as mapped:
            self.add_bytes(row, column, mapped.read_buffer())
        path.unlink()

    def _flush(self) -> None:
        if self._batch:
            self._writer.write_batch(pa.RecordBatch.from_pylist(self._batch, self._schema))
        self._batch, self._characters = [], 0

    @property
    def content_digest(self) -> str:
        """Of the rows without their places, so the same rows have the same digest in any file format."""
        return self._content.hexdigest()

    def close(self) -> None:
        if not self._sink.closed:
            self._writer.close()
            self._sink.close()

    def keep(self, key: str | None, facts: dict[str, Any]) -> datasets.Dataset:
        """Moves the rows into the cache: under the key, or else under the digest of their file."""
        self._flush()
        self.close()
        path = self._folder / "rows.arrow"
        key = key or file_digest(path)[:32]
        (self._folder / "facts.json").write_text(json.dumps({**facts, "bytes": path.stat().st_size}), "utf-8")
        target = self._folder.with_name(key)
        if target.exists() and load(key) is None:
            shutil.rmtree(target, ignore_errors=True)
        with contextlib.suppress(OSError):  # Another process may have prepared the same rows first.
            self._folder.rename(target)
        kept = load(key)
        if kept is None:
            raise UserError(f"The rows cannot be kept in {target.parent}. Set HF_DATASETS_CACHE to another folder.")
        return kept[0]


@contextlib.contextmanager
def writing(schema: pa.Schema) -> Iterator[RowWriter]:
    cache = cache_folder()
    _remove_unused(cache.iterdir())
    folder = Path(tempfile.mkdtemp(prefix="partial-", dir=cache))
    try:
        with writing_to(cache), contextlib.closing(RowWriter(folder, schema)) as writer:
            yield writer
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_unused(entries: Iterable[Path]) -> None:
    oldest = time.time() - UNUSED_DAYS * 86_400
    for entry in entries:
        with contextlib.suppress(OSError):
            is_whole = entry.name.startswith(VECTORS) or (entry / "rows.arrow").exists()
            if is_whole and entry.stat().st_mtime < oldest:
                shutil.rmtree(entry)
