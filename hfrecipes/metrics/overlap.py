"""How much outputs share with their keywords and their references."""

import re
from collections.abc import Sequence
from statistics import fmean

from sacrebleu.metrics import BLEU

from hfrecipes.language.keywords import covers, is_chinese, is_word_character, tidy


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
    rows = [(output, texts) for output, texts in zip(outputs, references, strict=True) if texts]
    if not rows:
        return 0.0
    # sacrebleu wants one stream for each reference number. A gap must be None: "" would count as a short reference.
    most = max(len(texts) for _, texts in rows)
    streams: list[list] = [[texts[i] if i < len(texts) else None for _, texts in rows] for i in range(most)]
    chinese = is_chinese(" ".join(texts[0] for _, texts in rows))
    metric = BLEU(lowercase=True, tokenize="zh" if chinese else "13a", force=True)
    return min(metric.corpus_score([output for output, _ in rows], streams).score, 100.0)


def bleu_counts(outputs: Sequence[str], references: Sequence[Sequence[str]]) -> list[list[float]]:
    """For each output: its length, its reference's, its matching runs of 1 to 4 words, and all such runs."""
    chinese = is_chinese(" ".join(texts[0] for texts in references))
    metric = BLEU(lowercase=True, tokenize="zh" if chinese else "13a", force=True, effective_order=True)
    scores = map(metric.sentence_score, outputs, references)
    return [[each.sys_len, each.ref_len, *each.counts, *each.totals] for each in scores]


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
