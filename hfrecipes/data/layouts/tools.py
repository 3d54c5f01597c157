"""The layouts of annotation tools: spaCy, Label Studio, Prodigy, and our own `audit`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from hfrecipes.data.columns import LABEL_HISTORY, first_named, header_key, matched_columns, named
from hfrecipes.data.json_files import keyed_part
from hfrecipes.data.labels import folded, label_items, label_text, readings, spelled
from hfrecipes.data.records import TRUTH, Part, Record, Request, as_text, listing
from hfrecipes.data.spec import Row
from hfrecipes.data.versions import Since

_ADDED_BY_AUDIT = ("label_next", "suggested", "suspicion", "confidence", "label_group", *LABEL_HISTORY)
_VERDICTS = dict.fromkeys(["true", "yes", "accept", "entailment"], True)
_VERDICTS |= dict.fromkeys(["false", "no", "reject", "ignore", "contradiction", "neutral"], False)


def audit_sheet(part: Part, request: Request) -> Part | None:
    """The columns that `audit` added are none of the user's."""
    if "label_next" not in part.columns and not {"suggested", "suspicion"} <= set(part.columns):
        return None
    history = [name for name in LABEL_HISTORY if name in part.columns and request.reading.keeps_unlabelled]
    uses = {f"_{name}": [name] for name in _ADDED_BY_AUDIT if name in part.columns}
    return part.making(lambda cells: {f"_{name}": as_text(cells.get(name)).strip() for name in history}, **uses)


def spacy_pairs(part: Part, request: Request) -> Part | None:
    if part.columns != ["1", "2"] or not any(isinstance(cell, Mapping) for cell in part.filled("2")):
        return None

    def read(record: Record) -> Record:
        if isinstance(marked := record.cells.get("2"), Mapping):
            return record._replace(cells={"text": record.cells["1"], **marked})
        return record._replace(cells={}, broken="it is no pair" if record.cells else record.broken)

    return keyed_part(part.name, lambda: map(read, part.records()))


def label_studio(part: Part, request: Request) -> Part | None:
    """Of a task's annotations, the ground truth counts, or else the last that was neither cancelled nor rejected."""
    column = first_named(part, "annotations", "completions")
    if not column or not any(isinstance(cell, Mapping) for cell in part.filled("data")):
        return None
    name = "spans" if "spans" in request.spec.columns else "label"

    def read(record: Record) -> Record:
        data = record.cells.get("data")
        if not isinstance(data, Mapping):
            return record._replace(cells={}, broken="it has no data" if record.cells else record.broken)
        cells = {"text": next(iter(data.values()))} if len(data) == 1 and not request.spec.names else dict(data)
        if request.for_inputs:
            return record._replace(cells=record.cells | cells)
        annotations = _objects(record.cells.get(column))
        done = [each for each in annotations if not each.get("was_cancelled") and each.get("last_action") != "rejected"]
        chosen = next((each for each in done if each.get("ground_truth")), done[-1] if done else {})
        values = _objects([result.get("value") for result in _objects(chosen.get("result"))])
        if name == "spans":
            spans = [value for value in values if "start" in value and "labels" in value]
            return record._replace(
                cells=cells | {name: spans}, unwanted=None if done else "it has no accepted annotation"
            )
        whole = [value for value in values if "start" not in value]
        choices = [choice for value in whole for choice in value.get("choices") or [value.get("rating")]]
        return record._replace(cells=cells | {name: [each for each in choices if each is not None] if done else None})

    return keyed_part(part.name, lambda: map(read, part.records()))


def _objects(value: object) -> list[Row]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def prodigy_choices(part: Part, request: Request) -> Part | None:
    has_label = "label" in request.spec.names or "_label_next" in part.uses
    if request.for_inputs or has_label or not any(map(label_items, part.filled("accept"))):
        return None
    return part.making(
        lambda cells: {"label": spelled(label_items(cells.get("accept")) or (), request)}, label=["accept"]
    )


def verdict(cell: object) -> bool | None:
    """Whether a cell says that its row is right. None where it says something else."""
    said = folded(label_text(cell))
    with suppress(ValueError):
        return {1.0: True, 0.0: False, -1.0: False}.get(float(said))
    return _VERDICTS.get(said)


def holds_verdicts(part: Part, column: str) -> bool:
    """A few other words are slips, but another number makes it a column of grades or weights."""
    cells = part.filled(column)
    others = [label_text(cell) for cell in cells if verdict(cell) is None]
    return "reject" in cells or (len(others) < 0.1 * len(cells) and not any(map(readings, others)))


def marked_rows(part: Part, request: Request) -> Part | None:
    """Leaves out the rows that a column calls wrong. Its first rows tell whether it does, or means something else."""
    is_conversation = bool(part.uses.keys() & {"messages", "source", "prompt"})
    if request.has(Since.FIELD_LAYOUTS):
        names = ["label", "weight", "is_duplicate"] if is_conversation or "source" in request.spec.columns else []
        names += [] if request.spec.facts else ["correct", "is_correct", "accepted"]
        names += ["answer"] if {"accept", "reject"} & set(map(label_text, part.filled("answer"))) else []
        columns = [column for column in named(part, *names) if holds_verdicts(part, column)]
    else:
        marks = {"label": {"true", "false"}, "weight": set(TRUTH)} if is_conversation else {}
        said = {column: {label_text(cell).lower() for cell in part.filled(column)} for column in named(part, *marks)}
        columns = [column for column in said if said[column] <= marks[header_key(column)]]
    column = next((name for name in columns if name in part.free), None)
    if request.for_inputs or column is None or column in matched_columns(part, request).values():
        return None

    def records() -> Iterator[Record]:
        for record in part.records():
            mark = label_text(record.cells.get(column)).lower()
            if request.has(Since.FIELD_LAYOUTS):
                is_wrong = bool(mark) and not verdict(mark)
            else:
                is_wrong = mark in marks[header_key(column)] and not TRUTH[mark]
            reason = f"it is marked as not to be learned ({column} is {listing([mark])})"
            yield record._replace(unwanted=reason) if is_wrong else record

    return replace(part, records=records, uses={**part.uses, "which rows to learn": [column]})
