"""What a recipe asks of its data, and the `data.*` settings."""

import codecs
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, Literal

from hfrecipes.errors import UserError

Row = dict[str, Any]

TEXT_OR_TURNS: Any = str | list[dict]
PROMPT_COLUMNS = ("source", "prompt")
"""`data.prompt` takes their place."""

LABEL_FORMATS = ("decimal_point", "decimal_comma", "as_written", "several")

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class Label:
    name: str
    description: str = ""


@dataclass(frozen=True, kw_only=True)
class Data:
    """The columns that a recipe reads, and how rows are picked and split."""

    columns: Mapping[str, type | UnionType]
    """Each column's name and kind: `str`, `list` for a list of strings, or `list[dict]` for a conversation.

    `dict` is the file's other columns, by their names, unless one column has them all.

    `object` is any JSON value, such as fields or spans. It points into `text`, which is then kept exactly as written.

    `str | list[dict]` also takes text, as one turn: the user's in an input column, and else the assistant's.
    """
    optional: tuple[str, ...] = ()
    """Columns that a file may lack. The mapper then finds no such key in the row."""
    inputs: tuple[str, ...] = ()
    """The columns that `generate` reads. By default, the first of `columns`. Other names pick a `dict`'s columns."""
    unit: Literal["document", "poem", "line"] = "document"
    """What one row is in a plain text file."""
    sample: str | None = None
    """The file used without `--data`: a bundled sample's name, or a path beside the recipe."""
    hub: str | None = None
    """A Hub data set that is tried before the sample."""
    hub_rows: int | None = None
    """The most rows streamed from any Hub data set, unless `limit` is set."""
    public: str | None = None
    """Options that train the recipe on public data, shown after a run on the sample."""

    names: Mapping[str, str] = field(default_factory=dict)
    """The user's name or position for a column, set as `data.columns.NAME=THEIRS`."""
    limit: int | None = None
    eval_limit: int | None = None
    eval_size: float = 0.1
    """The share (below 1) or the count (1 or more) of rows held out."""
    group_by: str | None = None
    prompt: str | None = None
    list_separator: str | None = None
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    quoted: bool | None = None
    """Whether quotes in a CSV or TSV file wrap cells, or are text. By default, the file decides."""
    cut_at: Literal["titles", "blank_lines", "lines", "auto"] | None = None
    """Where one plain text file is cut. By default the layout decides for poems and texts, and a document stays whole.

    `auto` also cuts a document that has one text on each line.
    """
    labels: str | Sequence[str] | Mapping[str, str] | None = None
    """The labels: `a,b,c`, a list, a dict of each to its description, or a file.

    Or one of `LABEL_FORMATS`, for how to read a label such as 1,200. By default the whole column decides.
    """
    declared_labels: Sequence[Sequence[str]] = ()
    """Each name and description that `labels` gave when the run started. A run sets this itself."""
    unlabelled: str | None = None
    """A file or Hub data set of inputs that have no answer."""
    partly_labelled: bool | None = None
    """Whether rows with no labels, spans or fields have yet to get them. By default, a file in doubt is refused."""
    skip_bad_lines: bool = False
    """Drop and count a line that does not parse, where it would stop the run."""
    streaming: bool = False
    """Read the rows as training needs them, and keep none."""
    max_dropped: float = 0.5
    """Reading stops when more than this share of the rows is dropped."""
    mix: str | None = None
    """A file or Hub data set of general rows to train on as well, against forgetting. `sample` is for `chat`."""
    mix_share: float = 0.25
    """Their share of the training rows."""

    def __post_init__(self) -> None:
        self._check_columns()
        self._check_choice("unit", "document", "poem", "line")
        if self.cut_at is not None:
            self._check_choice("cut_at", "titles", "blank_lines", "lines", "auto")
        for key in ("labels", "unlabelled"):
            if isinstance(getattr(self, key), os.PathLike):
                object.__setattr__(self, key, os.fspath(getattr(self, key)))
        if not isinstance(self.labels, Sequence | Mapping | None):
            raise UserError(f"data.labels is {self.labels!r}; give a,b,c, a list, a dict of descriptions, or a file.")
        if self.cut_at == "auto" and self.unit != "document":
            object.__setattr__(self, "cut_at", None)
        for key in ("limit", "eval_limit"):
            value = getattr(self, key)
            if value is not None and not (_is_number(value) and isinstance(value, int) and value >= 1):
                raise UserError(f"data.{key} is {value!r}; it must be a whole number of rows, 1 or more.")
        size = self.eval_size
        if not _is_number(size) or not (0 < size < 1 or (size >= 1 and size % 1 == 0)):
            raise UserError(f"data.eval_size is {size!r}; give a share such as 0.1, or a count of rows such as 200.")
        if not _is_number(self.max_dropped) or not 0 <= self.max_dropped <= 1:
            raise UserError(f"data.max_dropped is {self.max_dropped!r}; give a share from 0 to 1.")
        if not _is_number(self.mix_share) or not 0 < self.mix_share <= 0.9:
            raise UserError(f"data.mix_share is {self.mix_share!r}; give a share above 0 and up to 0.9, such as 0.25.")
        if self.streaming and self.mix:
            raise UserError("data.mix and data.streaming do not go together. Use data.limit in place of streaming.")
        for key in ("skip_bad_lines", "quoted", "partly_labelled"):
            if not isinstance(value := getattr(self, key), bool | None):
                raise UserError(f"data.{key} is {value!r}; give true or false.")
        if self.streaming and self.limit:
            raise UserError(
                "data.limit and data.streaming do not go together. max_steps sets how far a stream is read."
            )
        self._check_texts()

    @property
    def label_format(self) -> str | None:
        return next((name for name in LABEL_FORMATS if name == self.labels), None)

    @property
    def input_columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name in self.columns) or (next(iter(self.columns)),)

    @property
    def facts(self) -> str | None:
        """The column whose kind is `dict`."""
        return next((name for name, kind in self.columns.items() if kind is dict), None)

    @property
    def annotations(self) -> list[str]:
        """The columns whose kind is `object`."""
        return [name for name, kind in self.columns.items() if kind is object]

    @property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name in self.columns if name not in self.optional)

    @property
    def typed_columns(self) -> tuple[str, ...]:
        """Those that a person fills in to try the model: the inputs, and the fields of `prompt`."""
        fields = [field.strip() for field in re.findall(r"\{\{|\{([^{}]+)\}", self.prompt or "") if field]
        return tuple(
            dict.fromkeys([*(name for name in self.input_columns if not (fields and name in PROMPT_COLUMNS)), *fields])
        )

    def needed(self, *, for_inputs: bool) -> tuple[str, ...]:
        """The columns that a row must have."""
        names = self.required
        if for_inputs:
            names = tuple(name for name in self.input_columns if name in names) or self.input_columns
        return tuple(name for name in names if not (self.prompt and name in PROMPT_COLUMNS))

    @property
    def is_conversation(self) -> bool:
        return list(self.columns.values()) == [list[dict]]

    @property
    def is_running_text(self) -> bool:
        """Whether a row is just a document, which is kept byte for byte and may be cut into passages."""
        return self.unit == "document" and list(self.columns.values()) == [str]

    def _check_choice(self, key: str, *choices: str) -> None:
        if getattr(self, key) not in choices:
            raise UserError(f"data.{key} is {getattr(self, key)!r}; give one of {', '.join(choices)}.")

    def _check_columns(self) -> None:
        if not self.columns or any(
            kind not in (str, list, dict, object, list[dict], TEXT_OR_TURNS) for kind in self.columns.values()
        ):
            raise UserError(
                'Data(columns=…) takes names, each with `str`, `list` or `list[dict]`, as in {"text": str}.'
            )
        known = ", ".join(self.columns)
        for key in ("optional", "inputs"):
            names = getattr(self, key)
            is_open = key == "inputs" and self.facts
            if isinstance(names, str) or not (is_open or all(name in self.columns for name in names)):
                raise UserError(f"Data({key}={names!r}) must be a tuple of the recipe's columns: {known}.")
        if not self.required:
            raise UserError("Data(optional=…) lists every column; at least one must be required.")
        for name, theirs in self.names.items():
            if name not in self.columns:
                raise UserError(f"data.columns.{name}: this recipe has no such column. Its columns are {known}.")
            if isinstance(theirs, bool) or not isinstance(theirs, str | int) or not str(theirs).strip():
                raise UserError(f"data.columns.{name} is {theirs!r}; give your column's name, or its position from 1.")
        # A position, like a sheet called 2024, arrives from YAML or the command line as a number.
        object.__setattr__(self, "names", {name: str(theirs) for name, theirs in self.names.items()})

    def _check_texts(self) -> None:
        for key in ("group_by", "prompt", "list_separator", "encoding", "separator", "sheet", "mix", "unlabelled"):
            value = getattr(self, key)
            if _is_number(value):
                value = str(value)
            if value is not None and not (isinstance(value, str) and value):
                raise UserError(f"data.{key} is {value!r}; it must be a text that is not empty. Put it in quotes.")
            if value and key.endswith("separator"):
                value = _SEPARATOR_NAMES.get(value.lower(), value)
            object.__setattr__(self, key, value)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UserError(f"data.separator is {self.separator!r}; give one character, or tab, comma or semicolon.")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
                "".encode(self.encoding)  # Refuses codecs such as base64, which are not text encodings.
            except (LookupError, ValueError):
                raise UserError(f"data.encoding={self.encoding} is unknown; try utf-8, cp1252 or gb18030.") from None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
