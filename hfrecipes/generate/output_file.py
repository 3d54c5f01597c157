"""Writes a bulk job's rows as they come, and finds where a broken job stopped."""

import csv
import io
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hfrecipes.data.inputs import InputRow
from hfrecipes.errors import UserError
from hfrecipes.escaping import as_cell
from hfrecipes.generate.batches import Generation
from hfrecipes.runs.writing import Json, to_json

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
