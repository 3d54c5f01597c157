"""A bulk job owns its output: one process writes it, and only the same job goes on with it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hfrecipes.data.inputs import InputRow
from hfrecipes.data.store import file_digest
from hfrecipes.data.workbooks import as_workbook, check_fits_sheet
from hfrecipes.errors import UserError, writing_to
from hfrecipes.generate.output_file import ADDED, OutputFile
from hfrecipes.limits import MAX_SHEET_ROWS
from hfrecipes.runs.writing import Json, to_json, write_atomically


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
    for name in [name for name in before if before[name] != now.get(name)] + sorted(now.keys() - before.keys()):
        was = f"another {name}" if name in ("model", "recipe") else f"{name}={before.get(name)}, not {now.get(name)}"
        raise UserError(f"{path} was begun with {was}. Give the same to resume it, or choose another --output.")
