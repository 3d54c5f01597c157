"""Reads the sheet of an xlsx workbook that holds the data, with cells as the text that a person sees."""

import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from hfrecipes.data.columns import find_column
from hfrecipes.data.decoding import check_expansion
from hfrecipes.data.grid import GridRow, grid_part, named_header, sample_rows
from hfrecipes.data.records import File, Part, Request, listing
from hfrecipes.errors import UserError


def read_workbook(file: File, request: Request) -> Part:
    with _open(file) as book:
        titles = [sheet.title for sheet in book.worksheets]
        title = _choose_sheet(book, file, request)
    name = file.name if len(titles) == 1 else f"{file.name}, sheet {title}"

    def rows() -> Iterator[GridRow]:
        with _open(file) as book:
            yield from _rows(book[title])

    return grid_part(name, "row", rows, request)


@contextmanager
def _open(file: File) -> Iterator[Any]:
    try:
        with file.path.open("rb") as stream:
            check_expansion(file, sum(member.file_size for member in zipfile.ZipFile(stream).infolist()))
            with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which do not matter here.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield book
    # Both XML parsers that openpyxl may use raise a SyntaxError.
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, EOFError):
        raise UserError(
            f"{file.name} is not a readable xlsx workbook. Save it again as xlsx without a password, or as CSV."
        ) from None


def _choose_sheet(book: Any, file: File, request: Request) -> str:
    titles = [sheet.title for sheet in book.worksheets]
    if request.spec.sheet is not None:
        title = find_column(request.spec.sheet, titles)
        if title is not None:
            return title
        if not request.for_inputs:
            raise UserError(f"{file.name} has no sheet {request.spec.sheet!r}. Set data.sheet to: {listing(titles)}.")
    scores = {}
    for sheet in book.worksheets:
        if sample := sample_rows(_rows(sheet)):
            known = named_header(sample, request)[0]
            scores[sheet.title] = (sheet.sheet_state == "visible", known, 0 if known else len(sample))
    best = [title for title, score in scores.items() if score == max(scores.values())] or titles[:1]
    if len(best) > 1:
        raise UserError(
            f"{file.name} has several sheets that could hold the data: {listing(best)}. "
            f"Say which, as in data.sheet='{best[0]}'"
        )
    if len(titles) > 1:
        request.tell(f'{file.name}: reading the sheet "{best[0]}". For another, set data.sheet.')
    return best[0]


def _rows(sheet: Any) -> Iterator[GridRow]:
    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the rows short.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield GridRow(number, [_shown(cell) for cell in cells])


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        if value % 1 == 0 and re.fullmatch("0+", cell.number_format or ""):
            return str(int(value)).zfill(len(cell.number_format))  # An id such as 007.
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return str(value)
