"""The metrics of written text: against references, keywords, verse forms and the training text."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from sacrebleu.metrics import BLEU

from hfrecipes.language.forms import Form, Scan, faults, parse_form, scan
from hfrecipes.language.keywords import covers, is_chinese, is_word_character, tidy
from hfrecipes.language.lexicon import words

RUN = 8
"""Words, or Chinese characters, in a row."""
_UNIT = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")


def _shares(outputs: Sequence[str], keywords: Sequence[Sequence[str]], exact: bool) -> list[float]:
    return [
        fmean([covers(output, keyword, exact=exact) for keyword in row if keyword.strip()] or [True])
        for output, row in zip(outputs, keywords, strict=True)
    ]


def coverage(outputs: Sequence[str], keywords: Sequence[Sequence[str]], *, exact: bool = False) -> float:
    """The mean share of its keywords that an output covers. A row without keywords is fully covered."""
    return fmean(_shares(outputs, keywords, exact) or [0])


def all_covered(outputs: Sequence[str], keywords: Sequence[Sequence[str]], *, exact: bool = False) -> float:
    """The share of outputs that cover all of their keywords."""
    return fmean([share == 1 for share in _shares(outputs, keywords, exact)] or [0])


def bleu(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """Lower-cased corpus BLEU, from 0 to 100. Each output has any number of references; one with none is left out."""
    return bleu_from_counts([sum(column) for column in zip([0] * 10, *bleu_counts(outputs, references), strict=True)])


def bleu_counts(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> list[list[float]]:
    """For each output: its length, its reference's, its matching runs of 1 to 4 words, and all such runs."""
    chinese = is_chinese(" ".join(texts[0] for texts in references if texts))
    metric = BLEU(lowercase=True, tokenize="zh" if chinese else "13a", force=True, effective_order=True)
    scores = (texts and metric.sentence_score(text, texts) for text, texts in zip(outputs, references, strict=True))
    return [[each.sys_len, each.ref_len, *each.counts, *each.totals] if each else [0] * 10 for each in scores]


def bleu_from_counts(totals: Sequence[float]) -> float:
    counts = [round(each) for each in totals]
    return min(BLEU.compute_bleu(counts[2:6], counts[6:], counts[0], counts[1], "exp").score, 100.0)


def rouge_l(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The mean F1, from 0 to 1, of the longest common subsequence with each output's closest reference."""
    best = [
        max(_subsequence_f1(plain_words(output), plain_words(text)) for text in texts)
        for output, texts in zip(outputs, references, strict=True)
        if texts
    ]
    return fmean(best or [0])


def exact_match(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The share of outputs that equal one of their references, up to case and spacing."""
    pairs = zip(outputs, references, strict=True)
    return fmean([_plain(output) in map(_plain, texts) for output, texts in pairs] or [0])


def set_f1(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """The mean F1 of an output's comma-separated items against those of its closest reference."""

    def f1(output: str, reference: str) -> float:
        found, wanted = ({_plain(item) for item in re.split("[,，、]", text)} - {""} for text in (output, reference))
        return 2 * len(found & wanted) / (len(found) + len(wanted) or 1)

    pairs = zip(outputs, references, strict=True)
    return fmean([max(f1(output, text) for text in texts) for output, texts in pairs if texts] or [0])


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def plain_words(text: str) -> list[str]:
    """Lower-cased words without punctuation; each character of a script without spaces is a word."""
    spaced = (c if is_word_character(c) else f" {c} " if c.isalnum() else " " for c in tidy(text).lower())
    return re.findall(r"\S+", "".join(spaced))


def _subsequence_f1(output: list[str], reference: list[str]) -> float:
    if not output or not reference:
        return 0.0
    # One row of the usual table is held in the bits of an integer, so texts of thousands of words stay quick.
    places: dict[str, int] = {}
    for index, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << index
    row = ones = (1 << len(reference)) - 1
    for word in output:
        matches = row & places.get(word, 0)
        row = ((row + matches) | (row - matches)) & ones
    return 2 * (len(reference) - row.bit_count()) / (len(output) + len(reference))


def _units(text: str) -> list[str]:
    return _UNIT.findall(text.casefold())


def _runs(units: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip(*(units[start:] for start in range(RUN)), strict=False))


def copied_share(outputs: Sequence[str], training: Iterable[str]) -> float:
    """The share of the outputs' words that lie in a run found in training. A shorter output must be a whole text."""
    written = [_units(output) for output in outputs]
    wanted = {run for units in written for run in _runs(units) or [tuple(units)]}
    found: set[tuple[str, ...]] = set()
    for units in map(_units, training):
        found |= wanted.intersection(_runs(units) or [tuple(units)])
    copied = 0
    for units in written:
        starts = (at for at, run in enumerate(_runs(units) or [tuple(units)]) if run in found)
        copied += len({place for at in starts for place in range(at, min(at + RUN, len(units)))})
    return copied / max(1, sum(map(len, written)))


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


@dataclass(frozen=True)
class Outputs:
    texts: list[str]
    references: list[list[str]]
    requirements: list[list[str]]
    """What each text had to satisfy: its keywords, or its form alone."""
    exact: bool = False
    """Whether keywords must appear as written."""


TextMetricFunction = Callable[[Outputs], float | None]
"""It gives None where nothing was asked of the outputs."""


def _of_forms(metric: Callable[..., float | None]) -> TextMetricFunction:
    return lambda outputs: metric(outputs.texts, [parse_form((asked or ["free"])[0]) for asked in outputs.requirements])


TEXT_METRICS: dict[str, TextMetricFunction] = {
    "coverage": lambda outputs: coverage(outputs.texts, outputs.requirements, exact=outputs.exact),
    "all_covered": lambda outputs: all_covered(outputs.texts, outputs.requirements, exact=outputs.exact),
    "bleu": lambda outputs: bleu(outputs.texts, outputs.references),
    "rouge_l": lambda outputs: rouge_l(outputs.texts, outputs.references),
    "exact_match": lambda outputs: exact_match(outputs.texts, outputs.references),
    "set_f1": lambda outputs: set_f1(outputs.texts, outputs.references),
    "form_valid": _of_forms(form_valid),
    "syllable_accuracy": _of_forms(syllable_accuracy),
    "rhyme_accuracy": _of_forms(rhyme_accuracy),
    "metre_accuracy": _of_forms(metre_accuracy),
    "distinct_1": lambda outputs: distinct_1(outputs.texts),
    "distinct_2": lambda outputs: distinct_2(outputs.texts),
}


def row_counts(name: str, outputs: Sequence[str], references: Sequence[list[str]]) -> list[list[float]]:
    """A metric against references, as counts for each output. One that has no reference counts for nothing."""
    if name == "bleu":
        return bleu_counts(outputs, references)
    rows = (Outputs([output], [texts], [[]]) for output, texts in zip(outputs, references, strict=True))
    return [[TEXT_METRICS[name](row) or 0.0, float(any(row.references))] for row in rows]
