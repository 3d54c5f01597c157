"""From a text to a token classifier's inputs, and from its logits to spans.

An ONNX export ships this source, so it imports no more of the package than `Tagger.export_files` puts with it.
"""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hfrecipes.language.pieces import piece_places
from hfrecipes.tasks.windows import Window, overlapping_windows

LEAST_DOUBT = 1e-6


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


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def best_path(logprobs: np.ndarray, tags: Sequence[str]) -> list[int]:
    """Viterbi's search over (words, tags), in which an inner tag only continues a span of its own label."""
    if not len(logprobs):
        return []
    # A model that has no B for a label starts its spans with I.
    beginnings = {tag[2:]: at for at, tag in enumerate(tags) if tag.startswith("B-")}
    inner = np.array([at for at, tag in enumerate(tags) if tag.startswith("I-") and tag[2:] in beginnings], int)
    first = np.array([beginnings[tags[at][2:]] for at in inner], int)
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
    return path[::-1]


class Span(NamedTuple):
    start: int
    end: int
    label: str
    logprobs: tuple[float, ...] = ()
    """Of its words' tags, where a model found it."""

    def as_dict(self, text: str) -> dict[str, Any]:
        return {"start": self.start, "end": self.end, "label": self.label, "text": text[self.start : self.end]}


def best_spans(words: Sequence[Word], logprobs: np.ndarray, tags: Sequence[str]) -> tuple[list[Span], float]:
    """With the log-probability of all the words' tags."""
    spans, before, total = list[Span](), None, 0.0
    for word, row, at in zip(words, logprobs, best_path(logprobs, tags), strict=True):
        tag, logprob = tags[at], float(row[at])
        label = tag[2:] if tag[:2] in ("B-", "I-") else tag
        if tag != "O" and label == before and not tag.startswith("B-"):
            spans[-1] = spans[-1]._replace(end=word.end, logprobs=(*spans[-1].logprobs, logprob))
        elif tag != "O":
            spans.append(Span(word.start, word.end, label, (logprob,)))
        before, total = label, total + logprob
    return spans, total


class Reading(NamedTuple):
    text: str
    offsets: list[tuple[int, int]]
    words: list[Word]
    windows: list[Window]
    inputs: list[list[int]]
    """The token ids for each window."""
    first: int
    """Where the text starts in each of those."""
    markers: Sequence[int] = ()
    """The places before that, whose tags are choices."""


class NoRoom(ValueError):
    """What stands before the text fills the window."""


class Answer(NamedTuple):
    value: Any
    confidence: float
    """The chance that all of it is right."""
    disputed: Sequence[str] = ()
    """The fields on which the windows of a long text disagree."""


@dataclass(frozen=True, kw_only=True)
class SpanDecoder:
    tags: list[str]
    wrapping: tuple[list[int], list[int]]
    """The special tokens before and after a text."""
    window: int
    tags_each_token: bool = False
    temperature: float = 1.0
    """What an answer's log-odds are divided by."""

    def read(self, text: str, tokenizer: Any, context: Mapping[str, str]) -> Reading:
        return self._in_windows(text, tokenizer, [], self.window - sum(map(len, self.wrapping)))

    def _in_windows(self, text: str, tokenizer: Any, lead: list[int], size: int) -> Reading:
        """Each has the tokens of `lead`, and up to `size` of the text."""
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        words = words_of(text, offsets, token_places(text, offsets) if self.tags_each_token else None)
        windows = overlapping_windows(len(ids), size) if words or lead else []
        before, after = self.wrapping[0] + lead, self.wrapping[1]
        inputs = [before + ids[read.start : read.stop] + after for read, _ in windows]
        return Reading(text, offsets, words, windows, inputs, len(before))

    def decode(self, reading: Reading, logits: Sequence[np.ndarray]) -> Answer:
        """`logits` has (tokens, labels) for each of the reading's inputs."""
        spans, logprob = best_spans(reading.words, self._word_logprobs(reading, logits), self.tags)
        return Answer([span.as_dict(reading.text) for span in spans], self._confidence(logprob))

    def _word_logprobs(self, reading: Reading, logits: Sequence[np.ndarray]) -> np.ndarray:
        tokens = np.zeros((len(reading.offsets), len(self.tags)), np.float32)
        for (read, own), window in zip(reading.windows, logits, strict=True):
            skipped = reading.first + own.start - read.start
            tokens[own.start : own.stop] = window[skipped : skipped + len(own), : len(self.tags)]
        return log_softmax(tokens[[word.token for word in reading.words]])

    def _confidence(self, logprob: float) -> float:
        chance = np.clip(np.exp(logprob), LEAST_DOUBT, 1 - LEAST_DOUBT)
        log_odds = np.log(chance / (1 - chance)) / self.temperature
        return round(float(np.exp(-np.logaddexp(0, -log_odds))), 6)
