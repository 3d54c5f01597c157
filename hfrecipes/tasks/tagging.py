"""Between spans of characters and tags of tokens: words, and the best valid sequence."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hfrecipes.language.pieces import piece_places


class Tagged(NamedTuple):
    start: int
    end: int
    label: str


@dataclass
class Word:
    """What gets one tag, which is that of its first token."""

    start: int
    end: int
    token: int


def words_of(text: str, offsets: Sequence[tuple[int, int]], places: Sequence[tuple[int, int]] | None) -> list[Word]:
    """`offsets` are the tokens', and `places` the words' if they are known. Words that share a token are one."""
    if places is None:
        places = [(start, end) for start, end in piece_places(text) if not text[start:end].isspace()]
    starts, ends, words = [start for start, _ in places], [end for _, end in places], list[Word]()
    for token, (start, end) in enumerate(offsets):
        first, last = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end) - 1
        if first > last or start == end:
            continue  # It is a space.
        if words and starts[first] < words[-1].end:
            words[-1].end = max(words[-1].end, ends[last])
        else:
            words.append(Word(starts[first], ends[last], token))
    return words


def token_places(text: str, offsets: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Words of one token each, for spans that start or end inside ordinary words."""
    inside = {start for start, _ in offsets if text[start : start + 1].isalnum()}
    places: list[tuple[int, int]] = []
    for start, end in piece_places(text):
        if not text[start:end].isspace():
            cuts = [start, *(at for at in range(start + 1, end) if at in inside), end]
            places += pairwise(cuts)
    return places


@dataclass
class Alignment:
    tags: list[str]
    """One for each word."""
    overlapping: list[Tagged] = field(default_factory=list)
    """Left out, for a longer span."""
    cutting: list[Tagged] = field(default_factory=list)
    """Widened to whole words, or left out if the tokenizer drops their text."""


def align(words: Sequence[Word], spans: Sequence[Tagged]) -> Alignment:
    starts, ends, found = [word.start for word in words], [word.end for word in words], Alignment(["O"] * len(words))
    for span in sorted(set(spans), key=lambda span: (span.start - span.end, span)):
        first, last = bisect.bisect_right(ends, span.start), bisect.bisect_left(starts, span.end) - 1
        if any(tag != "O" for tag in found.tags[first : last + 1]):
            found.overlapping.append(span)
            continue
        if first > last or (starts[first], ends[last]) != span[:2]:
            found.cutting.append(span)
        for at in range(first, last + 1):
            found.tags[at] = f"{'I' if at > first else 'B'}-{span.label}"
    return found


def best_spans(words: Sequence[Word], logprobs: np.ndarray, tags: Sequence[str]) -> list[Tagged]:
    """Viterbi's search over (words, tags), in which an inner tag only continues a span of its own label."""
    if not words:
        return []
    labels = [tag[2:] if tag[:2] in ("B-", "I-") else tag for tag in tags]
    # A model that has no B for a label starts its spans with I.
    beginnings = {tag[2:]: at for at, tag in enumerate(tags) if tag.startswith("B-")}
    inner = np.array([at for at, tag in enumerate(tags) if tag.startswith("I-") and tag[2:] in beginnings], int)
    first = np.array([beginnings[labels[at]] for at in inner], int)
    scores, back = logprobs[0].astype(float), []
    scores[inner] = -np.inf
    for row in logprobs[1:]:
        # An inner tag follows its own B or itself, and any other the best tag so far: no table of all pairs is needed.
        previous = np.full(len(tags), scores.argmax())
        previous[inner] = np.where(scores[first] >= scores[inner], first, inner)
        back.append(previous)
        scores = scores[previous] + row
    path = [int(scores.argmax())]
    for pointers in reversed(back):
        path.append(int(pointers[path[-1]]))
    spans, before = list[Tagged](), None
    for word, at in zip(words, reversed(path), strict=True):
        if tags[at] != "O" and labels[at] == before and not tags[at].startswith("B-"):
            spans[-1] = spans[-1]._replace(end=word.end)
        elif tags[at] != "O":
            spans.append(Tagged(word.start, word.end, labels[at]))
        before = labels[at]
    return spans
