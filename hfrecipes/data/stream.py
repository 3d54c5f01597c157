"""Reads a source a block of rows at a time, as often as needed, and keeps none of it."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hfrecipes.data import plain
from hfrecipes.data.declared import with_declared_labels
from hfrecipes.data.overlap import near_duplicates, prose, source_column
from hfrecipes.data.plain import LongText
from hfrecipes.data.records import Part, Reading, Record, Request, as_text
from hfrecipes.data.sources import Source, file_errors, locate
from hfrecipes.data.spec import Data, Row
from hfrecipes.data.table import RowReader, Table

BLOCK_CHARACTERS = 2_000_000
BLOCK_ROWS = 10_000
PIECE_BYTES = 16_000
"""A plain text file is streamed as documents of about this size."""


@dataclass
class Block:
    rows: list[Row]
    read: int
    dropped: Counter[str]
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
                self._held_out += map(prose, table.column(column))

    def _unseen(self, rows: list[Row]) -> list[Row]:
        if not self._held_out:
            return rows
        texts = [*self._held_out, *(prose(row.get(self._column)) for row in rows)]
        first = near_duplicates(texts, len(texts))[len(self._held_out) :]
        return list(itertools.compress(rows, first >= len(self._held_out)))

    def blocks(self, shuffle: str | None = None) -> Iterator[Block]:
        """`shuffle` seeds the order of the files."""
        parts = list(self._origin.parts)
        if shuffle is not None:
            random.Random(shuffle).shuffle(parts)
        return self._blocks(RowReader(self._origin, self._request), parts)

    def _blocks(self, reader: RowReader, parts: Sequence[Callable[[], Part]]) -> Iterator[Block]:
        rows, size = [], 0
        with file_errors():
            for row in reader.rows(self._in_pieces(open_part()) for open_part in parts):
                rows.append(row)
                size += sum(len(as_text(value)) for value in row.values())
                if size >= BLOCK_CHARACTERS or len(rows) >= BLOCK_ROWS:
                    yield Block(self._unseen(rows), reader.read, reader.dropped.copy())
                    rows, size = [], 0
        yield Block(self._unseen(rows), reader.read, reader.dropped)

    def _in_pieces(self, part: Part) -> Part:
        return replace(part, records=partial(_pieces, part)) if part.plain and self.spec.is_running_text else part

    def head(self) -> Table:
        """The first block. The held-out rows come from it, and so do a vocabulary and labels."""
        reader = RowReader(self._origin, self._request)
        rows, facts = reader.keep(next(self._blocks(reader, self._origin.parts)).rows, None)
        sizes = [(file.name, file.path.stat().st_size) for file in self._origin.files]
        return reader.table(rows, facts | {"capped": True}, sizes)


def _pieces(part: Part) -> Iterator[Record]:
    for record in part.records():
        ((column, text),) = record.cells.items()
        chunks, rest, done = text.file.chunks() if isinstance(text, LongText) else [text], b"", 0
        for chunk in chunks:
            content = rest + chunk.encode()
            *bounds, (last, _) = plain.cut(memoryview(content), PIECE_BYTES)
            for start, end in bounds:
                yield Record({column: content[start:end].decode()}, f"{record.place}, from byte {done + start:,}")
            rest, done = content[last:], done + last
        yield Record({column: rest.decode()}, f"{record.place}, from byte {done:,}" if done else record.place)
