"""Reads a source into a table of the recipe's columns, accounting for every row."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from hfrecipes.data import store
from hfrecipes.data.cells import RowMaker, with_maker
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


def read_table(
    source: Source, spec: Data, *, max_rows: int | None = None, reading: Reading | None = None, for_inputs: bool = False
) -> Table:
    """Reads every row of the source. `max_rows` caps a Hub stream, and nothing else."""
    spec = with_declared_labels(spec)
    request = Request(spec, for_inputs, reading=reading or Reading())
    settings = {key: value for key, value in vars(spec).items() if key not in _NOT_ABOUT_READING}
    if spec.labels is None:  # The fingerprints of stored runs were made without it.
        del settings["labels"]
    if spec.facts:
        settings["inputs"] = spec.inputs
    with file_errors():
        origin = locate(source, request, max_rows)
        encodings = request.reading.encodings
        files = [
            (file.name, file.in_folder, store.file_digest(file.path), encodings.get(file.path)) for file in origin.files
        ]
        rules = (request.reading.version, request.reading.keeps_unlabelled, for_inputs, _code_digest())
        key = store.digest(files, origin.name, settings, spec.declared_labels, rules) if files else None
        kept = store.load(key) if key else None
        rows, facts = kept or _prepare(origin, request, key, max_rows if origin.kind == "hub" else None)
    for message, level in facts["notices"].items():
        request.tell(message, level)
    if request.has(Since.FIELD_LAYOUTS):  # They may be guessed at first, and stated when the run resumes.
        del settings["names"]
    if facts["absent"]:
        rows = rows.remove_columns(facts["absent"], new_fingerprint=store.digest(rows._fingerprint, facts["absent"]))
    return Table(
        rows=rows,
        name=origin.name,
        kind=origin.kind,
        read=facts["read"],
        dropped=facts["dropped"],
        fingerprint=store.digest(facts["content"], settings),
        capped=facts["capped"],
        running_text=spec.is_running_text,
        chosen=facts["chosen"],
    )


@cache
def _code_digest() -> str:
    """Rows prepared by other reading code are never reused."""
    return store.digest([store.file_digest(path) for path in sorted(Path(__file__).parent.rglob("*.py"))])


@dataclass
class RowCounts:
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    present: set[str] = field(default_factory=set)
    first: list[Row] = field(default_factory=list)
    unwanted: int = 0
    """Of the dropped rows, those that the file itself says are none to learn."""
    advice: str = ""
    capped: bool = False

    def drop(self, reason: str, place: str) -> None:
        self.dropped[reason] += 1
        if len(self.places[reason]) < 5:
            self.places[reason].append(place)

    def describe(self, reason: str, name: str) -> str:
        places = [place.removeprefix(f"{name}, ") for place in self.places[reason]]
        more = ", …" if self.dropped[reason] > len(places) else ""
        return f"{reason} ({', '.join(places)}{more})"

    def report(self, name: str, request: Request) -> None:
        if not self.read:
            raise UserError(f"{name} has no rows.")
        dropped = self.dropped.total()
        if dropped == self.read or dropped - self.unwanted > self.read * request.spec.max_dropped:
            fix = "" if dropped == self.read else ", or go on without them with data.max_dropped=1"
            raise UserError(
                f"{name}: {dropped:,} of {counted(self.read, 'row')} would be dropped, mostly because "
                f"{self.describe(self.dropped.most_common(1)[0][0], name)}.\nCheck the file and its columns{fix}."
                + self.advice
            )
        if self.first and not request.for_inputs:
            check_sense(self.first, request)
            request.tell(f"As read, {shown_row(self.first[0], request.spec)}")
        for reason, count in self.dropped.items():
            request.warn(f"{name}: dropped {counted(count, 'row')}: {self.describe(reason, name)}.")
        for (noun, reason), count in (+request.unlearned).items():
            request.tell(f"{name}: {counted(count, noun)} not learned: {reason}.")


def schema_of(spec: Data, *more: str) -> pa.Schema:
    kinds = {name: _ARROW_TYPES[kind] for name, kind in spec.columns.items()}
    texts = ("prompt", "_place", "_group") if spec.prompt else ("_place", "_group")
    return pa.schema(kinds | dict.fromkeys((*texts, *more), pa.string()))


def _prepare(
    origin: Origin, request: Request, key: str | None, max_rows: int | None
) -> tuple[datasets.Dataset, dict[str, Any]]:
    spec = request.spec
    counts = RowCounts(present={"prompt"} if spec.prompt else set())
    history = [f"_{name}" for name in LABEL_HISTORY] if request.reading.keeps_unlabelled else []
    with store.writing(schema_of(spec, *history)) as writer:
        for open_part in origin.parts:
            before = counts.read
            part, maker = with_maker(open_part(), request)
            counts.present.update(maker.present if maker else ())
            for row in usable_rows(part, maker, request, counts, max_rows):
                writer.add(row)
                if len(counts.first) < CHECKED_ROWS:
                    counts.first.append(row)
            if counts.read == before and len(origin.parts) > 1:
                request.warn(f"{part.name} is empty.")
            if counts.dropped.total() > counts.read / 2:
                counts.advice = counts.advice or nearest_layout(part, request)
        counts.report(origin.name, request)
        facts = {
            "read": counts.read,
            "dropped": dict(counts.dropped),
            "capped": counts.capped,
            "absent": [name for name in (*spec.columns, *history) if name not in counts.present],
            "content": writer.content_digest,
            "notices": request.notices,
            "chosen": request.chosen,
        }
        return writer.keep(key, facts), facts


def usable_rows(
    part: Part, maker: RowMaker | None, request: Request, counts: RowCounts, max_rows: int | None = None
) -> Iterator[Row]:
    """The part's rows, each with its place and its group. The others are counted in `counts`."""
    spec = request.spec
    for index, record in enumerate(part.records()):
        if index == max_rows:
            counts.capped = True
            return
        if not record.broken and all(map(is_empty, record.cells.values())):
            continue
        counts.read += 1
        reason = record.unwanted
        counts.unwanted += bool(reason and not record.broken)
        if record.broken or maker is None:
            reason = _skip_or_stop(record, spec)
        elif not reason:
            try:
                row = maker.row(record.cells)
            except RowError as error:
                advice = "" if spec.declared_labels else nearest_layout(part, request)
                raise UserError(f"{record.place} {error}{advice}") from None
            reason = maker.problem(row)
            if not reason and not is_encodable(row):
                reason = _skip_or_stop(record._replace(broken="it holds a broken character"), spec)
            if not reason:
                maker.count_turns(row)
                yield {**row, "_place": record.place, "_group": maker.group(row, record.cells)}
        if reason:
            counts.drop(reason, record.place)


def _skip_or_stop(record: Record, spec: Data) -> str:
    if not spec.skip_bad_lines:
        raise UserError(
            f"{record.place} does not parse: {record.broken}.\nFix it, or skip such lines with data.skip_bad_lines=true"
        )
    return "does not parse"
