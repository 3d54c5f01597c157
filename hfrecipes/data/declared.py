"""Reads the labels that a user declares, with their descriptions, from `data.labels`."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from hfrecipes.data.columns import matched_columns, missing_columns
from hfrecipes.data.labels import folded, label_text
from hfrecipes.data.records import File, Part, Request, as_text, is_empty
from hfrecipes.data.sources import file_errors, read_file
from hfrecipes.data.spec import Data, Label
from hfrecipes.errors import UserError

_FILE = Data(columns={"label": str, "description": str}, optional=("description",), unit="line")
_LIKE_A_PATH = re.compile(r"[^,]*|.*\.(txt|md|csv|tsv|jsonl?|xlsx|parquet)(\.gz)?", re.IGNORECASE | re.DOTALL)


def declared_labels(spec: Data) -> tuple[Label, ...]:
    """In the user's order. There are none where `data.labels` is not set, or only says how to read a cell."""
    given = spec.labels
    if spec.declared_labels or given is None or spec.label_format:
        return tuple(Label(*pair) for pair in spec.declared_labels)
    where = "data.labels"
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif not isinstance(given, str):
        pairs = [(name, "") for name in given]
    elif _LIKE_A_PATH.fullmatch(given) or os.path.isfile(given):  # noqa: PTH113 - Path raises on a long name.
        where, pairs = Path(given).name, list(_read_file(given))
    else:
        pairs = [(name, "") for name in given.split(",")]
    labels: dict[str, Label] = {}
    for name, description in pairs:
        label = Label(label_text(name), as_text(description).strip())
        if folded(label.name) in labels:
            raise UserError(f'{where} has the label "{label.name}" twice, case aside. Keep one.')
        if label.name:
            labels[folded(label.name)] = label
    if not labels:
        raise UserError(f"{where} has no labels. Give them as a,b,c, or in a file with one a line.")
    return tuple(labels.values())


def with_declared_labels(spec: Data) -> Data:
    """The spec with the labels themselves, so that their file is not needed again."""
    return replace(spec, declared_labels=[[label.name, label.description] for label in declared_labels(spec)])


def _read_file(path: str) -> Iterator[tuple[str, str]]:
    if not Path(path).expanduser().is_file():
        raise UserError(f"data.labels: {path} is no file. Give the labels as a,b,c, or a file with one a line.")
    with file_errors():
        try:
            part, columns = _open(path, _FILE)
        except UserError:  # It has no header.
            part, columns = _open(path, replace(_FILE, names={"label": "1"}))
        records = list(part.records())
    if len(records) == 1 and len(part.columns) > 1 and "description" not in columns and ".json" in part.name:
        yield from records[0].cells.items()  # One object, of each label's description.
        return
    if len(part.columns) > 1 and columns["label"] == "1":
        raise UserError(f"{part.name} has several columns. Give it the headers label and description.")
    for record in records:
        if record.broken:
            raise UserError(f"{record.place} does not parse: {record.broken}.")
        name, description = (record.cells.get(columns.get(key, "")) for key in _FILE.columns)
        if is_empty(name) and not is_empty(description):
            raise UserError(f"{record.place} has a description and no label. Fill one in.")
        yield as_text(name), as_text(description)


def _open(path: str, spec: Data) -> tuple[Part, dict[str, str]]:
    request = Request(spec, for_inputs=True, quiet=True)
    part = read_file(File(Path(path).expanduser(), Path(path).name), request)
    columns = matched_columns(part, request)
    if part.columns and missing_columns(part, request, columns):
        raise UserError(f"{part.name} has no column of labels. Give it the headers label and description.")
    return part, columns
