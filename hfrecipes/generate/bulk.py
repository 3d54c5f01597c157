"""A bulk job and its output file: one process writes it row by row, and only the same job goes on with it."""

import csv
import io
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from hfrecipes.data.inputs import InputRow
from hfrecipes.data.store import file_digest
from hfrecipes.data.workbooks import as_workbook, check_fits_sheet
from hfrecipes.errors import UserError, writing_to
from hfrecipes.generate.batches import Generation
from hfrecipes.limits import MAX_SHEET_ROWS
from hfrecipes.runs.writing import Json, to_json, write_atomically
from hfrecipes.terminal import as_cell

logger = logging.getLogger("hfrecipes")

ADDED = ("output", "status", "note")
ADDED_BY_CLASSIFIERS = (*ADDED, "confidence")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}


def column_names(columns: Iterable[str], added: Sequence[str]) -> dict[str, str]:
    """The user's columns keep their names, but for any that ours need, which get `input_` in front."""
    names = {column: column for column in columns}
    for column in names.keys() & set(added):
        while names[column] in added or (names[column] != column and names[column] in names):
            names[column] = f"input_{names[column]}"
    return names


def as_record(generation: Generation, names: Mapping[str, str], added: Sequence[str]) -> Json:
    cells = {names[column]: value for column, value in generation.columns.items()}
    fields = {field_column(name): value for name, value in generation.fields.items()}
    return cells | {
        name: getattr(generation, name) if name in ADDED_BY_CLASSIFIERS else fields.get(name) for name in added
    }


def field_column(name: str) -> str:
    return f"field_{name}" if name in ADDED_BY_CLASSIFIERS else name


def as_json(generation: Generation) -> Json:
    added = ADDED if generation.confidence is None else ADDED_BY_CLASSIFIERS
    names = column_names(generation.columns, ("input", *added))
    return {"input": generation.input, **as_record(generation, names, added)}


class OutputFile:
    def __init__(
        self, path: Path, columns: Sequence[str], samples: int, *, mark_utf8: bool = False, added: Sequence[str] = ADDED
    ) -> None:
        if path.suffix.lower() not in _DELIMITERS:
            raise UserError(f"Cannot write {path}: --output takes a .csv, .tsv, .jsonl or .xlsx file.")
        self.path, self.samples, self.mark_utf8 = path, samples, mark_utf8
        self.delimiter = _DELIMITERS[path.suffix.lower()]
        self.added = added
        self.names = column_names(columns, self.added)
        self.header = [*self.names.values(), *self.added]
        self.statuses: Counter[str] = Counter()
        for column, name in self.names.items():
            if column != name:
                logger.warning(f"The input's column {column} is written as {name}, since the results need its name.")

    def resume(self, requests: Iterable[InputRow]) -> int:
        """Returns how many inputs the file already has, and drops what a kill left of the next one."""
        inputs = iter(requests)
        request = next(inputs, None)
        done = keep = 0
        pending: list[str] = []
        for record, end in self.records():
            if request is None or not self._matches(record, request):
                raise self._mismatch(done)
            pending.append(record["status"])
            if len(pending) == self.samples:
                self.statuses.update(pending)
                done, keep, pending = done + 1, end, []
                request = next(inputs, None)
        if not self._is_cut_short(keep, request):
            raise self._mismatch(done)
        os.truncate(self.path, keep)
        return done

    def _mismatch(self, done: int) -> UserError:
        return UserError(
            f"{self.path} does not match the input at row {done + 1:,}, so it cannot be resumed. "
            "Give the same --data and --samples as before, or choose another --output."
        )

    def _is_cut_short(self, start: int, request: InputRow | None) -> bool:
        """Whether the file from byte `start` on begins as this input's record does. Anything else is the user's."""
        with self.path.open("rb") as file:
            file.seek(start)
            if request is None:
                return not file.read(1)
            cells = {self.names[column]: value for column, value in request.cells.items()}
            record = self._render([cells | {self.added[0]: "RESULT"}], first=not start)
            opening = record.rpartition("RESULT")[0].removesuffix('"').encode()
            return opening.startswith(file.read(len(opening)))

    def write(self, generations: Sequence[Generation]) -> None:
        records = [as_record(generation, self.names, self.added) for generation in generations]
        try:
            with self.path.open("ab") as file:
                file.write(self._render(records, first=not file.tell()).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise UserError(f"Cannot write {self.path}: {error.strerror}. Fix that, then add --resume.") from error
        self.statuses.update(generation.status for generation in generations)

    def _render(self, records: list[Json], *, first: bool) -> str:
        if self.delimiter is None:
            return "".join(to_json(record) + "\n" for record in records)
        text = io.StringIO()
        rows = [[record.get(name) for name in self.header] for record in records]
        if first:
            text.write("\ufeff" if self.mark_utf8 else "")
            rows.insert(0, list(self.header))
        csv.writer(text, delimiter=self.delimiter).writerows([as_cell(value) for value in row] for row in rows)
        return text.getvalue()

    def _matches(self, record: Mapping[str, Any], request: InputRow) -> bool:
        render = (lambda value: json.loads(to_json(value))) if self.delimiter is None else as_cell
        same = (record.get(self.names[column]) == render(value) for column, value in request.cells.items())
        return "status" in record and all(same)

    def records(self) -> Iterator[tuple[Json, int]]:
        """Each whole record, and the byte at which it ends."""
        end = 0

        def whole_lines() -> Iterator[str]:
            nonlocal end
            with self.path.open("rb") as file:
                for line in file:
                    if line.endswith(b"\n"):
                        end += len(line)
                        yield line.decode("utf-8-sig" if end == len(line) else "utf-8")

        try:
            if self.delimiter is None:
                yield from ((dict(json.loads(line)), end) for line in whole_lines())
                return
            csv.field_size_limit(2**31 - 1)
            rows = csv.reader(whole_lines(), delimiter=self.delimiter, strict=True)
            header = [as_cell(name) for name in self.header]
            if next(rows, header) != header:
                raise ValueError("it has other columns")
            yield from ((dict(zip(self.header, row, strict=True)), end) for row in rows)
        except (ValueError, TypeError, csv.Error) as error:
            if "unexpected end of data" not in str(error):  # That one is a kill in the middle of a quoted cell.
                raise UserError(f"{self.path} cannot be resumed ({error}). Choose another --output.") from error


class BulkJob:
    """What it keeps is in a hidden folder beside the output. A workbook's rows wait there until all are done."""

    def __init__(
        self,
        path: Path,
        read: Callable[[], Iterable[InputRow]],
        samples: int,
        *,
        mark_utf8: bool,
        added: Sequence[str] = ADDED,
    ) -> None:
        self.path, self._read, self._samples = path, read, samples
        self._folder, self._is_workbook = path.with_name(f".{path.name}.job"), path.suffix.lower() == ".xlsx"
        self._record, self._finished = self._folder / "job.json", self._folder / "finished"
        # Reading it all once finds a broken line before any work is done, and every column for the header.
        columns: dict[str, None] = {}
        self.rows = 0
        for request in read():
            columns |= dict.fromkeys(request.cells)
            self.rows += 1
            if self._is_workbook:
                check_fits_sheet(request.cells.values(), request.place)
        if self._is_workbook and self.rows * samples >= MAX_SHEET_ROWS:
            raise UserError(f"A workbook's limit is {MAX_SHEET_ROWS:,} rows. Write a .csv or .jsonl file.")
        file = self._folder / "rows.jsonl" if self._is_workbook else path
        self.output = OutputFile(file, list(columns), samples, mark_utf8=mark_utf8, added=added)

    @contextmanager
    def claimed(self, identity: Json, *, resume: bool) -> Iterator[int]:
        """Yields how many inputs are done. `identity` is whatever the outputs depend on, besides the inputs."""
        self._check_is_ours()
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._folder / "lock", timeout=0).acquire()
        except Timeout:
            raise UserError(
                f"Another process is writing {self.path}. Wait for it, or choose another --output."
            ) from None
        with lock:
            yield self._begin(json.loads(to_json(identity)), resume)
            if self._is_workbook:
                self._check_is_ours()  # The job may have taken hours.
                with writing_to(self.path):
                    write_atomically(self.path, as_workbook(self._sheet_rows()))
                write_atomically(self._finished, file_digest(self.path))

    def _check_is_ours(self) -> None:
        if not _has_content(self.path):
            return
        if not (self._finished if self._is_workbook else self._record).exists():
            raise UserError(f"{self.path} already exists, and no job has a record of it. Choose another --output.")
        if self._is_workbook and self._finished.read_text() != file_digest(self.path):
            raise UserError(f"{self.path} has been changed since a job wrote it. Choose another --output.")

    def _begin(self, identity: Json, resume: bool) -> int:
        if self._finished.exists() and not self.path.exists():  # Its workbook was deleted.
            self._finished.unlink()
            if not resume:
                self.output.path.unlink(missing_ok=True)
        if not (self._record.exists() and _has_content(self.output.path)):
            write_atomically(self._record, to_json(identity))
            return 0
        if not resume:
            state = "already exists" if self.path.exists() else "has been begun"
            raise UserError(f"{self.path} {state}. Add --resume to go on with it, or choose another --output.")
        _check_same(self.path, json.loads(self._record.read_bytes()), identity)
        return self.output.resume(self._read())

    def _sheet_rows(self) -> Iterator[Sequence[object]]:
        yield self.output.header
        inputs = (request for request in self._read() for _ in range(self._samples))
        for request, (record, _) in zip(inputs, self.output.records(), strict=True):
            results = [record[name] for name in self.output.added]
            check_fits_sheet(results, f"The output for {request.place}, which is kept in {self.output.path},")
            yield [*(request.cells.get(column) for column in self.output.names), *results]


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _check_same(path: Path, before: Mapping[str, object], now: Mapping[str, object]) -> None:
    changed = [name for name in before if before[name] != now.get(name)] + sorted(now.keys() - before.keys())
    if changed:
        name = changed[0]
        was = f"another {name}" if name in ("model", "recipe") else f"{name}={before.get(name)}, not {now.get(name)}"
        raise UserError(f"{path} was begun with {was}. Give the same to resume it, or choose another --output.")
