"""Reads a source a block of rows at a time, as often as needed, and keeps none of it."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from hfrecipes.data import plain, store
from hfrecipes.data.cells import with_maker
from hfrecipes.data.checks import CHECKED_ROWS
from hfrecipes.data.declared import with_declared_labels
from hfrecipes.data.overlap import cells_of, near_duplicates, prose, source_column
from hfrecipes.data.plain import LongText
from hfrecipes.data.records import Part, Reading, Record, Request, as_text
from hfrecipes.data.sources import Source, file_errors, locate
from hfrecipes.data.spec import Data, Row
from hfrecipes.data.table import (
    RowCounts,
    Table,
    schema_of,
    usable_rows,
)

BLOCK_CHARACTERS = 2_000_000
BLOCK_ROWS = 10_000
PIECE_BYTES = 16_000
"""A plain text file is streamed as documents of about this size."""


@dataclass
class Block:
    rows: list[Row] = field(default_factory=list)
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    """Both count from the start of the source."""


class RowStream:
    def __init__(self, source: Source, spec: Data, reading: Reading | None = None) -> None:
        self.spec = with_declared_labels(spec)
        self._request = Request(self.spec, reading=reading or Reading())
        with file_errors():
            self._origin = locate(source, self._request)
        self._column, self._held_out = "", list[str]()

    def leave_out_near_duplicates(self, held_out: Sequence[Table]) -> None:
        """From now on, no block has a row that is nearly one of these."""
        for table in held_out:
            if column := source_column(table.rows.column_names, self.spec):
                self._column = column
                self._held_out += map(prose, cells_of(table, column))

    def _unseen(self, rows: list[Row]) -> list[Row]:
        if not self._held_out:
            return rows
        texts = [*self._held_out, *(prose(row.get(self._column)) for row in rows)]
        first = near_duplicates(texts, len(texts))[len(self._held_out) :]
        return list(itertools.compress(rows, first >= len(self._held_out)))

    def blocks(self, shuffle: str | None = None) -> Iterator[Block]:
        """`shuffle` seeds the order of the files."""
        counts, block, size = RowCounts(), Block(), 0
        parts = list(self._origin.parts)
        if shuffle is not None:
            random.Random(shuffle).shuffle(parts)
        with file_errors():
            for open_part in parts:
                part, maker = with_maker(open_part(), self._request)
                for row in usable_rows(
                    replace(part, records=partial(self._records, part)), maker, self._request, counts
                ):
                    block.rows.append(row)
                    size += sum(len(as_text(value)) for value in row.values())
                    if size >= BLOCK_CHARACTERS or len(block.rows) >= BLOCK_ROWS:
                        yield Block(self._unseen(block.rows), counts.read, counts.dropped.copy())
                        block, size = Block(), 0
        yield Block(self._unseen(block.rows), counts.read, counts.dropped)

    def _records(self, part: Part) -> Iterator[Record]:
        for record in part.records():
            if not (part.plain and self.spec.is_running_text):
                yield record
                continue
            ((column, text),) = record.cells.items()
            chunks, rest, done = text.file.chunks() if isinstance(text, LongText) else [text], b"", 0
            for chunk in chunks:
                content = rest + chunk.encode()
                *bounds, (last, _) = plain.cut(memoryview(content), PIECE_BYTES)
                for start, end in bounds:
                    yield Record({column: content[start:end].decode()}, f"{record.place}, from byte {done + start:,}")
                rest, done = content[last:], done + last
            yield Record({column: rest.decode()}, f"{record.place}, from byte {done:,}" if done else record.place)

    def head(self) -> Table:
        """The first block. The held-out rows come from it, and so do a vocabulary and labels."""
        block, origin = next(self.blocks()), self._origin
        with store.writing(schema_of(self.spec)) as writer:
            for row in block.rows:
                writer.add(row)
            sizes = [(file.name, file.path.stat().st_size) for file in origin.files]
            fingerprint, rows = store.digest(writer.content_digest, sizes), writer.keep(None, {})
        RowCounts(block.read, block.dropped, first=block.rows[:CHECKED_ROWS]).report(origin.name, self._request)
        absent = [name for name in self.spec.columns if not any(name in row for row in block.rows)]
        rows = rows.remove_columns(absent, new_fingerprint=store.digest(rows._fingerprint, absent)) if absent else rows
        return Table(
            rows,
            origin.name,
            origin.kind,
            block.read,
            dict(block.dropped),
            fingerprint,
            True,
            self.spec.is_running_text,
            self._request.chosen,
        )
