"""Shows a row as it was understood, and refuses a reading that makes no sense."""

import json
import re
from collections.abc import Sequence

from hfrecipes.data.cells import written_facts
from hfrecipes.data.conversations import is_stored_turns, with_weights
from hfrecipes.data.plain import LongText
from hfrecipes.data.records import Request, as_text, listing
from hfrecipes.data.spec import Data, Row
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError

CHECKED_ROWS = 200
_FEWEST_TO_JUDGE = 10
_NUMBERS = re.compile(r"[\d\s.,\[\]-]+")


def shown_row(row: Row, spec: Data) -> str:
    cells = []
    for name in spec.columns:
        value = row.get(name)
        if value is None or value == "null" or name == "tokens":
            continue
        if name == "spans" and "tokens" in spec.columns:
            shown = listing(f"{row['text'][each['start'] : each['end']]} ({each['label']})" for each in _spans(row))
        elif is_stored_turns(value):
            shown = listing((f"{turn['role']}: {turn['content']}" for turn in with_weights(value)), 4)
        elif spec.columns[name] is dict:
            shown = listing([written_facts(value)], width=100)
        else:
            shown = listing([value.file.head(200) if isinstance(value, LongText) else as_text(value)], width=100)
        cells.append(f"{name}: {shown or 'none'}")
    return f"{row['_place']} is " + " | ".join(cells)


def check_sense(rows: Sequence[Row], request: Request) -> None:
    reads_words = request.spec.columns.keys() & {"label", "spans", "passage"}  # A writer may well learn sums.
    is_judged = reads_words and len(rows) >= _FEWEST_TO_JUDGE and request.has(Since.FIELD_LAYOUTS)
    if is_judged and (fault := _fault(rows, request.spec)):
        raise UserError(f"As read, {shown_row(rows[0], request.spec)}\n{fault}")


def _fault(rows: Sequence[Row], spec: Data) -> str | None:
    for name in (name for name in ("text", "query", "passage") if spec.columns.get(name) is str):
        if all(_NUMBERS.fullmatch(row.get(name) or "") for row in rows):
            return f"Every {name} is only numbers, so that column is probably an id. {_which(name)}"
    if "tokens" in spec.columns and "spans" in spec.annotations:
        spans = [(row["text"].strip(), span) for row in rows for span in _spans(row)]
        words = {word for row in rows for word in row.get("tokens") or ()}
        are_words = all(len(row["text"].split()) == 1 for row in rows)
        if spans and are_words and all(span["end"] - span["start"] == len(text) for text, span in spans):
            return "Every sentence is one word. If the file has a word a row, add a column sentence_id that joins them."
        if words and len({span["label"] for _, span in spans}) > len(words):
            return f"There are more tags than words, so the two are probably swapped. {_which('text', 'spans')}"
    elif {"text", "label"} <= spec.columns.keys():
        texts, labels = {(row.get("text"), row.get("text_pair")) for row in rows}, {row.get("label") for row in rows}
        if len(labels) > 2 * len(texts) and any(label and not _NUMBERS.fullmatch(label) for label in labels):
            return f"There are more labels than texts, so the two are probably swapped. {_which('text', 'label')}"
    return None


def _which(*names: str) -> str:
    return f"Say which to use, as in {' '.join(f'data.columns.{name}=NAME' for name in names)}"


def _spans(row: Row) -> list[Row]:
    return json.loads(row.get("spans") or "[]") or []
