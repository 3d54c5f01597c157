"""Reads a source into a table of the recipe's columns, accounting for every row."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfrecipes.data import store
from hfrecipes.data.blanks import checked_records
from hfrecipes.data.cells import RowMaker
from hfrecipes.data.checks import CHECKED_ROWS, check_sense, shown_row
from hfrecipes.data.columns import LABEL_HISTORY
from hfrecipes.data.declared import with_declared_labels
from hfrecipes.data.layouts import nearest_layout
from hfrecipes.data.records import Part, Reading, Record, Request, RowError, counted, is_empty, is_encodable
from hfrecipes.data.sources import Kind, Origin, Source, file_errors, locate
from hfrecipes.data.spec import TEXT_OR_TURNS, Data, Row
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError

# Settings that come into play only before or after reading, and so must not make the rows be read again.
_NOT_ABOUT_READING = {"sample", "hub", "hub_rows", "public", "inputs", "streaming", "mix", "mix_share"}
_NOT_ABOUT_READING |= {"limit", "eval_limit", "eval_size", "unlabelled", "declared_labels"}
_BYTES_A_BATCH = 500_000  # As Python lists, a text's tokens take some twenty times its size.
_ARROW_TYPES: dict[Any, pa.DataType] = {
    str: pa.string(),
    object: pa.string(),
    list: pa.list_(pa.string()),
    dict: pa.list_(pa.list_(pa.string())),
    **dict.fromkeys([list[dict], TEXT_OR_TURNS], pa.list_(pa.struct({"role": pa.string(), "content": pa.string()}))),
}


@dataclass(frozen=True)
class Table:
    rows: datasets.Dataset
    """The recipe's columns that are present, `prompt` if one is set, `_place`, and `_group`."""
    name: str
    """For display. It holds no local directory."""
    kind: Kind
    read: int
    """Rows read, used or dropped. One whose cells are all empty is not a row."""
    dropped: dict[str, int]
    fingerprint: str
    """Of the rows and the settings that made them."""
    capped: bool
    """Reading stopped at `max_rows` before the stream's end."""
    running_text: bool = False
    """Each row is a document and nothing more, so a long one may be cut into passages."""
    chosen: dict[str, str] = field(default_factory=dict)
    """Settings that name the columns that were guessed, for reading other files in the same way."""

    @property
    def rows_a_batch(self) -> int:
        """Judged by the bytes of a few."""
        few = self.rows.with_format("arrow")[:: max(1, len(self.rows) // 8)]
        return max(1, min(256, _BYTES_A_BATCH * len(few) // max(1, int(few.nbytes))))

    def __iter__(self) -> Iterator[Row]:
        """`datasets` makes one row at a time, which is several times as slow."""
        for batch in self.rows.with_format("arrow").iter(self.rows_a_batch):
            yield from batch.to_pylist()

    def column(self, name: str) -> Iterator[Any]:
        alone = replace(self, rows=self.rows.select_columns(name))
        for batch in alone.rows.with_format("arrow").iter(alone.rows_a_batch):
            yield from batch.column(0).to_pylist()


def read_table(
    source: Source, spec: Data, *, max_rows: int | None = None, reading: Reading | None = None, for_inputs: bool = False
) -> Table:
    """Reads every row of the source. `max_rows` caps a Hub stream, and nothing else."""
    spec = with_declared_labels(spec)
    request = Request(spec, for_inputs, reading=reading or Reading())
    settings = {key: value for key, value in vars(spec).items() if key not in _NOT_ABOUT_READING}
    for name in ("labels", "partly_labelled"):  # The fingerprints of stored runs were made without them.
        if settings[name] is None:
            del settings[name]
    if spec.facts:
        settings["inputs"] = spec.inputs
    with file_errors():
        origin = locate(source, request, max_rows)
        encodings = request.reading.encodings
        files = [
            (file.name, file.in_folder, store.file_digest(file.path), encodings.get(file.path)) for file in origin.files
        ]
        reading = request.reading
        rules = (reading.version, reading.keeps_unlabelled, reading.answer_columns, for_inputs, _code_digest())
        key = store.digest(files, origin.name, settings, spec.declared_labels, rules) if files else None
        reader = RowReader(origin, request, max_rows if origin.kind == "hub" else None)
        parts = (open_part() for open_part in origin.parts)
        rows, facts = (store.load(key) if key else None) or reader.keep(reader.rows(parts), key)
    for message, level in facts["notices"].items():
        request.tell(message, level)
    if request.has(Since.FIELD_LAYOUTS):  # They may be guessed at first, and stated when the run resumes.
        del settings["names"]
    return reader.table(rows, facts, settings)


@cache
def _code_digest() -> str:
    """Rows prepared by other reading code are never reused."""
    return store.digest([store.file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


def schema_of(spec: Data, *more: str) -> pa.Schema:
    kinds = {name: _ARROW_TYPES[kind] for name, kind in spec.columns.items()}
    texts = ("prompt", "_place", "_group") if spec.prompt else ("_place", "_group")
    return pa.schema(kinds | dict.fromkeys((*texts, *more), pa.string()))


class RowReader:
    """One pass over a source, in which every row is either given or counted as dropped."""

    def __init__(self, origin: Origin, request: Request, max_rows: int | None = None) -> None:
        self._origin, self._request, self._max_rows = origin, request, max_rows
        self.read, self.dropped, self.capped = 0, Counter[str](), False
        self._unwanted = 0  # Of the dropped rows, those that the file itself says are none to learn.
        self._places: dict[str, list[str]] = defaultdict(list)
        self._first: list[Row] = []
        self._present: set[str] = set()
        self._advice = ""

    def rows(self, parts: Iterable[Part]) -> Iterator[Row]:
        """The usable rows, each with its place and its group."""
        for part in parts:
            maker, before = RowMaker(part, self._request), self.read
            for index, record in enumerate(checked_records(maker.part, self._request)):
                if index == self._max_rows:
                    self.capped = True
                    break
                if record.broken or not all(map(is_empty, record.cells.values())):
                    yield from self._usable(record, maker)
            if self.read == before and len(self._origin.parts) > 1:
                self._request.warn(f"{part.name} is empty.")
            if self.dropped.total() > self.read / 2:
                self._advice = self._advice or nearest_layout(maker.part, self._request)

    def _usable(self, record: Record, maker: RowMaker) -> list[Row]:
        self.read += 1
        self._unwanted += bool(record.unwanted and not record.broken)
        spec, broken = self._request.spec, record.broken
        try:
            row, reason = (Row(), record.unwanted) if broken or record.unwanted else maker.row(record.cells)
        except RowError as error:
            advice = "" if spec.declared_labels else nearest_layout(maker.part, self._request)
            raise UserError(f"{record.place} {error}{advice}") from None
        if not (reason or is_encodable(row)):
            broken = "it holds a broken character"
        if broken and not spec.skip_bad_lines:
            raise UserError(
                f"{record.place} does not parse: {broken}.\nFix it, or skip such lines with data.skip_bad_lines=true"
            )
        if reason := "does not parse" if broken else reason:
            self.dropped[reason] += 1
            if len(self._places[reason]) < 5:
                self._places[reason].append(record.place.removeprefix(f"{self._origin.name}, "))
            return []
        maker.count_turns(row)
        row |= {"_place": record.place, "_group": maker.group(row, record.cells)}
        self._present.update(row)
        if len(self._first) < CHECKED_ROWS:
            self._first.append(row)
        return [row]

    def keep(self, rows: Iterable[Row], key: str | None) -> tuple[datasets.Dataset, dict[str, Any]]:
        history = [f"_{name}" for name in LABEL_HISTORY] if self._request.reading.keeps_unlabelled else []
        return store.write(rows, schema_of(self._request.spec, *history), key, self._report)

    def table(self, rows: datasets.Dataset, facts: dict[str, Any], made_by: object) -> Table:
        if absent := [name for name in rows.column_names if name not in facts["present"]]:
            rows = rows.remove_columns(absent, new_fingerprint=store.digest(rows._fingerprint, absent))
        return Table(
            rows,
            self._origin.name,
            self._origin.kind,
            fingerprint=store.digest(facts["content"], made_by),
            running_text=self._request.spec.is_running_text,
            **{name: facts[name] for name in ("read", "dropped", "capped", "chosen")},
        )

    def _describe(self, reason: str) -> str:
        more = ", …" if self.dropped[reason] > len(self._places[reason]) else ""
        return f"{reason} ({', '.join(self._places[reason])}{more})"

    def _report(self) -> dict[str, Any]:
        """Refuses the reading, or tells of it and gives the facts that are kept with its rows."""
        name, request, dropped = self._origin.name, self._request, self.dropped.total()
        if not self.read:
            raise UserError(f"{name} has no rows.")
        if dropped == self.read or dropped - self._unwanted > self.read * request.spec.max_dropped:
            fix = "" if dropped == self.read else ", or go on without them with data.max_dropped=1"
            raise UserError(
                f"{name}: {dropped:,} of {counted(self.read, 'row')} would be dropped, mostly because "
                f"{self._describe(self.dropped.most_common(1)[0][0])}.\nCheck the file and its columns{fix}."
                + self._advice
            )
        if not request.for_inputs:
            check_sense(self._first, request)
            request.tell(f"As read, {shown_row(self._first[0], request.spec)}")
        for reason, count in self.dropped.items():
            request.warn(f"{name}: dropped {counted(count, 'row')}: {self._describe(reason)}.")
        for (noun, reason), count in (+request.unlearned).items():
            request.tell(f"{name}: {counted(count, noun)} not learned: {reason}.")
        counts = {"read": self.read, "dropped": dict(self.dropped), "capped": self.capped}
        return counts | {"present": sorted(self._present), "notices": request.notices, "chosen": request.chosen}
