"""The layouts of search data sets: queries with the passages that answer them, and those that do not."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath

from hfrecipes.data.columns import first_named, header_key, matched_columns, named, stated_columns
from hfrecipes.data.decoding import TextFile
from hfrecipes.data.delimited import read_delimited
from hfrecipes.data.json_files import read_json
from hfrecipes.data.layouts.tools import holds_verdicts, verdict
from hfrecipes.data.records import File, Part, Record, Request, as_text, listing, text_cell, written_list
from hfrecipes.data.spec import Data, Row
from hfrecipes.errors import UserError

_POSITIVES = ("pos", "positives", "positive_ctxs", "positive_passages")
_NEGATIVES = re.compile(r"(hard)?neg(ative)?s?(ctxs|passages)?\d*|nonmatches")
_VERDICTS = ("label", "is_selected", "is_duplicate", "match", "relevant", "relevance", "score")
_QRELS = Data(columns={"query-id": str, "corpus-id": str, "score": str})
_GRADE = re.compile(r"-?[0-5](\.\d*)?")


def beir(files: list[File], request: Request) -> Part | None:
    """A row for each judged pair. A score above 0 is a match."""
    by_stem = {PurePosixPath(file.name).name.partition(".")[0]: file for file in files}
    judged = [stem for stem, file in by_stem.items() if "qrels" in file.name]
    if request.for_inputs or not (judged and {"corpus", "queries"} <= by_stem.keys()):
        return None
    file = by_stem[next((split for split in request.reading.splits if split in judged), judged[0])]
    text = TextFile(file, request, unfence=True)
    if not re.search("(?i)corpus.?id", text.head(4096)):
        raise UserError(f"{file.name} needs a header with the columns {', '.join(_QRELS.columns)}.")
    qrels = read_delimited(text, replace(request, spec=_QRELS))
    query, passage, score = (first_named(qrels, name) for name in _QRELS.columns)

    def texts(stem: str, column: str) -> dict[str, str]:
        ids, found = {as_text(record.cells.get(column)).strip() for record in qrels.records()}, {}
        for record in read_json(TextFile(by_stem[stem], request), request).records():
            if record.broken:
                raise UserError(f"{record.place} does not parse: {record.broken}.")
            if (key := as_text(record.cells.get("_id", record.cells.get("id")))) in ids:
                found[key] = _text_of(record.cells)
        return found

    queries, corpus = texts("queries", query), texts("corpus", passage)

    def read(record: Record) -> Record:
        asked, found, mark = (as_text(record.cells.get(column)).strip() for column in (query, passage, score))
        cells = {"query": queries.get(asked), "passage": corpus.get(found), "label": mark}
        if not (cells["query"] and cells["passage"]):
            return record._replace(unwanted=record.unwanted or "an id is not in queries or corpus")
        return record._replace(cells=cells | {"label": "1"} if re.fullmatch(r"[1-9]\d*(\.0)?", mark) else cells)

    return Part(file.name, ["query", "passage", "label"], lambda: map(read, qrels.records()))


def _pair_columns(part: Part, request: Request) -> tuple[str, str]:
    """The user's columns for the query and the passage. One that it lacks has an empty name."""
    if request.for_inputs:
        return "", ""
    matched = matched_columns(part, request, but="negatives")
    query, passage = matched.get("query", ""), matched.get("passage", "")
    if "passage" not in request.spec.names:
        passage = first_named(part, *_POSITIVES) or passage
    if named(part, *_VERDICTS):
        query = query or first_named(part, "sentence1", "question1", "premise")
        passage = passage or first_named(part, "sentence", "sentence2", "question2", "hypothesis")
    return query, passage


def marked_pairs(part: Part, request: Request) -> Part | None:
    """A pair that does not match is a negative of each pair of its query that does."""
    query, passage = _pair_columns(part, request)
    verdicts = named(part, *_VERDICTS) if query and passage else []
    column = next((name for name in verdicts if name not in (query, passage) and _is_verdict(part, name)), None)
    if column is None:
        return None

    def judged() -> Iterator[tuple[Record, str, bool | None]]:
        for record in part.records():
            matches = None if record.broken or record.unwanted else verdict(record.cells.get(column))
            yield record, as_text(record.cells.get(query)).strip(), matches

    answered, negatives = set(), defaultdict[str, list[str]](list)
    for record, asked, matches in judged():
        if matches:
            answered.add(asked)
        elif matches is False:
            negatives[asked] += _passages(record.cells.get(passage))

    def records() -> Iterator[Record]:
        for record, asked, matches in judged():
            if matches:
                yield record._replace(cells=record.cells | {"non-matches": negatives[asked]})
            elif matches is None:
                yield record._replace(unwanted=record.unwanted or f"{column} is neither 1 nor 0")
            elif asked not in answered:
                yield record._replace(unwanted="it is no match, and its query has none")

    return replace(part, columns=[*part.columns, "non-matches"], records=records, uses={"matches": [column]})


def _is_verdict(part: Part, column: str) -> bool:
    if holds_verdicts(part, column):
        return True
    cells = [as_text(cell).strip() for cell in part.filled(column)]
    if cells and all(map(_GRADE.fullmatch, cells)):
        raise UserError(
            f"{part.name}: {column} grades each pair ({listing(sorted(set(cells)), 5)}), and nothing says which "
            "grades are a match. Write 1 for a match and 0 for none. If it means something else, rename the column."
        )
    return False


def passage_lists(part: Part, request: Request) -> Part | None:
    """A row for each of a query's positives, with all of its negatives. A passage may be an object, as DPR's are."""
    query, passage = _pair_columns(part, request)
    stated = stated_columns(part, request).get("negatives")
    negatives = [stated] if stated else [column for column in part.columns if _NEGATIVES.fullmatch(header_key(column))]
    has_lists = any(isinstance(written_list(cell), list | tuple | Mapping) for cell in part.filled(passage))
    if not (query and passage and (has_lists or negatives or named(part, *_POSITIVES))):
        return None

    def records() -> Iterator[Record]:
        for record in part.records():
            positives = _passages(record.cells.get(passage))
            yield from (record._replace(cells=record.cells | {passage: each}) for each in positives)
            if not positives:
                yield record._replace(unwanted=record.unwanted or "it has no positive passage")

    def make(cells: Row) -> Row:
        texts = {"query": cells.get(query), "passage": cells.get(passage)}
        row: Row = {name: text_cell(name, cell, request) for name, cell in texts.items()}
        wrong = dict.fromkeys(text for column in negatives for text in _passages(cells.get(column)))
        return row | {"negatives": json.dumps(list(wrong) or None, ensure_ascii=False)}

    return replace(part, records=records).making(make, query=[query], passage=[passage], negatives=negatives)


def _passages(cell: object) -> list[str]:
    cell = written_list(cell)
    return list(filter(None, map(_text_of, cell if isinstance(cell, list | tuple) else [cell])))


def _text_of(passage: object) -> str:
    """An object's title goes on a line before its text."""
    if not isinstance(passage, Mapping):
        return as_text(passage).strip()
    text = next((passage[key] for key in ("text", "contents", "content", "passage") if passage.get(key)), None)
    return f"{as_text(passage.get('title')).strip()}\n{as_text(text).strip()}".strip()
