"""The metrics of written text: against references, keywords, verse forms and the training text."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from sacrebleu.metrics import BLEU

from hfrecipes.language.forms import Form, faults, parse_form, scan
from hfrecipes.language.keywords import covers, is_chinese, is_word_character, tidy
from hfrecipes.language.lexicon import words
from hfrecipes.metrics.stats import metric_value

RUN = 8
"""Words, or Chinese characters, in a row."""
_UNIT = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")


class Output(NamedTuple):
    text: str
    references: Sequence[str] = ()
    requirements: Sequence[str] = ()
    """What it had to satisfy: its keywords, or its form alone."""
    exact: bool = False
    """Whether keywords must appear as written."""

    @property
    def form(self) -> Form:
        return parse_form(self.requirements[0] if self.requirements else "free")


def _coverage(output: Output) -> float:
    """The share of its keywords that it covers. An output with none is fully covered."""
    keywords = [keyword for keyword in output.requirements if keyword.strip()]
    return fmean(covers(output.text, keyword, exact=output.exact) for keyword in keywords) if keywords else 1.0


def _with_closest(score: Callable[[str, str], float]) -> Callable[[Output], list[float]]:
    """An output's score against its closest reference. One with no reference is left out."""
    return lambda output: [max(score(output.text, text) for text in output.references)] if output.references else []


def _set_f1(output: str, reference: str) -> float:
    """Of their comma-separated items."""
    given, wanted = ({_plain(item) for item in re.split("[,，、]", text)} - {""} for text in (output, reference))
    return 2 * len(given & wanted) / (len(given) + len(wanted) or 1)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def plain_words(text: str) -> list[str]:
    """Lower-cased words without punctuation; each character of a script without spaces is a word."""
    spaced = (c if is_word_character(c) else f" {c} " if c.isalnum() else " " for c in tidy(text).lower())
    return re.findall(r"\S+", "".join(spaced))


def _rouge_l(output_text: str, reference_text: str) -> float:
    """The F1 of their words' longest common subsequence."""
    output, reference = plain_words(output_text), plain_words(reference_text)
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


def _bleu_counts(outputs: Sequence[Output]) -> list[list[float]]:
    """For each, in lower case: its length, its reference's, its matching runs of 1 to 4 words, and all such runs."""
    chinese = is_chinese(" ".join(output.references[0] for output in outputs if output.references))
    metric = BLEU(lowercase=True, tokenize="zh" if chinese else "13a", force=True, effective_order=True)
    scores = (
        metric.sentence_score(output.text, output.references) if output.references else None for output in outputs
    )
    return [[each.sys_len, each.ref_len, *each.counts, *each.totals] if each else [0] * 10 for each in scores]


_MEANS: dict[str, Callable[[Output], Collection[float]]] = {
    "coverage": lambda output: [_coverage(output)],
    "all_covered": lambda output: [_coverage(output) == 1],
    "rouge_l": _with_closest(_rouge_l),
    "exact_match": _with_closest(lambda output, reference: _plain(output) == _plain(reference)),
    "set_f1": _with_closest(_set_f1),
    # Free verse of any length asks for nothing.
    "form_valid": lambda output: [not faults(output.text, output.form)] if output.form.line_count else [],
    "syllable_accuracy": lambda output: scan(output.text, output.form).syllables,
    "rhyme_accuracy": lambda output: scan(output.text, output.form).rhyme.values(),
    "metre_accuracy": lambda output: scan(output.text, output.form).metre,
}
"""Each gives an output a value for each thing that was asked of it. The metric is the mean of all those."""
_DISTINCT: dict[str, Callable[[list[str]], Iterable[object]]] = {"distinct_1": list, "distinct_2": pairwise}
"""Different words, or pairs of adjacent words, over all of them, pooled over the outputs."""
TEXT_METRICS = ("bleu", *_MEANS, *_DISTINCT)


def text_counts(name: str, outputs: Sequence[Output]) -> list[list[float]]:
    if name == "bleu":
        return _bleu_counts(outputs)
    return [[sum(values), len(values)] for values in map(_MEANS[name], outputs)]


def text_metric(name: str, outputs: Sequence[Output]) -> float | None:
    """None where nothing was asked of the outputs."""
    if name in _DISTINCT:
        items = [item for output in outputs for item in _DISTINCT[name](words(output.text))]
        return len(set(items)) / (len(items) or 1)
    counts = text_counts(name, outputs)
    return metric_value(name, counts) if any(map(any, counts)) else None


def _units(text: str) -> list[str]:
    return _UNIT.findall(text.casefold())


def _runs(units: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip(*(units[start:] for start in range(RUN)), strict=False))


def copied_share(outputs: Sequence[str], training: Iterable[str]) -> float:
    """The share of the outputs' words that lie in a run found in training. A shorter output must be a whole text."""
    generated = [_units(output) for output in outputs]
    wanted = {run for units in generated for run in _runs(units) or [tuple(units)]}
    found: set[tuple[str, ...]] = set()
    for units in map(_units, training):
        found |= wanted.intersection(_runs(units) or [tuple(units)])
    copied = 0
    for units in generated:
        starts = (at for at, run in enumerate(_runs(units) or [tuple(units)]) if run in found)
        copied += len({place for at in starts for place in range(at, min(at + RUN, len(units)))})
    return copied / max(1, sum(map(len, generated)))
