"""Reads spans of a text: from character offsets, from tokens with tags, or from a CoNLL file."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hfrecipes.data.columns import header_key, name_key, stated_columns
from hfrecipes.data.decoding import TextFile
from hfrecipes.data.labels import first_spelling
from hfrecipes.data.plain import WIDE
from hfrecipes.data.records import Part, Record, Request, Unusable, as_text, is_empty, listing, written_list
from hfrecipes.data.spec import Row

_NAMES = {
    "text": ("text", "sentence", "content", "document", "message"),
    "spans": ("spans", "entities", "annotations", "labels", "label", "ents"),
    "tokens": ("tokens", "words"),
    "tags": ("tags", "ner_tags", "ner", "labels", "label"),
}
_KEYS = {
    "start": ("start", "start_offset", "start_char", "begin"),
    "end": ("end", "end_offset", "end_char"),
    "label": ("label", "labels", "type", "entity_group", "entity", "tag"),
}
_TAG = re.compile(r"([BIMELSU])[-_](.+)|(.+)-([BIMELSU])|([BIMELSU])", re.DOTALL)
_LONGEST_SENTENCE = 1_000_000


@dataclass(frozen=True)
class Spans:
    """The user's columns for `text` and `spans`, or for `tokens` and `tags`."""

    columns: Mapping[str, str]
    spell: Callable[[str], str]

    @property
    def uses(self) -> dict[str, list[str]]:
        if "tokens" not in self.columns:
            return {name: [column] for name, column in self.columns.items()}
        tokens = [self.columns["tokens"]]
        return {"text": tokens, "tokens": tokens} | (
            {"spans": [self.columns["tags"]]} if "tags" in self.columns else {}
        )

    def read(self, cells: Mapping[str, Any]) -> Row:
        given = {name: cells.get(column) for name, column in self.columns.items()}
        if "tokens" not in given:
            text = given["text"] if isinstance(given["text"], str) else as_text(given["text"])
            marked = _from_offsets(text, given["spans"], self.spell)
            return {"text": str(text) if text.strip() else None, "spans": marked}
        if not (tokens := _as_list(given["tokens"])):
            return {"text": None}
        text, places = joined_tokens(tokens)
        spans = {"spans": _from_tags(places, _as_list(given["tags"]), self.spell)} if "tags" in given else {}
        return {"text": text, "tokens": tokens, **spans}


def find_spans(part: Part, request: Request, spellings: dict[str, str]) -> Spans | None:
    """None for a recipe that reads no spans, and for inputs that are just text."""
    if "spans" not in request.spec.annotations or part.plain:
        return None
    stated, keys = stated_columns(part, request), {header_key(column): column for column in part.columns}
    found = {
        name: next((keys[key] for key in map(name_key, names) if key in keys), None) for name, names in _NAMES.items()
    }
    found |= stated
    text, spans, tokens = found["text"], found["spans"], found["tokens"]
    spell = partial(first_spelling, spellings=spellings, request=request)
    if request.for_inputs:
        return Spans({"tokens": tokens}, spell) if tokens and not text else None
    tags = stated.get("spans") or found["tags"]
    if text and spans and not (tokens and tags == spans and _holds_tags(part, spans)):
        return Spans({"text": text, "spans": spans}, spell)
    return Spans({"tokens": tokens, "tags": tags}, spell) if tokens and tags else None


def _holds_tags(part: Part, column: str) -> bool:
    first = written_list(next(part.records(), Record({}, "")).cells.get(column))
    return not is_empty(first) and isinstance(first if isinstance(first, str) else first[0], str | int)


def joined_tokens(tokens: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """The text, and each token's place in it. There is no space between two Chinese characters."""
    pieces, places, size = list[str](), [], 0
    for token in tokens:
        gap = "" if not pieces or (WIDE.match(token) and WIDE.match(pieces[-1][-1:])) else " "
        pieces.append(gap + token)
        size += len(pieces[-1])
        places.append((size - len(token), size))
    return "".join(pieces), places


def _as_list(value: Any) -> list[str]:
    value = written_list(value)
    return [as_text(each) for each in value] if isinstance(value, list | tuple) else as_text(value).split()


def _from_tags(places: Sequence[tuple[int, int]], tags: Sequence[str], spell: Callable[[str], str]) -> str | Unusable:
    """BIO, IOB1, IO, BIOES, BILOU and BMES. An inner tag with nothing to continue starts a span."""
    if len(tags) != len(places):
        return Unusable("there are not as many tags as tokens")
    if any(tag.strip("[],").isdecimal() for tag in tags):
        return Unusable("the tags are numbers, and their names are not given: write them as O, B-NAME and I-NAME")
    spans: list[dict[str, Any]] = []
    going = None
    for (start, end), tag in zip(places, tags, strict=True):
        if tag in ("O", "o", ""):
            going = None
            continue
        found = _TAG.fullmatch(tag)
        mark, label = (found[1] or found[4] or found[5], found[2] or found[3] or "span") if found else ("I", tag)
        label = spell(label)
        if mark in "IMEL" and label == going:
            spans[-1]["end"] = end
        else:
            spans.append({"start": start, "end": end, "label": label})
        going = label if mark in "BIM" else None
    return json.dumps(spans, ensure_ascii=False)


def _from_offsets(text: str, value: Any, spell: Callable[[str], str]) -> str | Unusable:
    value = [] if is_empty(value) else written_list(value)
    if isinstance(value, Mapping) and all(isinstance(each, list) for each in value.values()):
        columns = value.get("entities")  # spaCy's wrapper. Otherwise it is Arrow's list for each key.
        value = columns or [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=False)]
    spans = []
    for given in value if isinstance(value, list | tuple) else [None]:
        if isinstance(span := _one_span(text, given), Unusable):
            return span
        spans.append(span | {"label": spell(span["label"])})
    return json.dumps(sorted(spans, key=lambda span: (span["start"], span["end"])), ensure_ascii=False)


def _one_span(text: str, given: Any) -> dict[str, Any] | Unusable:
    if isinstance(given, list | tuple) and len(given) == 3:
        given = dict(zip(_KEYS, given, strict=True))
    fields = given if isinstance(given, Mapping) else {}
    start, end, label = (
        as_text(next((fields[key] for key in keys if fields.get(key) is not None), None)).strip()
        for keys in _KEYS.values()
    )
    if not (label and all(re.fullmatch(r"\d{1,9}(\.0)?", each) for each in (start, end))):
        return Unusable('a span is not like {"start": 0, "end": 5, "label": "city"}')
    first, last = int(float(start)), int(float(end))
    if not (covered := text[first:last]).strip() or last > len(text):
        return Unusable("a span is empty or outside the text: offsets count characters from 0, and end is exclusive")
    if isinstance(fields.get("text"), str) and fields["text"].strip() != covered.strip():
        return Unusable(
            "a span's own text is not at its offsets: they must count characters, not bytes or UTF-16 units"
        )
    first += len(covered) - len(covered.lstrip())
    return {"start": first, "end": first + len(covered.strip()), "label": label}


def _columns(line: str) -> list[str]:
    return line.rstrip().split("\t") if "\t" in line.strip() else re.split(" +", line.strip(" \t\n"))


def is_conll(text: TextFile) -> bool:
    """Whether nearly every line has a word first and a tag in its last column."""
    lines = [line for line in text.head(20_000).split("\n")[:200] if line.strip() and not _is_comment(line)]
    tags = [cells[-1] for cells in map(_columns, lines) if len(cells) > 1]
    return sum(tag == "O" or bool(_TAG.fullmatch(tag)) for tag in tags) > 0.8 * len(lines)


def _is_comment(line: str) -> bool:
    return line.startswith("-DOCSTART-") or bool(re.match(r"# \S+ ?[=:]", line))


def read_conll(text: TextFile) -> Part:
    """A word a line with its tag last, and a blank line after each sentence."""

    def records() -> Iterator[Record]:
        numbered = ((number, line) for number, line in enumerate(text.lines(), 1) if not _is_comment(line))
        for is_blank, group in itertools.groupby(numbered, lambda pair: not pair[1].strip()):
            if is_blank:
                continue
            lines = {number: _columns(line) for number, line in itertools.islice(group, _LONGEST_SENTENCE + 1)}
            place = f"{text.name}, line {min(lines)}"
            if len(lines) > _LONGEST_SENTENCE:
                yield Record({}, place, f"a sentence has over {_LONGEST_SENTENCE:,} lines")
            elif lone := [number for number, cells in lines.items() if len(cells) < 2]:
                yield Record({}, f"{text.name}, line {lone[0]}", f'"{listing(lines[lone[0]])}" has no tag beside it')
            else:
                tokens, tags = zip(*((cells[0], cells[-1]) for cells in lines.values()), strict=True)
                yield Record({"tokens": list(tokens), "tags": list(tags)}, place)

    return Part(text.name, ["tokens", "tags"], records)
