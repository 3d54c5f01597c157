"""Cuts a text that is too long for one pass into windows, or into pieces that follow its sentences."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import regex

from hfrecipes.language.pieces import pieces_of
from hfrecipes.limits import MAX_INPUT_CHARACTERS

TOO_LONG_TO_READ = f"the text is longer than {MAX_INPUT_CHARACTERS:,} characters, the limit"
SENTENCE_TOKENS = 12
"""Pieces of this size are single sentences, but for very short ones."""
# A line that goes on in lower case was only wrapped.
_SENTENCE_END = regex.compile(r"""[.!?…]["'”’)]?\s|[。！？।؟]|\n(?![ \t]*\p{Ll})""")


class Window(NamedTuple):
    read: range
    """The tokens that the model sees."""
    own: range
    """Those that it answers for. Each token is one window's own."""


def sliding_windows(tokens: int, size: int, stride: int) -> list[Window]:
    """Windows that advance by `stride`. Each owns the tokens that no earlier one has read."""
    starts = range(0, max(tokens - size, 0) + stride, stride)
    ends = [min(start + size, tokens) for start in starts]
    return cut_windows(starts, size, [0, *ends])


def even_size(tokens: int, most: int) -> int:
    """The size of the fewest windows that hold the tokens, so that the last is no stub."""
    return math.ceil(tokens / math.ceil(tokens / most))


def overlapping_windows(tokens: int, size: int) -> list[Window]:
    """A quarter of each is also in the next. A token belongs to the window in which it has the most context."""
    starts = [*range(0, tokens - size, size - size // 4), max(0, tokens - size)]
    middles = [(before + size + after) // 2 for before, after in pairwise(starts)]
    return cut_windows(starts, size, [0, *middles, tokens])


def cut_windows(starts: Sequence[int], size: int, borders: Sequence[int]) -> list[Window]:
    owned = [range(first, last) for first, last in pairwise(borders)]
    return [Window(range(start, min(start + size, borders[-1])), own) for start, own in zip(starts, owned, strict=True)]


def text_windows(text: str, size: int, count: Callable[[str], int]) -> list[str]:
    """Overlapping stretches of the text, cut between words, in each of which `count` finds at most `size` tokens."""
    tokens = count(text)
    if tokens <= size or len(text) <= 1:
        return [text]
    words = pieces_of(text)
    if len(words) == 1:
        words = list(text)
    # Words differ in their tokens, so a tenth is left spare, and a window that is still too long is cut again.
    words_a_window = max(1, int(0.9 * len(words) * size / tokens))
    stretches = ("".join(words[read.start : read.stop]) for read, _ in overlapping_windows(len(words), words_a_window))
    return [window for stretch in stretches for window in text_windows(stretch, size, count)]


def sentences_of(text: str) -> list[str]:
    """With their spaces, so that they make up the text."""
    ends = [found.end() for found in _SENTENCE_END.finditer(text)]
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


def sentence_pieces(text: str, size: int, most: int, count: Callable[[str], int]) -> list[str]:
    """Runs of sentences of up to `size` tokens, each once. A sentence of over `most` tokens is cut into windows."""
    runs, tokens = [""], 0
    for sentence in sentences_of(text):
        added = count(sentence.strip())
        if tokens and added and tokens + added > size:
            runs.append("")
            tokens = 0
        runs[-1] += sentence
        tokens += added
    pieces = []
    for run in map(str.strip, runs):
        pieces += [run] if count(run) <= most else text_windows(run, min(2 * size, most), count)
    return list(dict.fromkeys(pieces))
