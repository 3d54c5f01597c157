"""Learns how a table's columns are put into words, and finds which of a row's facts a text states."""

import hashlib
import math
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import chdtri, xlogy
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer
from sklearn.linear_model import LogisticRegression

from hfrecipes.data.columns import name_key
from hfrecipes.data.versions import READING_VERSION, Since
from hfrecipes.language import keywords
from hfrecipes.language.keywords import UNSPACED, Phrases, Restrictions, invented_numbers, tidy

UNSAID = ""
"""What a reader finds where a text says nothing of its column."""
LONGEST_CUE = 3
_BLANK = "\ue000"
_TOKEN = re.compile(rf"[{UNSPACED}]|n't|[^\W_{UNSPACED}]+?(?=n't)|[^\W_{UNSPACED}]+|[.!?。{_BLANK}$€£¥%]")
_NUMBER = re.compile(r"(0|[1-9][0-9]{0,14})(\.[0-9]{1,15})?")

MOST_VALUES = 50
ROWS_A_VALUE = 4
"""A column with few values, each in this many rows on average, can be read back from other words."""
_QUOTED_OF_FEW, _QUOTED_OF_MANY = 0.75, 0.4
"""The share of its texts that have the value itself."""
_LEAST_EVIDENCE, _CHANCE_CUES = 9.0, 0.3
"""A cue's G statistic is at least the first, and so high that chance gives it to only so many of all the phrases."""
_CUE_PRECISION = 0.6
"""How far a cue raises its value's share, from that in all rows towards certainty."""
_SILENT = 0.7
_STRAY_NAMES = 0.3
_USUAL_WORD = 0.03
"""The share of the texts that have a word beside a fact, from which it counts as a way to state one."""
_CLAUSE_END = re.compile(r"[.!?;,](?:\s|$)")

Row = tuple[Mapping[str, str], str]


@dataclass(frozen=True)
class Reader:
    """A logistic regression from a text's phrases to one column's value."""

    values: list[str]
    bias: list[float]
    cues: dict[str, list[float]]

    def read(self, phrases: set[str]) -> dict[str, float]:
        """The chance of each value."""
        found = [self.cues[phrase] for phrase in sorted(phrases & self.cues.keys())]
        if not found:
            return {UNSAID: 1.0}
        scores = [sum(each) for each in zip(self.bias, *found, strict=True)]
        weights = [math.exp(score - max(scores)) for score in scores]
        return {value: weight / sum(weights) for value, weight in zip(self.values, weights, strict=True)}


@dataclass(frozen=True)
class Column:
    name: str
    how: Literal["quoted", "worded", "unchecked", "unsaid"]
    number_form: str = ""
    """How the texts write a cell that is a number, as in `{:,.2f}` or `{}ml`."""
    is_list: bool = False
    names: list[str] = field(default_factory=list)
    """Its quoted values that a text has only if its row does."""
    silent: list[str] = field(default_factory=list)
    """Its values that the texts leave out, as they may "no". A shipped model has only their digests."""
    reader: Reader | None = None

    def is_silent(self, value: str) -> bool:
        return bool(self.silent) and (value_key(value) in self.silent or _digest(value_key(value)) in self.silent)

    def spell(self, value: str) -> str:
        """As the texts would write it. A form never rounds."""
        if not (self.number_form and _NUMBER.fullmatch(value)):
            return value
        form, _, unit = self.number_form.partition("}")
        written = value if form == "{" else f"{form}}}".format(Decimal(value))
        return (written if Decimal(written.replace(",", "")) == Decimal(value) else value) + unit

    def quotes(self, value: str) -> list[str]:
        """Whatever has no letter or digit, such as a dash, stands for an empty cell."""
        parts = re.split(r"[;，、；]|, ", value) if self.is_list else [self.spell(value)]
        return [part.strip() for part in parts if any(map(str.isalnum, part))]


@dataclass(frozen=True)
class Check:
    """The columns that a text gets wrong. One whose value it changes is in both lists."""

    missing: list[str]
    invented: list[str]
    numbers: list[str]
    """Those in the text that the row lacks."""
    unknown: list[str]
    """Columns whose value no training row had, so that no wording of it is known."""
    claims: list[str]
    """Words that belong to no column. People's texts have many, so they only steer and flag outputs."""
    reused: list[str]
    """Numbers that the text has more often than the row, as when a size is also given as a price. The same holds."""

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.invented) + len(self.numbers) + len(self.unknown)

    def __str__(self) -> str:
        parts = {
            "wrong": [name for name in self.missing if name in self.invented],
            "missing": [name for name in self.missing if name not in self.invented],
            "not in the row": [name for name in self.invented if name not in self.missing] + self.numbers,
            "a value that training did not have": self.unknown,
            "in no column": self.claims,
            "more often than in the row": self.reused,
        }
        return "; ".join(f"{what}: {', '.join(names)}" for what, names in parts.items() if names)


@dataclass(frozen=True)
class Wording:
    columns: list[Column]
    usual_numbers: list[str] | None = field(default_factory=list)
    """Those that most texts have whatever their row, such as a guarantee's years. None if they are withheld."""
    has_values: bool = True
    usual_words: list[str] | None = None
    """Those with which the texts state their facts. None if they are withheld, or any word might state one."""

    def without_values(self) -> "Wording":
        """What may ship. It makes the same prompts and guarantees the same quotes, and reads nothing back."""
        if not self.has_values:
            return self
        columns = [
            replace(
                column,
                how="unchecked" if column.how == "worded" else column.how,
                names=[],
                silent=sorted(map(_digest, column.silent)),
                reader=None,
            )
            for column in self.columns
        ]
        return Wording(columns, None if self.usual_numbers else [], has_values=False)

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Wording":
        columns = [
            Column(**each | {"reader": each["reader"] and Reader(**each["reader"])}) for each in stored["columns"]
        ]
        return cls(columns, stored["usual_numbers"], stored.get("has_values", True), stored.get("usual_words"))

    @cached_property
    def _names(self) -> Phrases:
        return Phrases((name for column in self.columns for name in column.names), any_case=False)

    def _cells(self, facts: Mapping[str, str]) -> Iterator[tuple[Column, str]]:
        by_key = {name_key(name): value for name, value in facts.items()}
        for column in self.columns:
            value = by_key.get(name_key(column.name), UNSAID)
            is_said = column.how != "unsaid" and column.quotes(value) and not column.is_silent(value)
            yield column, value if is_said else UNSAID

    def to_say(self, facts: Mapping[str, str]) -> dict[str, str]:
        """The facts that a text should state, under the training columns' names and in their order."""
        return {column.name: column.spell(value) for column, value in self._cells(facts) if value}

    def unused(self, facts: Mapping[str, str]) -> list[str]:
        known = {name_key(column.name) for column in self.columns}
        return [name for name in facts if name_key(name) not in known]

    def quotes(self, facts: Mapping[str, str]) -> dict[str, list[str]]:
        return {each.name: each.quotes(value) for each, value in self._cells(facts) if value and each.how == "quoted"}

    def restrictions(self, facts: Mapping[str, str], asked: Restrictions) -> Restrictions:
        """Those that were asked for, and a ban on other rows' names and on other numbers."""
        own = " ; ".join([*self.to_say(facts).values(), *self.to_say(facts), *(self.usual_numbers or ())])
        numbers_of = None if self.usual_numbers is None else own
        return Restrictions(asked.avoid, asked.words, self._names, frozenset(self._names.found_in(own)), numbers_of)

    def check(self, text: str, facts: Mapping[str, str]) -> Check:
        quotes, limits = self.quotes(facts), self.restrictions(facts, Restrictions())
        rest = without_quotes(text, [quote for each in quotes.values() for quote in each])
        phrases, foreign = phrases_of(rest), set(self._names.found_in(rest)) - limits.own_names
        missing, invented, unknown = [], [], []
        for column, value in self._cells(facts):
            key, chances = value_key(value), column.reader.read(phrases) if column.reader else {UNSAID: 1.0}
            if column.how == "quoted":
                is_missing = not all(quote_spans(text, quote) for quote in quotes.get(column.name, ()))
                is_missing = is_missing and chances.get(key, 0) < 0.5
            elif column.reader and value and key not in column.reader.values:
                unknown.append(column.name)
                continue
            else:
                is_missing = bool(column.reader and value) and chances.get(key, 0) < 0.5
            others = sum(chance for each, chance in chances.items() if each not in (UNSAID, key))
            if is_missing:
                missing.append(column.name)
            if others > 0.5 or (foreign and not foreign.isdisjoint(column.names)):
                invented.append(column.name)
        numbers = [] if limits.numbers_of is None else invented_numbers(text, limits.numbers_of)
        known = {*(self.usual_words or ()), *content_words(" ".join([*facts, *facts.values()]))}
        known.update(content_words(" ".join(foreign)))
        claims = [word for word in content_words(rest) if self.usual_words is not None and word not in known]
        spare = _numbers(text) - _numbers(limits.numbers_of or text)
        cells = dict.fromkeys(value for _, value in self._cells(facts))
        # Only cells that are a number, since a name with digits in it may well come twice.
        reused = [cell for cell in cells if _NUMBER.fullmatch(cell) and keywords.number_value(cell) in spare]
        return Check(missing, invented, numbers, unknown, claims, reused)


def _numbers(text: str) -> Counter[str]:
    return Counter(map(keywords.number_value, keywords.numbers_in(text)))


def value_key(value: str) -> str:
    return tidy(unicodedata.normalize("NFKC", value)).casefold().removesuffix(".")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def quote_spans(text: str, quote: str) -> list[tuple[int, int]]:
    """Where a tidied text has the value, in any case."""
    return list(
        keywords.occurrences(tidy(text).lower(), keywords.forms(quote.lower(), exact=keywords.is_literal(quote)))
    )


def without_quotes(text: str, quotes: list[str]) -> str:
    """With a blank for each, so that a name such as "The Cheap Eatery" says nothing of the price."""
    characters = list(tidy(text) if len(tidy(text)) == len(tidy(text).lower()) else tidy(text).lower())
    for start, end in (span for quote in quotes for span in quote_spans(text, quote)):
        characters[start:end] = _BLANK * (end - start)
    return re.sub(f"{_BLANK}+", f" {_BLANK} ", "".join(characters))


def phrases_of(text: str) -> set[str]:
    """Runs of a few words that cross no sentence's end and no quoted value."""
    tokens = ["not" if token == "n't" else token for token in _TOKEN.findall(text.lower())]
    runs = (tokens[at : at + size] for size in range(1, LONGEST_CUE + 1) for at in range(len(tokens) - size + 1))
    return {" ".join(run) for run in runs if set(run).isdisjoint(f".!?。{_BLANK}")}


def content_words(text: str) -> list[str]:
    words = dict.fromkeys(_TOKEN.findall(text.lower()))
    return [word for word in words if len(word) > 3 and word.isalpha() and word not in ENGLISH_STOP_WORDS]


def _usual_words(columns: Sequence[Column], rests: Sequence[str]) -> list[str] | None:
    """The cues, the words that often stand in a clause with a fact, and those that most texts have."""
    if any(column.how == "unchecked" for column in columns):
        return None
    cues = {word for column in columns if column.reader for cue in column.reader.cues for word in content_words(cue)}
    beside, anywhere = Counter[str](), Counter[str]()
    for rest in rests:
        stating = (each for each in _CLAUSE_END.split(rest) if _BLANK in each or cues & {*content_words(each)})
        beside.update(content_words(" ".join(stating)))
        anywhere.update(content_words(rest))
    usual = (word for word in anywhere if beside[word] >= _USUAL_WORD * len(rests) or anywhere[word] > len(rests) / 2)
    return sorted({*cues, *usual})


def learn_wording(rows: Sequence[Row], reading: int = READING_VERSION) -> Wording:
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
    readers, columns = _readers(labels, rests, reading), []
    for column in wording.columns:
        reader, silent = readers.get(column.name, (None, []))
        if column.how == "quoted":
            column = replace(column, reader=reader, names=_distinctive(column, cells[column.name], rests))
        elif reader:
            column = replace(column, how="worded", reader=reader, silent=silent)
        columns.append(column)
    strays = Counter(number for facts, text in keyed for number in invented_numbers(text, " ; ".join(facts.values())))
    numbers = sorted(number for number, count in strays.items() if count > max(2, len(rows) / 2))
    return Wording(columns, numbers, usual_words=_usual_words(columns, rests))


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
    if not pairs:
        return Column(name, "unsaid")
    pairs = pairs[:: len(pairs) // 300 + 1]
    units = Counter(unit for value, text in pairs for unit in re.findall(rf"\b{re.escape(value)}([a-zA-Z]+)", text))
    number_forms = ["{:.2f}", "{:,.2f}", "{:.1f}", "{:,.0f}", *(f"{{}}{unit}" for unit, _ in units.most_common(1))]
    # On a tie the first wins, which also reads the 12.0 that pandas makes of 12.
    ways = [replace(plain, number_form="{:.0f}"), plain, replace(plain, is_list=True)]
    ways += [replace(plain, number_form=form) for form in number_forms]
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


def _readers(
    labels: Mapping[str, list[str]], rests: Sequence[str], reading: int
) -> dict[str, tuple[Reader, list[str]]]:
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
    if reading >= Since.CUES_OF_FEW_ROWS:
        least, c = max(_LEAST_EVIDENCE, chdtri(1, _CHANCE_CUES / len(common))), 10
    else:
        least, c = 18, 3
    for name, (strength, precision) in evidence.items():
        cues = np.flatnonzero((strength == best) & (strength >= least) & (precision >= _CUE_PRECISION))
        if len(cues) and (fitted := _reader(present[:, cues], [common[at] for at in cues], labels[name], c)):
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


def _reader(
    present: sparse.csc_matrix, cues: list[str], labels: list[str], c: float
) -> tuple[Reader, list[str]] | None:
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
        fitted = LogisticRegression(C=c, max_iter=200).fit(rows, said)
    weights, bias = fitted.coef_, fitted.intercept_
    if len(fitted.classes_) == 2:  # Only the second has a score.
        weights, bias = np.vstack([0 * weights, weights]), np.array([0, *bias])
    by_cue = dict(zip(cues, weights.T.round(2).tolist(), strict=True))
    return Reader(fitted.classes_.tolist(), bias.round(2).tolist(), by_cue), silent
