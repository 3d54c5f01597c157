"""The layouts of a classifier's texts and labels."""

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from hfrecipes.data.columns import find_column, first_named, matched_columns, named, usual_names, with_sentences
from hfrecipes.data.decoding import TextFile
from hfrecipes.data.delimited import is_table
from hfrecipes.data.labels import SEPARATOR, LabelReader, as_stored, label_items, label_text, readings, spelled
from hfrecipes.data.plain import joined
from hfrecipes.data.records import (
    TRUTH,
    File,
    Part,
    Record,
    Request,
    Unusable,
    as_text,
    is_empty,
    listing,
    parsed,
    text_cell,
)
from hfrecipes.data.spec import Row
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
_HEADINGS = ("subject", "title", "headline", "summary", "标题")
_ZEROS_AND_ONES = re.compile(r"[\[(]?\s*[01](\.0*)?([\s,]+[01](\.0*)?)+\s*[\])]?")
_OTHER_MARKS = "#、\n\t/+& "
_DOUBTFUL_MARKS = {*"/+& "}
"""One class may have them in its name."""
_FLAGS = TRUTH | dict.fromkeys(["yes", "y", "x", "✓", "✔", "是"], True)
_FLAGS |= dict.fromkeys(["", "no", "n", "-", "否"], False)
_STRAY = 0.1
"""The share of a label's cells that may be something else. Their rows are dropped, and not the label."""


def class_folders(files: list[File], request: Request) -> Part | None:
    """A text a file. The folders may lie under `train` and `test`, as IMDb's do."""
    paths = {file: PurePosixPath(file.name).parts for file in files if file.is_plain_text}
    tops = {parts[0] for parts in paths.values()}
    split = next(((split,) for split in (*request.reading.splits, "train") if split in tops), ())
    classes = {file: parts[-2] for file, parts in paths.items() if len(parts) > 1 and parts[:-2] == split}
    if len(set(classes.values())) < 2 or "text" not in request.spec.columns:
        return None
    first = TextFile(next(iter(classes)), request)
    if fasttext(first, request) or is_table(first, replace(request, for_inputs=True)):
        return None
    name = "/".join([first.file.path.absolute().parents[len(split) + 1].name, *split])
    if others := [file.name for file in files if file not in classes]:
        request.warn(f"{name}: skipped what is not in a class's folder: {listing(others, 3)}.")
    texts = list(classes)
    if request.spec.streaming:  # Its first block must have every class.
        random.Random(0).shuffle(texts)

    def records() -> Iterator[Record]:
        for file in texts:
            text = joined(TextFile(file, request).chunks(), "", file.name)
            yield Record({"text": text, "label": None if classes[file] == "unsup" else [classes[file]]}, file.name)

    return Part(name, ["text", "label"], records, plain=True)


def fasttext(text: TextFile, request: Request) -> Part | None:
    """A text a line, with its labels anywhere in it as `__label__NAME`."""
    first_line = text.head(10_000).lstrip().partition("\n")[0]
    if not ("text" in request.spec.columns and text.file.is_plain_text and _FASTTEXT_LABEL.search(first_line)):
        return None

    def cells_of(line: str) -> Row:
        return {"label": _FASTTEXT_LABEL.findall(line), "text": _FASTTEXT_LABEL.sub("", line).strip()}

    return Part(text.name, ["label", "text"], lambda: text.records(cells_of), plain=True)


def several_texts(part: Part, request: Request) -> Part | None:
    """The columns of `data.columns.text=a+b`, or else a heading and the text, each on its own line."""
    stated = request.spec.names.get("text")
    if part.plain or "label" not in request.spec.columns or (stated and find_column(stated, part.columns)):
        return None
    if stated:
        columns = [find_column(name.strip(), part.columns) for name in re.split("[+,]", stated)]
        if not all(columns):  # An input may have them as one.
            columns = named(part, "text") if len(columns) > 1 and request.for_inputs else []
    elif columns := [] if request.for_inputs else _heading_and_body(part, request):
        request.chosen["data.columns.text"] = "+".join(columns)

    def make(cells: Row) -> Row:
        *headings, body = [text for each in columns if (text := text_cell(each, cells.get(each), request))] or [""]
        lines = [heading for heading in headings if not body.lstrip("# ").startswith(heading)]
        return {"text": "\n".join([*lines, body]) or None}

    return part.making(make, text=columns) if columns else None


def _heading_and_body(part: Part, request: Request) -> list[str]:
    """A `subject` with a few short values is a category, and might give the label away."""
    matched, headings = matched_columns(part, request), []
    for column in named(part, *_HEADINGS):
        cells = [as_text(cell) for cell in part.filled(column)]
        is_prose = len(set(cells)) > len(cells) / 2 or sum(len(cell.split()) for cell in cells) > 2 * len(cells)
        if is_prose and column in part.free and column not in matched.values():
            headings.append(column)
    if not headings or "text_pair" in matched:
        return []
    if "text" in matched:
        return [*headings, matched["text"]]
    others = [column for column in part.free if column not in (*headings, *matched.values())]
    return [] if with_sentences(part, others) else headings  # The user is asked which is the body.


def _label_column(part: Part, request: Request) -> str | None:
    return None if request.for_inputs else matched_columns(part, request).get("label")


def repeated_columns(part: Part, request: Request) -> Part | None:
    """A header that is repeated for each of a row's labels, as Jira writes."""
    columns = named(part, request.spec.names.get("label") or first_named(part, "labels", "label"))
    if len(columns) < 2 or request.for_inputs:
        return None
    return part.making(lambda cells: {"label": spelled(map(cells.get, columns), request)}, label=columns)


def scored_labels(part: Part, request: Request) -> Part | None:
    """spaCy's `cats`. A row has the labels whose score is at least a half."""

    def scores(cell: object) -> Mapping[str, float | None]:
        found = parsed(cell) if isinstance(cell, str) and cell.lstrip().startswith("{") else cell
        is_scores = isinstance(found, dict) and all(isinstance(each, int | float | None) for each in found.values())
        return found if isinstance(found, dict) and is_scores else {}

    column = _label_column(part, request) or first_named(part, "cats")
    if request.for_inputs or not any(map(scores, part.filled(column))):
        return None

    def make(cells: Row) -> Row:
        if is_empty(cells.get(column)):
            return {"label": None}
        if found := scores(cells[column]):
            return {"label": spelled((name for name, score in found.items() if (score or 0) >= 0.5), request)}
        raise Unusable(f"{column} is not each label's score")

    return part.making(make, label=[column])


def is_coded(cell: object) -> bool:
    """Whether it holds scores or a bit for each label, and not their names."""
    return bool(_bits(cell)) or isinstance(parsed(cell), Mapping)


def _bits(cell: object) -> list[bool]:
    text = as_text(cell).strip().lower().replace("true", "1").replace("false", "0")
    is_bare_pair = isinstance(cell, str) and len(text) == 3  # 0,1 may be a decimal.
    if is_bare_pair or not _ZEROS_AND_ONES.fullmatch(text):
        return []
    return [digit == "1" for digit in re.findall(r"(?<![.\d])[01]", text)]


def multi_hot(part: Part, request: Request) -> Part | None:
    """A 1 or a 0 for each label. `data.labels` names the positions."""
    column = _label_column(part, request)
    sizes = [len(_bits(cell)) for cell in part.filled(column)] if column else []
    size = max(set(sizes), key=sizes.count, default=0)
    if not column or not size or sizes.count(size) < (1 - _STRAY) * len(sizes) or request.spec.label_format:
        return None
    names = [name for name, _ in request.spec.declared_labels] or list(map(str, range(size)))
    if len(names) != size:
        raise UserError(f"{part.name}: {column} has {size} positions, and you gave {len(names)} labels. Give one each.")
    if not request.spec.declared_labels:
        request.tell(f"{part.name}: the labels are the positions 0 to {size - 1}. Name them in order with --labels.")

    def make(cells: Row) -> Row:
        if is_empty(cells.get(column)) and request.has(Since.UNLABELLED_ROWS):
            return {"label": None}
        marks = _bits(cells.get(column))
        if len(marks) != size:
            raise Unusable(f"{column} is not a list of {size} ones and zeros")
        return {"label": as_stored(name for name, mark in zip(names, marks, strict=True) if mark)}

    return part.making(make, label=[column])


def flag_columns(part: Part, request: Request) -> Part | None:
    """No column has the label, and two or more hold only marks."""
    spec = request.spec
    if "label" not in spec.required or request.for_inputs or "label" in spec.names or part.plain:
        return None
    if named(part, "label", *usual_names("label", spec)) and spec.label_format != "several":
        return None
    unnamed = {f"column {number}" for number in range(1, len(part.columns) + 1)}
    seen = {column: [_flag(cells.get(column)) for cells in part.head] for column in part.free if column not in unnamed}
    columns = [column for column, flags in seen.items() if flags.count(None) <= _STRAY * len(flags)]
    if sum(True in seen[column] for column in columns) < 2:
        return None

    def make(cells: Row) -> Row:
        flags = {column: _flag(cells.get(column)) for column in columns}
        if unclear := [column for column in columns if flags[column] is None]:
            raise Unusable(f"{unclear[0]} is neither 1 nor 0")
        marked = [column for column in columns if flags[column]]
        return {"label": spelled(marked, request) if spec.declared_labels else as_stored(marked)}

    return part.making(make, label=columns)


def _flag(value: object) -> bool | None:
    return _FLAGS.get(label_text(as_text(value)[:10]).strip().lower())


def listed_labels(part: Part, request: Request) -> Part | None:
    """Lists, or labels joined by a mark. Where rows are still being labelled, `none` says that one has none."""
    spec, column = request.spec, _label_column(part, request)
    if not column or spec.columns["label"] is not str or spec.label_format not in (None, "several"):
        return None
    reader, is_audit_sheet = LabelReader(part, column, request), {"label_next", "label_reason"} <= set(part.columns)
    mark = re.compile(re.escape(spec.list_separator)) if spec.list_separator else SEPARATOR
    if not (spec.label_format or reader.column.has_lists or (is_audit_sheet and "[]" in reader.column.texts)):
        joining = _joining_mark(reader, part.name, request)
        if joining is None:
            return None
        mark = mark if spec.list_separator else joining
    spells_none = is_audit_sheet or spec.partly_labelled

    def make(cells: Row) -> Row:
        cell = cells.get(column)
        items, text = label_items(cell), label_text(cell)
        if reader.is_declared(cell) or (cell is None and "Label Studio" in part.layouts):
            return {"label": reader.read(cell)}
        if items is None:
            items = [] if not text or (spells_none and text.lower() == "none") else mark.split(text)
        return {"label": reader.read(cell) if len(items) == 1 else spelled(items, request)}

    return part.making(make, label=[column])


def _joining_mark(reader: LabelReader, name: str, request: Request) -> re.Pattern[str] | None:
    """A mark joins labels if a cell's pieces also occur alone, or in another order."""
    is_current, stated, texts = request.has(Since.FIELD_LAYOUTS), request.spec.list_separator, reader.column.texts
    alone = {label.casefold() for label in [*texts, *reader.declared]}
    cells = sorted(cell for cell in texts if not reader.is_declared(cell) and not readings(reader.signed(cell)))
    if stated and is_current:
        return re.compile(re.escape(stated)) if any(stated in cell for cell in cells) else None
    for sign in ["", *_OTHER_MARKS] if is_current else [""]:
        mark = re.compile(rf"\s*{re.escape(sign)}\s*") if sign else SEPARATOR
        orders: dict[frozenset[str], list[str]] = {}
        for cell in cells:
            order = mark.split(cell.casefold())
            pieces = frozenset(order) - {""}
            occur_alone = bool(pieces & alone) if sign in ("", "#") else pieces <= alone
            if len(pieces) < 2 or not (occur_alone or orders.setdefault(pieces, order) != order):
                continue
            several = f"several labels, {' and '.join(mark.split(cell))}"
            if sign in _DOUBTFUL_MARKS and not reader.declared:
                raise UserError(
                    f'{name}: the label "{cell}" may be one class (data.labels=as_written), or {several} '
                    f"(data.list_separator={quoted(sign.strip() or 'space')}). Set one of the two."
                )
            request.tell(f'{name}: "{cell}" is read as {several}. If it is one, set data.labels=as_written.')
            return mark
    return None
