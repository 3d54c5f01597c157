"""Reads CSV and TSV files, finding the separator and whether quotes are syntax or text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from hfrecipes.data.columns import find_column
from hfrecipes.data.decoding import TextFile
from hfrecipes.data.grid import SAMPLE_ROWS, GridRow, grid_part, named_header, sample_rows, width
from hfrecipes.data.records import Part, Request, is_formula
from hfrecipes.data.versions import Since
from hfrecipes.limits import MAX_ROW_CHARACTERS

_ONE_COLUMN = "\x1f"  # A separator that text does not contain.
_SAMPLE_CHARACTERS = 2_000_000
_TOO_LONG = f"a cell is longer than {MAX_ROW_CHARACTERS:,} characters, the limit, or its quote is never closed"
_WELL_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    padded: bool = False
    """A space follows each separator, so an opening quote comes after it."""
    skipped_lines: int = 0


def read_delimited(text: TextFile, request: Request) -> Part:
    dialect = _find_separator(text, request)
    quoted = request.spec.quoted
    if quoted is None and not (quoted := _quotes_are_syntax(text, dialect, request)):
        request.tell(f"{text.name} has stray quotes, so every quote is read as text. If wrong, set data.quoted=true.")
    dialect = replace(dialect, quoted=bool(quoted))

    def rows() -> Iterator[GridRow]:
        parsed = _every_line(text, dialect) if request.for_inputs else _rows(text, dialect)
        return map(_unescaped, parsed) if request.has(Since.SHEET_SIGNS) else parsed

    part = grid_part(text.name, rows, request, dialect.separator)
    return replace(part, has_semicolons=dialect.separator == ";")


def _unescaped(row: GridRow) -> GridRow:
    """Without the apostrophe that keeps a formula text, which we write, as other programs do."""
    return row._replace(cells=[cell[1:] if cell.startswith("'") and is_formula(cell) else cell for cell in row.cells])


def _every_line(text: TextFile, dialect: _Dialect) -> Iterator[GridRow]:
    """A line that an open quote swallowed is a row again if it fits the table, and otherwise keeps its text."""
    lines, columns = enumerate(text.lines(of_cells=True), 1), 0
    for row in _rows(text, dialect):
        if not row.broken:
            columns = len(row.cells) or columns
            yield row
            continue
        line = next(line for number, line in lines if number == row.number)
        alone = next(_rows(text, replace(dialect, skipped_lines=0), iter([line])))
        if alone.broken or len(alone.cells) not in (0, columns):
            yield row._replace(cells=line.rstrip("\r\n").split(dialect.separator))
        else:
            yield alone._replace(number=row.number)


def is_table(text: TextFile, request: Request) -> bool:
    """Whether a plain text file has a header that names the recipe's columns, or a separator on every line."""
    if request.spec.separator:
        return True
    dialect = _find_separator(text, request)
    if dialect.separator == _ONE_COLUMN:
        return False
    sample = _sample(text, dialect)
    known, header = named_header(sample, request)
    if header and request.for_inputs and dialect.separator == ",":
        # An input such as "words, page, ink" names a column by chance. A header has the recipe's own name, unspaced.
        own = {*request.spec.columns, *request.spec.names.values()}
        return (
            not dialect.padded
            and width(header.cells) > 1
            and any(find_column(name, header.cells) for name in own if not name.isdecimal())
        )
    if header and width(header.cells) > 1:
        # Prose such as "words, and more words" names one column by chance, so one name is not proof.
        if known > 1 or (header is sample[0] and dialect.separator != "," and _regularity(sample) > 0.9):
            return True
        if header is sample[0] and _regularity(sample) == 1 and not any(" " in cell for cell in header.cells):
            return True
    if request.for_inputs or request.spec.cut_at:
        return False
    has_columns = len(sample) > 1 and all(row.cells and row.cells[0].strip() for row in sample)
    by_position = any(theirs.isdecimal() for theirs in request.spec.names.values())
    # Semicolons and bars occur in prose too, so it takes more lines to be sure of them.
    is_rare = dialect.separator == "\t" or (dialect.separator != "," and len(sample) >= 5)
    return by_position or (is_rare and has_columns and _regularity(sample) > 0.9)


def _rows(text: TextFile, dialect: _Dialect, lines: Iterator[str] | None = None) -> Iterator[GridRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(
        islice(lines or text.lines(of_cells=True), dialect.skipped_lines, None),
        delimiter=dialect.separator,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )
    while True:
        first = reader.line_num + dialect.skipped_lines + 1
        try:
            yield GridRow(first, next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            problem = "a quote is never closed or stands inside a quoted cell"
            if "field limit" in str(error):
                problem = _TOO_LONG
            # An open quote swallows the lines after it, and each of those must be accounted for.
            for number in range(first, reader.line_num + dialect.skipped_lines + 1):
                yield GridRow(number, [], problem if number == first else f"it follows the open quote on line {first}")


def _sample(text: TextFile, dialect: _Dialect) -> list[GridRow]:
    def head() -> Iterator[str]:
        """An open quote would otherwise be followed to the file's end, under each dialect that is tried."""
        size = 0
        for line in text.lines():
            yield line
            if (size := size + len(line)) > _SAMPLE_CHARACTERS:
                return

    sample = sample_rows(_rows(text, dialect, head()))
    if any(row.broken for row in sample):
        unquoted = sample_rows(_rows(text, replace(dialect, quoted=False), head()))
        return max(sample, unquoted, key=_regularity)
    return sample


def _regularity(sample: list[GridRow]) -> float:
    """The share of rows that have the commonest number of cells, where that is more than one."""
    counts = Counter(len(row.cells) for row in sample if len(row.cells) > 1)
    return max(counts.values()) / len(sample) if counts else 0.0


def _find_separator(text: TextFile, request: Request) -> _Dialect:
    stated = re.match(r'"?sep=(.)"?[,;\t]*\n', text.head(256), re.IGNORECASE)  # Excel's own hint.
    separator = request.spec.separator or (stated[1] if stated else None)
    candidates = separator or (",\t;|" if text.file.suffix == ".csv" else "\t,;|")
    scored = []
    for candidate in candidates:
        dialect = _Dialect(candidate, skipped_lines=1 if stated else 0)
        sample = _sample(text, dialect)
        known, header = named_header(sample, request)
        columns = len(header.cells) if header else 0
        if header and columns > 1 and all(cell.startswith(" ") for cell in header.cells[1:]):
            dialect = replace(dialect, padded=True)
        if not separator and (columns == 1 or (not header and _regularity(sample) < 0.6)):
            dialect = replace(dialect, separator=_ONE_COLUMN)
        # Without a header, any other mark on every line outweighs commas, which keyword lists also have.
        scored.append(((known, columns > 1, _regularity(sample), candidate != ","), dialect))
    return max(scored, key=lambda pair: pair[0])[1]


def _quotes_are_syntax(text: TextFile, dialect: _Dialect, request: Request) -> bool:
    """Spreadsheets quote their cells, while GLUE's files and many scripts write quotes as they come."""
    if not any('"' in chunk for chunk in text.chunks()):
        return True
    sample = _sample(text, dialect)
    header = named_header(sample, request)[1]
    start = header.number if header else 0
    columns = len(header.cells) if header else Counter(len(row.cells) for row in sample).most_common(1)[0][0]

    def body(quoted: bool) -> Iterator[GridRow]:
        rows = _rows(text, replace(dialect, quoted=quoted))
        return (row for row in rows if row.number >= start and (row.broken or width(row.cells)))

    misfits_quoted = 0
    for row in body(quoted=True):
        misfits_quoted += len(row.cells) != columns
        if row.broken == _TOO_LONG:  # Either a stray quote, with rows after it, or a cell that is past the limit.
            following = islice((each for each in body(quoted=False) if each.number > row.number), SAMPLE_ROWS)
            return any(len(each.cells) != columns for each in following)
    if not misfits_quoted and dialect.separator != "\t":
        return True
    misfits, well_quoted = 0, Counter[bool]()
    for row in body(quoted=False):
        misfits += len(row.cells) != columns
        well_quoted.update(bool(_WELL_QUOTED.fullmatch(cell)) for cell in row.cells if '"' in cell)
    wrapped, stray = well_quoted[True], well_quoted[False]
    if dialect.separator == "\t":
        return misfits > misfits_quoted or not stray or (misfits > 0 and wrapped > stray)
    # In a comma file that quotes its cells, one bad quote is a broken line and not another dialect.
    return misfits > 0 or wrapped > 0 or not stray
