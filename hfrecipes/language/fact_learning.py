"""Learns from rows and their texts how each column is expressed. Nothing here knows any particular table."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import xlogy
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression

from hfrecipes.data.columns import name_key
from hfrecipes.language.facts import UNSAID, Column, Reader, Wording, phrases_of, quote_spans, value_key, without_quotes
from hfrecipes.language.keywords import invented_numbers
from hfrecipes.language.restrictions import Phrases

MOST_VALUES = 50
ROWS_A_VALUE = 4
"""A column with few values, each in this many rows on average, can be read back from other words."""
_QUOTED_OF_FEW, _QUOTED_OF_MANY = 0.75, 0.4
"""The share of its texts that have the value itself."""
_EVIDENCE = 18.0
"""The G statistic of a cue. Chance gives that to one phrase in 45,000."""
_CUE_PRECISION = 0.6
"""How far a cue raises its value's share, from that in all rows towards certainty."""
_SILENT = 0.7
_STRAY_NAMES = 0.3

Row = tuple[Mapping[str, str], str]


def learn_wording(rows: Sequence[Row]) -> Wording:
    names = {name_key(name): name for name in _in_order(rows)}
    keyed = [({names[name_key(name)]: value for name, value in facts.items()}, text) for facts, text in rows]
    cells = {name: [facts.get(name, UNSAID) for facts, _ in keyed] for name in names.values()}
    texts = [text for _, text in rows]
    wording = Wording([_column(name, values, texts) for name, values in cells.items()])
    quotes = [[quote for each in wording.quotes(facts).values() for quote in each] for facts, _ in keyed]
    rests = list(map(without_quotes, texts, quotes))
    labels = {
        each.name: _labels(each, cells[each.name], texts) for each in wording.columns if _has_few(cells[each.name])
    }
    readers, columns = _readers(labels, rests), []
    for column in wording.columns:
        reader, silent = readers.get(column.name, (None, []))
        if column.how == "quoted":
            column = replace(column, reader=reader, names=_distinctive(column, cells[column.name], rests))
        elif reader:
            column = replace(column, how="worded", reader=reader, silent=silent)
        columns.append(column)
    strays = Counter(number for facts, text in keyed for number in invented_numbers(text, " ; ".join(facts.values())))
    return Wording(columns, sorted(number for number, count in strays.items() if count > max(2, len(rows) / 2)))


def _in_order(rows: Sequence[Row]) -> list[str]:
    """The columns in the file's order, which no one row need show, since empty cells are left out."""
    order: list[str] = []
    for names in sorted(dict.fromkeys(tuple(facts) for facts, _ in rows), key=len, reverse=True):
        for at, name in enumerate(names):
            if name not in order:
                order.insert(order.index(names[at - 1]) + 1 if at else 0, name)
    return order


def _has_few(values: Sequence[str]) -> bool:
    filled = [value_key(value) for value in values if value]
    return len(set(filled)) <= min(MOST_VALUES, len(filled) / ROWS_A_VALUE)


def _is_quoted(column: Column, value: str, text: str) -> bool:
    return all(quote_spans(text, quote) for quote in column.quotes(value))


def _column(name: str, values: Sequence[str], texts: Sequence[str]) -> Column:
    """Tries each way in which a value may be quoted, on a few hundred rows."""
    plain = Column(name, "quoted")
    pairs = [(value, text) for value, text in zip(values, texts, strict=True) if plain.quotes(value)]
    if not (pairs := pairs[:: len(pairs) // 300 + 1]):
        return Column(name, "unsaid")
    units = Counter(unit for value, text in pairs for unit in re.findall(rf"\b{re.escape(value)}([a-zA-Z]+)", text))
    number_forms = [
        "{:.2f}",
        "{:,.2f}",
        "{:.1f}",
        "{:,.0f}",
        *(f"{{}}{unit}" for unit, _ in units.most_common(1)),
    ]
    # On a tie the first wins, which also reads the 12.0 that pandas makes of 12.
    ways = [
        replace(plain, number_form="{:.0f}"),
        plain,
        replace(plain, is_list=True),
        *(replace(plain, number_form=form) for form in number_forms),
    ]
    shares = [fmean(_is_quoted(way, *pair) for pair in pairs) for way in ways]
    if max(shares) >= (_QUOTED_OF_FEW if _has_few(values) else _QUOTED_OF_MANY):
        return ways[shares.index(max(shares))]
    words = [({word for word in phrases_of(value) if len(word) > 3}, phrases_of(text)) for value, text in pairs]
    shared = fmean(bool(ours & theirs) for ours, theirs in words)
    return Column(name, "unchecked" if shared >= 0.2 else "unsaid")


def _labels(column: Column, values: Sequence[str], texts: Sequence[str]) -> list[str]:
    """What is left to be read from each text once its quoted values are blanked out."""
    return [
        UNSAID
        if not column.quotes(value) or (column.how == "quoted" and _is_quoted(column, value, text))
        else value_key(value)
        for value, text in zip(values, texts, strict=True)
    ]


def _distinctive(column: Column, values: Sequence[str], rests: Sequence[str]) -> list[str]:
    """Not those such as "restaurant", which the texts of other rows use too."""
    own = Counter(quote for value in values for quote in column.quotes(value) if any(map(str.isalpha, quote)))
    phrases = Phrases(own, any_case=False)
    strays = Counter(name for rest in rests for name in phrases.found_in(rest))
    return sorted(name for name, count in own.items() if strays[name] <= _STRAY_NAMES * count)


def _readers(labels: Mapping[str, list[str]], rests: Sequence[str]) -> dict[str, tuple[Reader, list[str]]]:
    """For each column that has cues: its reader, and the values that go unsaid.

    A phrase is a cue only for the column that explains it best. Otherwise a reader would guess a fact that the text
    leaves out from another that goes with it, as a high price does with a high rating.
    """
    phrases = [phrases_of(rest) for rest in rests]
    common = sorted(each for each, count in Counter(p for own in phrases for p in own).items() if count >= 3)
    if not (common and labels):
        return {}
    present = CountVectorizer(analyzer=list, vocabulary=common, binary=True).transform(phrases).tocsc()
    evidence = {name: _evidence(present, np.array(values)) for name, values in labels.items()}
    best, readers = np.max([strength for strength, _ in evidence.values()], 0), {}
    for name, (strength, precision) in evidence.items():
        cues = np.flatnonzero((strength == best) & (strength >= _EVIDENCE) & (precision >= _CUE_PRECISION))
        if len(cues) and (fitted := _reader(present[:, cues], [common[at] for at in cues], labels[name])):
            readers[name] = fitted
    return readers


def _evidence(present: sparse.csc_matrix, labels: np.ndarray) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each phrase: how strongly it goes with a value or with any, and its precision for that."""
    total, texts = len(labels), np.asarray(present.sum(0))[0]
    strength, precision = np.zeros(len(texts)), np.zeros(len(texts))
    for rows in [labels != UNSAID, *(labels == value for value in np.unique(labels[labels != UNSAID]))]:
        both, size = present.T @ rows.astype(float), rows.sum()
        cells = [both, texts - both, size - both, total - texts - size + both]
        margins = [texts, total - texts, size, total - size]
        g = 2 * (sum(xlogy(n, n) for n in cells) - sum(xlogy(n, n) for n in margins) + xlogy(total, total))
        stronger = (g > strength) & (both * total > texts * size)
        raised = (both / texts * total - size) / max(1, total - size)
        strength, precision = np.where(stronger, g, strength), np.where(stronger, raised, precision)
    return strength, precision


def _reader(present: sparse.csc_matrix, cues: list[str], labels: list[str]) -> tuple[Reader, list[str]] | None:
    has_cue = np.asarray(present.sum(1))[:, 0] > 0
    cueless: dict[str, list[bool]] = defaultdict(list)
    for label, found in zip(labels, has_cue, strict=True):
        cueless[label].append(not found)
    silent = sorted(
        label for label, each in cueless.items() if label and len(each) >= ROWS_A_VALUE and fmean(each) >= _SILENT
    )
    # The last rows have no cue, so that there is always an unsaid class.
    said = [label if found and label not in silent else UNSAID for label, found in zip(labels, has_cue, strict=True)]
    rows, said = sparse.vstack([present, sparse.csr_matrix((10, len(cues)))]), said + [UNSAID] * 10
    if len(set(said)) < 2:
        return None
    with warnings.catch_warnings(action="ignore"):  # That it stopped at max_iter.
        fitted = LogisticRegression(C=3, max_iter=200).fit(rows, said)
    weights, bias = fitted.coef_, fitted.intercept_
    if len(fitted.classes_) == 2:  # Only the second has a score.
        weights, bias = np.vstack([0 * weights, weights]), np.array([0, *bias])
    by_cue = dict(zip(cues, weights.T.round(2).tolist(), strict=True))
    return Reader(fitted.classes_.tolist(), bias.round(2).tolist(), by_cue), silent
