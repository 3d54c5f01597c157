"""Writes a command's table of results as a CSV file or a workbook, and never over the user's own."""

import csv
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.data.records import Request
from hfrecipes.data.sources import locate
from hfrecipes.data.workbooks import as_workbook, check_fits_sheet
from hfrecipes.errors import UserError, writing_to
from hfrecipes.limits import MAX_SHEET_ROWS
from hfrecipes.recipe.catalog import find_sample, is_sample
from hfrecipes.runs.writing import write_atomically
from hfrecipes.terminal import as_cell


def check_not_input(output: Path, data: Any, resolved: ResolvedRecipe) -> None:
    """Refuses a file that cannot be made, or that reading `data` would take in, by any path or link."""
    is_new = not output.exists()
    if is_new:
        output.touch()  # For the listing of a folder or a glob to find.
    try:
        source = find_sample(resolved.file, data) if is_sample(data) else data
        inputs = (
            () if source is None else locate(source, Request(resolved.recipe.data, for_inputs=True, quiet=True)).files
        )
        if any(output.samefile(file.path) for file in inputs):
            raise UserError(f"{output} {'would be' if is_new else 'is'} read as an input. Choose another --output.")
    finally:
        if is_new and not output.stat().st_size:  # Another job may have begun it since.
            output.resolve().unlink()


def check_new_sheet(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".xlsx") or os.path.lexists(path) or not path.parent.is_dir():
        raise UserError(f"Cannot write {path}. --output takes a new .csv or .xlsx file in a folder that exists.")


def write_sheet(
    path: Path, rows: Sequence[Sequence[object]], *, mark_utf8: bool = False, choices: Mapping[int, Sequence[str]] = {}
) -> None:
    """In a workbook, each column that has `choices` offers them in a drop-down."""
    check_new_sheet(path)  # It may have appeared during the work.
    if path.suffix.lower() == ".csv":
        csv.writer(text := io.StringIO()).writerows(map(as_cell, row) for row in rows)
        write_atomically(path, ("\ufeff" if mark_utf8 else "") + text.getvalue())
        return
    if len(rows) > MAX_SHEET_ROWS:
        raise UserError(f"A workbook's limit is {MAX_SHEET_ROWS:,} rows. Write a .csv file.")
    for number, row in enumerate(rows, 1):
        check_fits_sheet(row, f"Row {number:,} of {path}")
    with writing_to(path):
        write_atomically(path, as_workbook(rows, choices))
