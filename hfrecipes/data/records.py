"""What every reader is given and what it hands back: records under the user's own column names."""

import ast
import itertools
import json
import logging
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hfrecipes.data.spec import Data, Row
from hfrecipes.data.versions import READING_VERSION, Since
from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_COLUMNS

logger = logging.getLogger("hfrecipes")

_LIST = re.compile(r"""\[\s*(['"{\[].*)?\]""", re.DOTALL)
_QUOTED = r"""'[^']*'|"[^"]*\""""
_NUMPY_LIST = re.compile(rf"\[({_QUOTED})(\s+({_QUOTED}))+\]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_PARSED = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_HARMLESS = re.compile(r"[-+][\d\s.,]*([eE][-+]?\d+)?%?")
TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}
TOTALS, HEADER = "row of totals", "repeated header"
_HEAD_ROWS = 1000
_SHEET_ERRORS = {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}


TEXT = {".txt", ".text", ".md", ".markdown", ".rst", ".raw"}
JSON = {".json", ".jsonl", ".ndjson"}
DELIMITED = {".csv", ".tsv", ".tab"}
CONLL = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes"}


class Record(NamedTuple):
    """One line, item or poem, as the file has it."""

    cells: Row
    place: str
    broken: str | None = None
    """Why it does not parse."""
    unwanted: str | None = None
    """Why it is no example although it parses, as with a repeated header."""


@dataclass(frozen=True)
class Part:
    """The records of one file, stream or frame."""

    name: str
    columns: list[str]
    records: Callable[[], Iterator[Record]]
    """Starts again at each call, since some choices need a look at a whole column first."""
    plain: bool = False
    """The reader named the columns itself, so `data.columns` does not apply."""
    has_semicolons: bool = False
    """Spreadsheets put them between cells where the comma is the decimal mark."""
    layouts: Sequence[str] = ()
    """The names of those that it was found to be in."""
    uses: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The user's columns from which they make each of the recipe's."""
    makers: Sequence[Callable[[Row], Row]] = ()
    """Each makes some of the recipe's columns from a record's cells."""

    def __post_init__(self) -> None:
        check_columns(self.name, len(self.columns))

    @cached_property
    def head(self) -> list[Row]:
        """The cells of the first records, by which a layout is known. Totals or a second header would hide it."""
        first = itertools.islice(self.records(), _HEAD_ROWS)
        return [record.cells for record in first if record.unwanted not in (TOTALS, HEADER)]

    @property
    def free(self) -> list[str]:
        """The columns that no layout uses."""
        taken = set(itertools.chain(*self.uses.values()))
        return [column for column in self.columns if column not in taken]

    def filled(self, column: str) -> list[Any]:
        """The column's first cells that are not empty."""
        head = self.head if column in self.columns else []
        return [cells[column] for cells in head if not is_empty(cells.get(column))]

    def making(self, make: Callable[[Row], Row], /, **uses: Sequence[str]) -> "Part":
        return replace(self, makers=(*self.makers, make), uses={**self.uses, **uses})

    def lacks(self, what: str, advice: str = "") -> UserError:
        return UserError(f"{self.name} has no column {what}. Its columns are: {listing(self.columns)}.{advice}")


def check_columns(name: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise UserError(
            f"{name} has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Save only those that you need."
        )


class RowError(UserError):
    """Stops the reading. Its message goes on from the row's place."""


class Unusable(Exception):
    """Says why a cell cannot be used. Its row is dropped, and the reading goes on."""


def numbered(where: str, items: Iterable[Any], cells_of: Callable[[Any], Row | None]) -> Iterator[Record]:
    """A record for each item that gives cells, and a broken one for each that is `Unusable`."""
    for number, item in enumerate(items, 1):
        try:
            if (cells := cells_of(item)) is not None:
                yield Record(cells, f"{where} {number}")
        except Unusable as fault:
            yield Record({}, f"{where} {number}", str(fault))


class SheetCell(str):
    """A cell as its sheet shows it, with what is behind that."""

    value: object
    number_format: str
    is_unsaved_formula = False


@dataclass(frozen=True)
class File:
    path: Path
    name: str
    """The path below the folder that was given, so that no message or report holds a local directory."""
    in_folder: bool = False

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @property
    def is_plain_text(self) -> bool:
        return self.suffix not in {*JSON, *DELIMITED, ".xlsx", ".xlsm", ".parquet"}


@dataclass(frozen=True)
class Reading:
    version: int = READING_VERSION
    """A resumed run reads as it did when it started."""
    splits: tuple[str, ...] = ("train",)
    """The first of these that a Hub data set has is read, unless its name gives one."""
    sample: bool = False
    """Whether a limited number of rows is drawn from the whole, and not taken from the start."""
    encodings: Mapping[Path, str] = field(default_factory=dict)
    """What a stored run took these files for."""
    keeps_unlabelled: bool = False
    """Whether a row with an empty label is kept, as an input to learn from."""
    answer_columns: Sequence[str] = ()
    """The user's columns that have a field each."""


@dataclass(frozen=True)
class TrainedColumns:
    """The user's columns that filled a recipe's `dict` column in training."""

    used: Sequence[str] = ()
    """Every input must have these, though their cells may be empty."""
    unused: Sequence[str] = ()


@dataclass
class Request:
    """One reading of a source: what is wanted from it, and what the user has been told so far."""

    spec: Data
    for_inputs: bool = False
    quiet: bool = False
    reading: Reading = field(default_factory=Reading)
    trained: TrainedColumns = field(default_factory=TrainedColumns)
    notices: dict[str, int] = field(default_factory=dict)
    """Each message with its level, kept so that rows reused from the cache come with the same notices."""
    unlearned: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The parts of rows that are not learned, such as turns: by what they are, and the reason."""
    spellings: dict[str, str] = field(default_factory=dict)
    """The first of each label, across a folder's files."""
    chosen: dict[str, str] = field(default_factory=dict)
    """Settings that say what was guessed, so that a run reads its inputs in the same way."""
    described: set[tuple[str, ...]] = field(default_factory=set)
    """The sets of columns that have been accounted for, since a folder's files share theirs."""

    def has(self, rule: int) -> bool:
        return self.reading.version >= rule

    @property
    def takes_tools(self) -> bool:
        return self.spec.is_conversation and self.has(Since.TOOL_CALLS)

    @property
    def needed(self) -> tuple[str, ...]:
        """The columns that a file must have. With the labels declared, it may be all unlabelled rows."""
        names = self.spec.needed(for_inputs=self.for_inputs)
        if self.reading.keeps_unlabelled and self.spec.declared_labels:
            return tuple(name for name in names if name != "label")
        return names

    @property
    def main_column(self) -> str:
        """The column that a bare text fills."""
        return "text" if "text" in self.needed else (self.needed or self.spec.input_columns)[0]

    def tell(self, message: str, level: int = logging.INFO) -> None:
        if message not in self.notices and not self.quiet:
            self.notices[message] = level
            logger.log(level, "%s", message)

    def warn(self, message: str) -> None:
        self.tell(message, logging.WARNING)


def listing(items: Iterable[object], most: int = 12, width: int = 48) -> str:
    """The first few items, short enough for a one-line message."""
    items = list(items)
    texts = (" ".join(str(item)[:1000].split()) for item in items[:most])
    shown = ", ".join(text if len(text) <= width else text[: width - 1] + "…" for text in texts)
    return shown + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class WrittenNumber(float):
    """A number that remembers its spelling, so that 1e5 and 2.50 stay those texts."""

    written: str

    def __new__(cls, written: str) -> "WrittenNumber":
        number = super().__new__(cls, written)
        number.written = written
        return number


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | tuple):
        return all(map(is_empty, value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_encodable(value: Any) -> bool:
    """False where a text in it holds half of a surrogate pair."""
    if isinstance(value, str):
        return value.isascii() or not _SURROGATE.search(value)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return all(map(is_encodable, items))


def as_text(value: Any, separator: str = ", ") -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n") if "\r" in value else value
    if isinstance(value, list | tuple):
        return separator.join(as_text(item) for item in value)
    if is_empty(value):
        return ""
    if isinstance(value, WrittenNumber):
        return value.written
    if isinstance(value, bool | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.decode("utf-8", "surrogateescape") if isinstance(value, bytes) else str(value)


def parsed(value: Any) -> Any:
    """What a cell spells as JSON, or in Python's way, as pandas saves it. Any other cell stays."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) else ():
        with suppress(*_NOT_PARSED), warnings.catch_warnings(action="ignore"):
            return parse(value.strip())
    return value


def written_list(value: Any) -> Any:
    """The list in a cell such as "['a', 'b']". Any other cell stays."""
    if not isinstance(value, str) or not _LIST.fullmatch(text := value.strip()):
        return value
    if _NUMPY_LIST.fullmatch(text):  # It has no commas, and Python would join its items into one string.
        return [item[1:-1] for item in re.findall(_QUOTED, text)]
    items = parsed(text)
    return items if isinstance(items, list) else value


def is_nested(value: Any) -> bool:
    if isinstance(value, list | tuple) and not is_empty(value):
        return len(value) > 1 or not isinstance(value[0], str)
    return isinstance(value, Mapping)


def one_text(column: str, value: Any, request: Request) -> Any:
    """The cell, unless it is a list or an object, which is never trained on as its JSON, nor joined."""
    if is_nested(value) and request.has(Since.FIELD_LAYOUTS) and not request.for_inputs:
        raise Unusable(f"{column} is {'an object' if isinstance(value, Mapping) else 'a list'}, and not one text")
    return value


def sheet_value(column: str, value: Any, request: Request) -> Any:
    """The cell, unless it is what a spreadsheet puts in place of a value, which its CSV files have too."""
    if isinstance(value, SheetCell) and value.is_unsaved_formula:
        raise Unusable(f"{column} is a formula with no saved value: open the workbook in a spreadsheet, and save it")
    if isinstance(value, str) and len(value) < 12 and value.strip() in _SHEET_ERRORS and request.has(Since.SHOWN_CELLS):
        raise Unusable(f"{column} is the spreadsheet error {value.strip()}")
    return value


def text_cell(column: str, value: Any, request: Request) -> str | None:
    one_text(column, sheet_value(column, value, request), request)
    return None if is_empty(value) else as_text(value).strip()


def as_written(value: Any) -> str:
    """With its own line ends and spaces, since offsets point into it."""
    return str(value) if isinstance(value, str) else as_text(value)


def is_formula(text: str) -> bool:
    """Whether a spreadsheet would run it, once any apostrophes before it are gone. A CSV file gives it one more."""
    bare = text.lstrip("'")
    return bare.lstrip().startswith(("=", "+", "-", "@")) and not _HARMLESS.fullmatch(bare)


def read_object(column: str, value: Any) -> str:
    """A cell as JSON text. A table has it written out, by pandas in Python's way. An empty cell is null."""
    if isinstance(value, str) and not is_empty(value):
        with suppress(*_NOT_PARSED):
            if (found := parsed(value)) is not value:
                return json.dumps(found, ensure_ascii=False, allow_nan=False)
        raise Unusable(f"{column} is not JSON")
    try:
        return json.dumps(None if is_empty(value) else value, ensure_ascii=False, allow_nan=False, default=str)
    except (ValueError, TypeError):
        raise Unusable(f"{column} holds what JSON cannot, such as NaN") from None
