"""Writes a table as an xlsx workbook, in which text stays text."""

import datetime
import io
import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from hfrecipes.data.records import SheetCell
from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_SHEET_CELL_CHARACTERS

# What XML cannot hold, and text that looks like its escape.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_fits_sheet(values: Iterable[Any], place: str) -> None:
    """openpyxl would cut the cell in silence."""
    if any(isinstance(text := _storable(value), str) and len(text) > MAX_SHEET_CELL_CHARACTERS for value in values):
        raise UserError(
            f"{place} has a cell of more than {MAX_SHEET_CELL_CHARACTERS:,} characters, the limit of a workbook. "
            "Write a .csv or .jsonl file."
        )


def as_workbook(rows: Iterable[Sequence[Any]]) -> bytes:
    """A cell from another sheet keeps its value and its format."""
    from openpyxl import Workbook
    from openpyxl.cell import Cell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    try:
        for row in rows:
            cells = [Cell(sheet, row=1, column=1, value=_storable(value)) for value in row]
            for cell, value in zip(cells, row, strict=True):
                if isinstance(cell.value, str):
                    cell.data_type = "s"  # Not a formula, whatever it starts with.
                elif isinstance(value, SheetCell):
                    cell.number_format = value.number_format
            sheet.append(cells)
    finally:
        sheet.close()  # Left open, it prints tracebacks when it is collected.
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _storable(value: Any) -> Any:
    value = value.value if isinstance(value, SheetCell) else value
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, int | float) and abs(value) < 1e15:  # A sheet would round a longer id.
        return float(value) if isinstance(value, float) else value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta) and not getattr(value, "tzinfo", None):
        return value
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    return _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
