"""A row whose labels, spans or fields are blank may have none, or may have yet to be labelled."""

from collections.abc import Iterator, Mapping, Sequence

from hfrecipes.data.columns import matched_columns, named
from hfrecipes.data.records import Part, Record, Request, counted, is_empty, listing
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError

_FEWEST_ROWS, _LEAST_SHARE, _CHANCE = 20, 0.1, 1e-6
"""Blank rows at a file's end are doubted if they are so many, and so unlikely beside the blank rows before them."""


def is_blank(cell: object) -> bool:
    return is_empty(cell) or cell in ("[]", "{}") or (isinstance(cell, Mapping) and not cell)


def with_blanks_unlabelled(part: Part, request: Request) -> Part:
    """A classifier keeps such rows as inputs. In a sheet from `audit`, `[]` is an answer."""
    columns, is_sheet = part.uses.get("label"), "_label_next" in part.uses
    if not (columns and (is_sheet or request.spec.partly_labelled)):
        return part
    is_missing = is_empty if is_sheet else is_blank
    return part.making(lambda cells: {"label": None} if all(is_missing(cells.get(each)) for each in columns) else {})


def _answer_columns(part: Part, request: Request) -> Sequence[str]:
    """Those in which a blank would be learned as an answer. A lone label's never is."""
    if "label" in part.uses:
        labels = [row["label"] for make in part.makers if "label" in (row := make({}))]
        return part.uses["label"] if labels[-1:] == ["[]"] else ()
    if request.spec.annotations == ["fields"]:
        column = matched_columns(part, request).get("fields")
        return [column] if column else named(part, *request.reading.answer_columns)
    return part.uses.get("spans", ())


def checked_records(part: Part, request: Request) -> Iterator[Record]:
    """Many texts have no span or field, so only those after the last that has one can be told to be unlabelled."""
    spec = request.spec
    is_settled = spec.partly_labelled is False or not request.has(Since.UNLABELLED_ROWS)
    if is_settled or request.for_inputs or spec.streaming or not (columns := _answer_columns(part, request)):
        yield from part.records()
        return

    def is_row(record: Record) -> bool:
        return not (record.broken or record.unwanted or is_empty(list(record.cells.values())))

    waiting, rows, answered = list[Record](), 0, 0
    for record in part.records():
        waiting.append(record)
        rows += is_row(record)
        if is_row(record) and not all(is_blank(record.cells.get(each)) for each in columns):
            answered += 1
            yield from waiting
            waiting.clear()
    last = list(filter(is_row, waiting))
    if spec.partly_labelled:
        waiting = [each._replace(unwanted="it has yet to be labelled") if is_row(each) else each for each in waiting]
    elif len(last) >= max(_FEWEST_ROWS, _LEAST_SHARE * rows) and _chance(answered, rows, len(last)) < _CHANCE:
        raise _doubt(f"{last[0].place} and the {counted(len(last) - 1, 'row')} after it", columns)
    elif "label" in part.uses and spec.declared_labels and rows - answered > max(answered, _FEWEST_ROWS):
        raise _doubt(f"{part.name}: {rows - answered:,} of {rows:,} rows", columns)
    yield from waiting


def _chance(answered: int, rows: int, last: int) -> float:
    """That the last rows are all blank, if they are like the others."""
    return (1 - (answered + 1) / (rows - last + 2)) ** last


def _doubt(rows: str, columns: Sequence[str]) -> UserError:
    return UserError(
        f"{rows} have nothing under {listing(columns)}, and a model would learn that they have none.\n"
        "If they have yet to be labelled, set data.partly_labelled=true. If they do have none, set it to false."
    )
