"""Turns a grid of cells, from a delimited file or a sheet, into records: finds the header and names the cells."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple

from hfrecipes.data.columns import known_columns
from hfrecipes.data.records import HEADER, TOTALS, Part, Record, Request, check_columns, counted, listing
from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted

SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 30
_TOTALS = re.compile(r"(Total|TOTAL|Grand [Tt]otal|Sum|合计|总计):?\t[-\d.,\s]*\d")


class GridRow(NamedTuple):
    number: int
    cells: list[str]
    broken: str | None = None


def width(cells: Sequence[str]) -> int:
    """The number of cells up to the last that is not empty."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def sample_rows(rows: Iterator[GridRow]) -> list[GridRow]:
    sample, characters = [], 0
    for row in islice((row for row in rows if row.broken or width(row.cells)), SAMPLE_ROWS):
        sample.append(row)
        characters += sum(map(len, row.cells))
        if characters > 2_000_000 and len(sample) > 2:
            break
    return sample


def named_header(sample: list[GridRow], request: Request) -> tuple[int, GridRow | None]:
    """The row near the top that names the most of the recipe's columns, and how many it names."""
    best: tuple[int, GridRow | None] = (0, None)
    full = _commonest(map(_filling, sample))
    full_rows_above = 0
    for row in sample[:_MOST_TITLE_ROWS]:
        known = len(known_columns(row.cells, request))
        is_full = _filling(row) >= full
        # A title such as "Reviews" must not win over the wider header below it.
        if known > best[0] or (known and known == best[0] and is_full and best[1] and _filling(best[1]) == 1 < full):
            best = (known, row)
        full_rows_above += is_full
        if full_rows_above > 4:  # This far down, a cell that says "text" is data.
            break
    return best


def grid_part(name: str, rows: Callable[[], Iterator[GridRow]], request: Request, separator: str | None = None) -> Part:
    """A sheet has no `separator`."""
    unit = "line" if separator else "row"
    sample = sample_rows(rows())
    if not sample:
        return Part(name, [], lambda: iter(()))
    check_columns(name, max(width(row.cells) for row in sample))
    header = named_header(sample, request)[1] or _unnamed_header(name, sample, request)
    if header is None:
        start, titles = 0, []
        columns = [str(position + 1) for position in range(_commonest(width(row.cells) for row in sample))]
        request.tell(f"{name}: no header found, so the first {unit} is read as data.")
    else:
        start, titles = header.number, header.cells[: width(header.cells)]
        # A column may have data but no title; an unquoted separator, in contrast, widens only a few rows.
        below = [row for row in sample if row.number > start]
        measured = (row for row in rows() if row.number > start) if request.for_inputs and not separator else below
        widest = max((width(row.cells) for row in measured), default=0)
        count = max(len(titles), widest if unit == "row" else min(len(header.cells), widest))
        columns = _distinct((header.cells + [""] * count)[:count])
        if above := len(sample) - len(below) - 1:
            request.warn(f"{name}: the header is on {unit} {start}; skipped {counted(above, unit)} above it.")

    def records() -> Iterator[Record]:
        body: Iterator[GridRow] = (row for row in rows() if row.number > start and not _is_markdown_rule(row))
        if request.for_inputs:
            body = _with_empty_rows(body, gaps_are_rows=not separator or len(columns) == 1)
        else:
            body = (row for row in body if row.broken or width(row.cells))
        for row, following in pairwise(chain(body, [None])):
            assert row is not None
            number, cells, broken = row
            count = width(cells)
            expected = len(titles) if header and len(cells) > len(header.cells) else len(columns)
            # In a sheet no separator can go wrong, and a cell beyond the table is a note.
            if count > expected and unit == "line" and not broken:
                broken = f"it has {count} cells where the table has {expected}; a cell may need quotes"
            if count > len(columns) and unit == "row":
                request.warn(f"{name}: cells to the right of the table are not used. Give their column a header.")
            unwanted = None
            if len(titles) > 1 and cells[:count] == titles:
                unwanted = HEADER
            elif following is None and _TOTALS.fullmatch("\t".join(cells).strip()):
                unwanted = TOTALS
            if separator and count > len(columns):  # The row is broken, and goes back to the user whole.
                cells = [*cells[: len(columns) - 1], separator.join(cells[len(columns) - 1 :])]
            named = dict(zip_longest(columns, cells[: len(columns)], fillvalue=""))
            yield Record(named, f"{name}, {unit} {number}", broken, unwanted)

    return Part(name, columns, records)


def _unnamed_header(name: str, sample: list[GridRow], request: Request) -> GridRow | None:
    """The header of a table in which no name is known, or None where columns are taken by position."""
    full, wide = _commonest(map(_filling, sample)), _commonest(width(row.cells) for row in sample)
    first = next(row for row in sample if _filling(row) >= full or width(row.cells) >= wide)
    if len(first.cells) > 1 and first.cells == [str(position) for position in range(len(first.cells))]:
        return first  # What pandas writes for a frame without names.
    if any(theirs.isdecimal() for theirs in request.spec.names.values()):
        return None
    if first.broken:
        raise UserError(f"{name}, line {first.number} does not parse: {first.broken}.")
    if _looks_like_data(first, sample):
        settings = " ".join(f"data.columns.{column}={at + 1}" for column, at in _likely_positions(sample, request))
        if wide == len(request.needed) == 1 and len(first.cells[0]) < 30:
            settings += f" (or data.columns.{request.main_column}={quoted(first.cells[0])} if that is its name)"
        raise UserError(
            f"{name} seems to have no header: it starts with {listing(first.cells, 3)!r}.\n"
            f"Add one, or give each column's position, as in {settings}"
        )
    return first


def _likely_positions(sample: list[GridRow], request: Request) -> list[tuple[str, int]]:
    """The recipe's columns in their order, but a label is what varies least, and its text the longest other."""
    columns = list(zip_longest(*(row.cells for row in sample), fillvalue=""))
    if {"text", "label"} <= request.spec.columns.keys() and len(columns) > 1 and not request.for_inputs:
        label = min(range(len(columns)), key=lambda at: (len(set(columns[at])), len("".join(columns[at]))))
        text = max(set(range(len(columns))) - {label}, key=lambda at: len("".join(columns[at])))
        return [("text", text), ("label", label)]
    names = request.needed if len(columns) < len(request.spec.columns) else request.spec.columns
    return [(name, at) for at, name in enumerate(names)]


def _looks_like_data(first: GridRow, sample: list[GridRow]) -> bool:
    later = {cell for row in sample if row.number > first.number for cell in row.cells}
    cells = [cell for cell in first.cells if cell.strip()]
    if len(cells) == 1:
        return True  # A lone unknown word may as well be the first value, which must not be lost.
    return any(cell in later or len(cell.split()) > 4 or re.search(r"^[-\d.,]+$|[.!,。！，]", cell) for cell in cells)


def _is_markdown_rule(row: GridRow) -> bool:
    return len(row.cells) > 2 and not row.cells[0] and bool(re.fullmatch(r"[-: ]{3,}", "".join(row.cells)))


def _with_empty_rows(rows: Iterator[GridRow], *, gaps_are_rows: bool) -> Iterator[GridRow]:
    """A blank line is an empty row where there is one column, since that leaves no separator. At the end it is none."""
    gap: list[GridRow] = []
    for row in rows:
        if row.cells or row.broken:
            yield from (*gap, row)
            gap = []
        elif gaps_are_rows:
            gap.append(row)


def _filling(row: GridRow) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _commonest(counts: Iterable[int]) -> int:
    return max(statistics.multimode(counts), default=0)


def _distinct(header: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    columns = []
    for position, cell in enumerate(header, 1):
        title = cell.strip() or f"column {position}"
        seen[title] += 1
        columns.append(title if seen[title] == 1 else f"{title} ({seen[title]})")
    return columns
