"""A bulk job owns its output: one process writes it, and only the same job goes on with it."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hfrecipes.data.inputs import InputRow
from hfrecipes.data.workbooks import check_fits_sheet, write_workbook
from hfrecipes.errors import UserError
from hfrecipes.generate.output_file import ADDED, OutputFile
from hfrecipes.limits import MAX_SHEET_ROWS
from hfrecipes.runs.writing import Json, to_json, write_atomically

logger = logging.getLogger("hfrecipes")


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
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._folder / "lock", timeout=0).acquire()
        except Timeout:
            raise UserError(
                f"Another process is writing {self.path}. Wait for it, or choose another --output."
            ) from None
        with lock:
            done = self._begin(json.loads(to_json(identity)), resume)
            yield done
            if self._is_workbook:
                if done < self.rows or not self.path.exists():
                    write_workbook(self.path, self._sheet_rows())
                (self._folder / "finished").touch()

    def _begin(self, identity: Json, resume: bool) -> int:
        record, finished = self._folder / "job.json", self._folder / "finished"
        if self._is_workbook and finished.exists() and not (resume or self.path.exists()):  # Its workbook was deleted.
            self.output.path.unlink(missing_ok=True)
        begun = self.output.path.exists() and self.output.path.stat().st_size > 0
        if not resume and (begun or (self._is_workbook and self.path.exists())):
            state = "already exists" if self.path.exists() else "has been begun"
            raise UserError(f"{self.path} {state}. Add --resume to go on with it, or choose another --output.")
        if self._is_workbook and self.path.exists() and not begun:
            raise UserError(f"{self.path} is no workbook that this job began. Choose another --output.")
        if begun and record.exists():
            _check_same(self.path, json.loads(record.read_bytes()), identity)
        elif begun:
            logger.warning(
                f"Nothing records which model and options wrote {self.path}, so only its inputs are checked."
            )
        done = self.output.resume(self._read()) if begun else 0
        write_atomically(record, to_json(identity))
        finished.unlink(missing_ok=True)
        return done

    def _sheet_rows(self) -> Iterator[Sequence[object]]:
        yield self.output.header
        inputs = (request for request in self._read() for _ in range(self._samples))
        for request, (record, _) in zip(inputs, self.output.records(), strict=True):
            results = [record[name] for name in self.output.added]
            check_fits_sheet(results, f"The output for {request.place}, which is kept in {self.output.path},")
            yield [*(request.cells.get(column) for column in self.output.names), *results]


def _check_same(path: Path, before: Mapping[str, object], now: Mapping[str, object]) -> None:
    for name in [name for name in before if before[name] != now.get(name)] + sorted(now.keys() - before.keys()):
        was = f"another {name}" if name in ("model", "recipe") else f"{name}={before.get(name)}, not {now.get(name)}"
        raise UserError(f"{path} was begun with {was}. Give the same to resume it, or choose another --output.")
