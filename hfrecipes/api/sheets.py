"""A command's table of results, as a new CSV file or workbook."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

from hfrecipes.data.workbooks import check_fits_sheet, write_workbook
from hfrecipes.errors import UserError
from hfrecipes.escaping import as_cell
from hfrecipes.limits import MAX_SHEET_ROWS
from hfrecipes.runs.writing import write_atomically


def check_new_sheet(path: Path) -> None:
    """Before the work, which would be lost."""
    if path.suffix.lower() not in (".csv", ".xlsx") or path.exists() or not path.parent.is_dir():
        raise UserError(f"Cannot write {path}. --output takes a new .csv or .xlsx file in a folder that exists.")
    path.touch()
    path.unlink()


def write_sheet(path: Path, rows: Sequence[Sequence[object]], *, mark_utf8: bool = False) -> None:
    if path.suffix.lower() == ".csv":
        csv.writer(text := io.StringIO()).writerows(map(as_cell, row) for row in rows)
        write_atomically(path, ("\ufeff" if mark_utf8 else "") + text.getvalue())
        return
    if len(rows) > MAX_SHEET_ROWS:
        raise UserError(f"A workbook's limit is {MAX_SHEET_ROWS:,} rows. Write a .csv file.")
    for number, row in enumerate(rows, 1):
        check_fits_sheet(row, f"Row {number:,} of {path}")
    write_workbook(path, rows)
