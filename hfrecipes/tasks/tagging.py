"""Between spans of characters and tags of tokens: words, windows, and the best valid sequence."""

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


class Window(NamedTuple):
    read: range
    own: range
    """The tokens that are tagged in this window, since they have the most context in it."""


def windows(tokens: int, size: int) -> list[Window]:
    """A quarter of each is also in the next."""
    starts = [*range(0, tokens - size, size - size // 4), max(0, tokens - size)]
    middles = [(before + size + after) // 2 for before, after in pairwise(starts)]
    borders = zip(starts, [0, *middles], [*middles, tokens], strict=True)
    return [Window(range(start, min(start + size, tokens)), range(first, last)) for start, first, last in borders]


def best_spans(words: Sequence[Word], logprobs: np.ndarray, tags: Sequence[str]) -> list[Tagged]:
    """Viterbi's search over (words, tags), in which an inner tag only continues a span of its own label."""
    if not words:
        return []
    labels = [tag[2:] if tag[:2] in ("B-", "I-") else tag for tag in tags]
    # A model that has no B for a label starts its spans with I.
    inner = np.array([tag.startswith("I-") and f"B-{tag[2:]}" in tags for tag in tags])
    barred = np.where(inner[None] & (np.array(labels)[:, None] != np.array(labels)[None]), -np.inf, 0)
    scores, back = np.where(inner, -np.inf, logprobs[0]), []
    for row in logprobs[1:]:
        paths = scores[:, None] + barred
        back.append(paths.argmax(0))
        scores = paths.max(0) + row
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
