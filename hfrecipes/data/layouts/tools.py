"""The layouts of annotation tools: spaCy, Label Studio, Prodigy, and our own `audit`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from hfrecipes.data.columns import LABEL_HISTORY, first_named, matched_columns, named
from hfrecipes.data.json_files import keyed_part
from hfrecipes.data.labels import label_items, spelled
from hfrecipes.data.records import TRUTH, Part, Record, Request, as_text
from hfrecipes.data.spec import Row
from hfrecipes.data.versions import Since

_ADDED_BY_AUDIT = ("label_next", "suggested", "suspicion", "confidence", "label_group", *LABEL_HISTORY)
_VERDICTS = {"accept": True, "reject": False, "ignore": False}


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

    def records() -> Iterator[Record]:
        for record in part.records():
            marked = record.cells.get("2")
            if isinstance(marked, Mapping):
                yield record._replace(cells={"text": record.cells["1"], **marked})
            else:
                yield record._replace(cells={}, broken="it is no pair" if record.cells else record.broken)

    return keyed_part(part.name, records)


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
        return record._replace(cells=cells | {name: [choice for choice in choices if choice is not None]})

    return keyed_part(part.name, lambda: map(read, part.records()))


def _objects(value: object) -> list[Row]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def prodigy_choices(part: Part, request: Request) -> Part | None:
    if request.for_inputs or not any(map(label_items, part.filled("accept"))) or "label" in request.spec.names:
        return None
    return part.making(
        lambda cells: {"label": spelled(label_items(cells.get("accept")) or (), request)}, label=["accept"]
    )


def marked_rows(part: Part, request: Request) -> Part | None:
    """Leaves out the rows that a column calls wrong. Its first rows tell whether it does, or means something else."""
    marks = {}
    if part.uses.keys() & {"messages", "source", "prompt"}:
        marks = {"label": {"true": True, "false": False}, "weight": TRUTH}
    if request.has(Since.FIELD_LAYOUTS):
        names = [] if request.spec.facts else ["correct", "is_correct", "accepted"]
        if request.spec.columns.keys() & {"messages", "source"}:
            names += ["label", "is_duplicate"]
        marks |= dict.fromkeys(names, TRUTH | {"yes": True, "no": False}) | {"answer": _VERDICTS}

    def mark(cell: object) -> str:
        return as_text(cell).strip().lower()

    candidates = [(column, words) for name, words in marks.items() for column in named(part, name)]
    for column, words in [] if request.for_inputs else candidates:
        is_read = column not in part.free or column in matched_columns(part, request).values()
        if not is_read and all(mark(cell) in words for cell in part.filled(column)):
            break
    else:
        return None

    def records() -> Iterator[Record]:
        for record in part.records():
            said = mark(record.cells.get(column))
            reason = f"it is marked as not to be learned ({column} is {said})"
            yield record if words.get(said, True) else record._replace(unwanted=reason)

    return replace(part, records=records, uses={**part.uses, "which rows to learn": [column]})
