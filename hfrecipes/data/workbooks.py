"""Reads the sheet of an xlsx workbook as a person sees it, and writes one in which text stays text."""

import bisect
import datetime
import io
import json
import math
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import zip_longest
from typing import Any

import openpyxl
from openpyxl.cell import Cell
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.worksheet.datavalidation import DataValidation

from hfrecipes.data.columns import find_column
from hfrecipes.data.decoding import check_expansion
from hfrecipes.data.grid import GridRow, grid_part, named_header, sample_rows
from hfrecipes.data.records import File, Part, Request, SheetCell, check_columns, listing
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted
from hfrecipes.limits import MAX_SHEET_CELL_CHARACTERS, MAX_SHEET_ROWS

# Quoted and escaped text, a currency, what only pads or colours, the digits, and any other character.
_PIECE = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].|\[[A-Za-z]\w*\]'
    r"|(?P<digits>[#0?][#0?,]*(?:\.[#0?]+)?)|(?P<other>.)"
)

# What XML cannot hold, and text that looks like its escape.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def formatted(value: float, number_format: str) -> str:
    """Fractions, exponents, conditions and the like give the plain number."""
    plain = f"{value:.15g}" if isinstance(value, float) else str(value)
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    pieces = list(_PIECE.finditer(sections[1 if has_own_sign else 0]))
    digits, others = [each["digits"] for each in pieces if each["digits"]], {each["other"] for each in pieces}
    if len(digits) != 1 or digits[0].endswith(",") or others & set("Ee/[@") or not abs(value) < 1e15:
        return plain
    whole, _, fraction = digits[0].partition(".")
    number = abs(Decimal(plain)) * (100 if "%" in others else 1)
    number = number.quantize(Decimal(1).scaleb(-len(fraction)), ROUND_HALF_UP, Context(prec=50 + len(fraction)))
    integer, _, decimals = f"{number:f}".partition(".")
    text = f"{int(integer):,}" if "," in whole else integer.zfill(whole.count("0"))
    if decimals := decimals.rstrip("0").ljust(fraction.count("0"), "0"):
        text += f".{decimals}"
    shown = "".join(text if each["digits"] else each[each.lastgroup] if each.lastgroup else "" for each in pieces)
    return ("-" if value < 0 and number and not has_own_sign else "") + shown.strip()


def read_workbook(file: File, request: Request) -> Part:
    with _open(file) as book:
        title = _choose_sheet(book, file, request)
        name = file.name if len(book.worksheets) == 1 or _visible(book) == [title] else f"{file.name}, sheet {title}"
        parser = _Parser(book[title], request.reading.version)
        rows = list(parser.rows())
    if request.has(Since.SHOWN_CELLS):
        _fill_merged(rows, parser)
    if request.for_inputs and rows and rows[-1].number > MAX_SHEET_ROWS:  # Each row before it would get an output.
        raise UserError(
            f"{name} has a row {rows[-1].number:,}, and a sheet holds at most {MAX_SHEET_ROWS:,}. Save it again as CSV."
        )
    return grid_part(name, lambda: _without_gaps(rows) if request.for_inputs else iter(rows), request)


def _without_gaps(rows: list[GridRow]) -> Iterator[GridRow]:
    """With the empty rows, which a sheet does not store."""
    stored = {row.number: row for row in rows}
    return (stored.get(number, GridRow(number, [])) for number in range(1, max(stored, default=0) + 1))


@contextmanager
def _open(file: File) -> Iterator[Any]:
    try:
        # openpyxl warns of styles and extensions, which do not matter here.
        with file.path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            archive = zipfile.ZipFile(stream)
            check_expansion(file, sum(member.file_size for member in archive.infolist()))
            if b"purl.oclc.org/ooxml" in archive.read("_rels/.rels"):
                raise UserError(
                    f'{file.name} is a "Strict Open XML" workbook. Save it again as an ordinary xlsx, or as CSV.'
                )
            yield openpyxl.load_workbook(stream, read_only=True, data_only=True)
    # Both XML parsers that openpyxl may use raise a SyntaxError.
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, SyntaxError, EOFError, OSError):
        raise UserError(
            f"{file.name} is not a readable xlsx workbook. Save it again as xlsx without a password, or as CSV."
        ) from None


def _visible(book: Any) -> list[str]:
    return [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]


def _choose_sheet(book: Any, file: File, request: Request) -> str:
    titles = [sheet.title for sheet in book.worksheets]
    if request.spec.sheet is not None:
        if title := find_column(request.spec.sheet, titles):
            return title
        if not request.for_inputs:
            raise UserError(f"{file.name} has no sheet {request.spec.sheet!r}. Set data.sheet to: {listing(titles)}.")
    scores = {}
    for sheet in book.worksheets:
        if sample := sample_rows(_Parser(sheet, version=1).rows()):
            known = named_header(sample, request)[0]
            scores[sheet.title] = (sheet.sheet_state == "visible", known, 0 if known else len(sample))
    best = [title for title, score in scores.items() if score == max(scores.values())] or titles[:1]
    if len(best) > 1:
        raise UserError(
            f"{file.name} has several sheets that could hold the data: {listing(best)}. "
            f"Say which, as in data.sheet={quoted(best[0])}"
        )
    if len(_visible(book)) > 1:
        request.tell(f'{file.name}: reading the sheet "{best[0]}". For another, set data.sheet.')
    return best[0]


class _Parser(WorkSheetParser):
    """openpyxl's public iterator makes up every absent row and cell, and hides merged cells and unsaved formulas."""

    def __init__(self, sheet: Any, version: int) -> None:
        book, self.sheet, self.version = sheet.parent, sheet, version
        self.as_shown = version >= Since.SHOWN_CELLS
        super().__init__(
            sheet._get_source(), sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats
        )

    def parse_cell(self, element: Any) -> tuple[int, str]:
        cell = ReadOnlyCell(self.sheet, **super().parse_cell(element))
        if cell.value is None and cell.data_type != "str" and (formula := element.find(FORMULA_TAG)) is not None:
            unsaved = SheetCell(f"={formula.text or ''}" if self.as_shown else "")
            unsaved.value, unsaved.number_format, unsaved.is_unsaved_formula = str(unsaved), "@", self.as_shown
            return cell.column, unsaved
        if isinstance(cell.value, str | None):
            return cell.column, unescape(cell.value or "")
        number_format = cell.number_format or "General"
        text = _shown(cell.value, number_format if self.as_shown or not number_format.strip("0") else "")
        is_signed = isinstance(cell.value, int | float) and cell.value < 0 and self.version >= Since.SHEET_SIGNS
        if is_signed and not re.search("[-−–(]", text) and re.search("[1-9]", text):
            text = f"-{text}"  # The format tells it only by its colour, or by a word.
        shown = SheetCell(text)
        shown.value, shown.number_format = cell.value, number_format
        return cell.column, shown

    def rows(self) -> Iterator[GridRow]:
        for number, cells in self.parse():
            if filled := {column: text for column, text in cells if text}:
                check_columns(f"The sheet {self.sheet.title}, row {number},", max(filled))
                yield GridRow(number, [filled.get(column, "") for column in range(1, max(filled) + 1)])


def _fill_merged(rows: list[GridRow], parser: _Parser) -> None:
    """A cell that is merged over several rows belongs to each of them."""
    numbers = [row.number for row in rows]
    for area in parser.merged_cells.mergeCell if parser.merged_cells else ():
        covered = rows[bisect.bisect_left(numbers, area.min_row) : bisect.bisect_right(numbers, area.max_row)]
        if covered and covered[0].number == area.min_row and len(covered[0].cells) >= area.min_col:
            for row in covered[1:]:
                row.cells.extend([""] * (area.min_col - len(row.cells)))
                row.cells[area.min_col - 1] = covered[0].cells[area.min_col - 1]


def _shown(value: Any, number_format: str) -> str:
    """Dates are in ISO's order, since a sheet shows them in that of whoever opens it."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return formatted(value, number_format) if isinstance(value, int | float) else str(value)


def check_fits_sheet(values: Iterable[Any], place: str) -> None:
    """openpyxl would cut the cell in silence."""
    if any(isinstance(text := _storable(value), str) and len(text) > MAX_SHEET_CELL_CHARACTERS for value in values):
        raise UserError(
            f"{place} has a cell of more than {MAX_SHEET_CELL_CHARACTERS:,} characters, the limit of a workbook. "
            "Write a .csv or .jsonl file."
        )


def as_workbook(rows: Iterable[Sequence[Any]], choices: Mapping[int, Sequence[str]] | None = None) -> bytes:
    """A column that has `choices`, by its position from 0, offers them in a drop-down and takes anything else too."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    for number, (position, options) in enumerate((choices or {}).items(), 1):
        column, listed = get_column_letter(position + 1), get_column_letter(number)
        cells, source = f"{column}2:{column}{MAX_SHEET_ROWS}", f"Labels!${listed}$1:${listed}${len(options)}"
        sheet.data_validations.append(DataValidation("list", source, sqref=cells, allow_blank=True))
    _fill(sheet, rows)
    if choices:
        hidden = book.create_sheet("Labels")
        hidden.sheet_state = "hidden"
        _fill(hidden, zip_longest(*choices.values()))
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _fill(sheet: Any, rows: Iterable[Sequence[Any]]) -> None:
    """A cell from another sheet keeps its value and its format."""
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
