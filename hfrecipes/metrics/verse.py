"""How well poems keep their forms, and how varied their words are. A rate is None when no form asks for it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from hfrecipes.language.forms import Form
from hfrecipes.language.lexicon import words
from hfrecipes.language.scansion import Scan, faults, scan


def form_valid(outputs: Sequence[str], forms: Sequence[Form]) -> float | None:
    """The share of poems without a fault. Free verse of any length asks for nothing and is left out."""
    return _share(not faults(poem, form) for poem, form in zip(outputs, forms, strict=True) if form.line_count)


def syllable_accuracy(outputs: Sequence[str], forms: Sequence[Form]) -> float | None:
    """The share of the forms' lines that were written with the right number of syllables."""
    return _share(hit for result in _scans(outputs, forms) for hit in result.syllables)


def rhyme_accuracy(outputs: Sequence[str], forms: Sequence[Form]) -> float | None:
    """Of the lines that have to rhyme with an earlier one, the share that do."""
    return _share(hit for result in _scans(outputs, forms) for hit in result.rhyme.values())


def metre_accuracy(outputs: Sequence[str], forms: Sequence[Form]) -> float | None:
    """The share of the metrical forms' lines that have every main stress on a beat."""
    return _share(hit for result in _scans(outputs, forms) for hit in result.metre)


def distinct_1(outputs: Sequence[str]) -> float:
    """Different words over all words, pooled over the poems."""
    return _distinct([word for poem in outputs for word in words(poem)])


def distinct_2(outputs: Sequence[str]) -> float:
    """Different pairs of adjacent words over all such pairs, pooled over the poems."""
    return _distinct([pair for poem in outputs for pair in pairwise(words(poem))])


def _scans(outputs: Sequence[str], forms: Sequence[Form]) -> Iterator[Scan]:
    return (scan(poem, form) for poem, form in zip(outputs, forms, strict=True))


def _share(hits: Iterable[bool]) -> float | None:
    counted = list(hits)
    return sum(counted) / len(counted) if counted else None


def _distinct(items: Sequence[object]) -> float:
    return len(set(items)) / len(items) if items else 0.0
