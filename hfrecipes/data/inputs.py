"""Reads the inputs of `generate`, where every row must come back beside its output and none may be dropped."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hfrecipes.data.cells import RowMaker
from hfrecipes.data.conversations import is_stored_turns, with_weights
from hfrecipes.data.declared import with_declared_labels
from hfrecipes.data.plain import one_record
from hfrecipes.data.records import Reading, Record, Request, TrainedColumns, is_encodable
from hfrecipes.data.sources import Source, file_errors, locate
from hfrecipes.data.spec import Data, Row
from hfrecipes.errors import UserError

_QUICK_BYTES = 100_000_000
"""A larger file takes longer to look through than torch takes to import."""


@dataclass(frozen=True)
class InputRow:
    cells: Row
    """Every one of the user's columns, untouched. A key that this record lacks is None."""
    row: Row
    """The recipe's columns that are present, and `prompt` if one is set."""
    place: str
    problem: str | None
    """Why nothing can be generated for this row."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The user's name for each of the recipe's columns that the file has as it is, outputs included."""


def check_source(source: str, spec: Data, split: str) -> None:
    """Refuses a missing file or column, without reading the rows."""
    reading = Reading(splits=(split,), keeps_unlabelled=split == "train" and "label" in spec.required)
    request = Request(with_declared_labels(spec), quiet=True, reading=reading)
    with file_errors():
        origin = locate(source, request)
        if origin.files and origin.files[0].path.stat().st_size < _QUICK_BYTES:
            RowMaker(origin.parts[0](), request)


def read_inputs(
    source: Source, spec: Data, trained: TrainedColumns | None = None, quiet: bool = False
) -> Iterator[InputRow]:
    """Yields the rows in file order. One that is empty or does not parse is a row with a problem."""
    request = Request(spec, for_inputs=True, quiet=quiet, trained=trained or TrainedColumns())
    count = 0
    with file_errors():
        origin = locate(source, request)
        for open_part in origin.parts:
            maker = RowMaker(open_part(), request)
            for record in maker.part.records():
                if record.broken or maker.part.columns:
                    count += 1
                    yield _input_row(record, maker)
    if not count:
        raise UserError(f"{origin.name} has no rows.")


def _input_row(record: Record, maker: RowMaker) -> InputRow:
    cells = dict.fromkeys(maker.part.columns) | record.cells
    if record.broken:
        row, problem = Row.fromkeys(maker.columns), f"does not parse: {record.broken}"
        return InputRow(cells, row, record.place, problem, maker.columns)
    row, fault = maker.row(cells)
    row = {name: with_weights(value) if is_stored_turns(value) else value for name, value in row.items()}
    fault = (record.unwanted or fault) if is_encodable(row) else "it holds a broken character"
    return InputRow(cells, row, record.place, fault, maker.columns)


def parse_input(text: str, spec: Data, trained: TrainedColumns | None = None) -> Row:
    """One command-line input as the first input column."""
    first = spec.input_columns[0]
    if first not in spec.typed_columns and len(spec.typed_columns) == 1:  # The prompt's one field.
        return _single_row({spec.typed_columns[0]: text}, spec, trained, plain=True)
    return _single_row({first: text}, replace(spec, inputs=(first,)), trained, plain=True)


def row_from_cells(cells: Mapping[str, Any], spec: Data, trained: TrainedColumns | None = None) -> Row:
    """A dict given through the Python API, under the recipe's names or the user's."""
    from hfrecipes.data.frames import python_cells

    return _single_row(python_cells(cells), spec, trained, plain=False)


def _single_row(cells: Row, spec: Data, trained: TrainedColumns | None, *, plain: bool) -> Row:
    request = Request(spec, for_inputs=True, quiet=True, trained=trained or TrainedColumns())
    part = one_record("The input", cells, plain=plain)
    if not cells:
        raise part.lacks(f"for {' or '.join(request.needed)}")
    read = _input_row(next(part.records()), RowMaker(part, request))
    if read.problem:
        raise UserError(f"The input cannot be used: {read.problem}.")
    return read.row
