"""Reads the spans of a text from character offsets, from tags, or from values that stand in it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hfrecipes.data.labels import first_spelling, named_by_number
from hfrecipes.data.plain import WIDE
from hfrecipes.data.records import Request, Unusable, as_text, is_empty, parsed, written_list
from hfrecipes.data.versions import Since

_KEYS = {
    "start": ("start", "start_offset", "start_char", "begin"),
    "end": ("end", "end_offset", "end_char"),
    "label": ("label", "labels", "type", "entity_group", "entity", "tag"),
}
OUTSIDE = ("O", "o", "", "_")
_TAG = re.compile(r"([BIMELSU])[-_](.+)|(.+)-([BIMELSU])|([BIMELSU])", re.DOTALL)


def is_tag(text: str) -> bool:
    return text == "O" or _TAG.fullmatch(text) is not None


def joined_tokens(tokens: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """The text, and each token's place in it. There is no space between two Chinese characters."""
    pieces, places, size = list[str](), [], 0
    for token in tokens:
        gap = "" if not pieces or (WIDE.match(token) and WIDE.match(pieces[-1][-1:])) else " "
        pieces.append(gap + token)
        size += len(pieces[-1])
        places.append((size - len(token), size))
    return "".join(pieces), places


def as_list(value: Any) -> list[str]:
    value = written_list(value)
    return [as_text(each) for each in value] if isinstance(value, list | tuple) else as_text(value).split()


def from_tags(places: Sequence[tuple[int, int]], tags: Sequence[str], request: Request, word_by_word: bool) -> str:
    """BIO, IOB1, IO, BIOES, BILOU and BMES. An inner tag with nothing to continue starts a span."""
    if len(tags) != len(places):
        raise Unusable("there are not as many tags as tokens")
    if request.spec.declared_labels:
        tags = [named_by_number(tag, request) or tag for tag in tags]
    if any(tag.strip("[],").isdecimal() for tag in tags):
        raise Unusable("the tags are numbers: give their names in order, as in --labels O,B-NAME,I-NAME")
    outside = OUTSIDE if request.has(Since.FIELD_LAYOUTS) else ("O", "o", "")
    spans: list[dict[str, Any]] = []
    going = None
    for (start, end), tag in zip(places, tags, strict=True):
        if tag in outside:
            going = None
            continue
        mark, label = "S" if word_by_word else "I", tag
        if found := _TAG.fullmatch(tag):
            mark, label = found[1] or found[4] or found[5], found[2] or found[3] or "span"
        label = first_spelling(label, request)
        if mark in "IMEL" and label == going:
            spans[-1]["end"] = end
        else:
            spans.append({"start": start, "end": end, "label": label})
        going = label if mark in "BIM" else None
    return json.dumps(spans, ensure_ascii=False)


def from_offsets(text: str, value: Any, request: Request) -> str:
    is_current = request.has(Since.FIELD_LAYOUTS)
    value = [] if is_empty(value) else parsed(value) if is_current else written_list(value)
    if isinstance(value, Mapping) and all(isinstance(each, list) for each in value.values()):
        columns = value.get("entities")  # spaCy's wrapper. Otherwise it is Arrow's list for each key.
        value = columns or [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=False)]
    spans = []
    for given in value if isinstance(value, list | tuple) else [None]:
        fields = given if isinstance(given, Mapping) and is_current else {}
        if fields.get("answer") in ("reject", "ignore"):
            continue
        if isinstance(fields.get("labels"), list) and len(fields["labels"]) > 1:
            raise Unusable("a span has several labels")
        spans.append(_one_span(text, given))
    return _as_stored(spans, request)


def from_fields(text: str, value: Any, request: Request) -> str:
    """Longer values go first, so that the 4 of "at 4 pm" is not also the 4 of "a table for 4"."""
    fields = {} if is_empty(value) else parsed(value)
    if not isinstance(fields, Mapping):
        raise Unusable("the fields are not an object")
    spans: list[dict[str, Any]] = []
    for name, written in sorted(_values(fields), key=lambda pair: -len(pair[1])):
        exact = re.escape(written)
        patterns = (rf"(?<!\w){exact}(?!\w)", rf"(?i)(?<![a-z\d]){exact}(?![a-z\d])", rf"(?<!\d){exact}(?!\d)")
        places = (found.span() for pattern in patterns for found in re.finditer(pattern, text))
        taken = [(each["start"], each["end"]) for each in spans]
        if place := next((at for at in places if all(at[1] <= start or end <= at[0] for start, end in taken)), None):
            spans.append({"start": place[0], "end": place[1], "label": name})
        else:
            request.unlearned["value", "it does not stand in the text"] += 1
    return _as_stored(spans, request)


def _values(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Each text and number, under its field's name."""
    if isinstance(value, Mapping | list):
        for key, each in value.items() if isinstance(value, Mapping) else ((name, each) for each in value):
            yield from _values(each, key)
    elif not (is_empty(value) or isinstance(value, bool)):
        yield name, as_text(value).strip()


def _as_stored(spans: list[dict[str, Any]], request: Request) -> str:
    spans = [span | {"label": first_spelling(span["label"], request)} for span in spans]
    return json.dumps(sorted(spans, key=lambda span: (span["start"], span["end"])), ensure_ascii=False)


def _one_span(text: str, given: Any) -> dict[str, Any]:
    if isinstance(given, list | tuple) and len(given) == 3:
        given = dict(zip(_KEYS, given, strict=True))
    fields = given if isinstance(given, Mapping) else {}
    start, end, label = (
        as_text(next((fields[key] for key in keys if fields.get(key) is not None), None)).strip()
        for keys in _KEYS.values()
    )
    if not (label and all(re.fullmatch(r"\d{1,9}(\.0)?", each) for each in (start, end))):
        raise Unusable('a span is not like {"start": 0, "end": 5, "label": "city"}')
    first, last = int(float(start)), int(float(end))
    if not (covered := text[first:last]).strip() or last > len(text):
        raise Unusable("a span is empty or outside the text: offsets count characters from 0, and end is exclusive")
    if isinstance(fields.get("text"), str) and fields["text"].strip() != covered.strip():
        raise Unusable("a span's own text is not at its offsets: they must count characters, not bytes or UTF-16 units")
    first += len(covered) - len(covered.lstrip())
    return {"start": first, "end": first + len(covered.strip()), "label": label}
