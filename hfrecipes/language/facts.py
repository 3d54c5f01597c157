"""How a table's columns are put into words, and which of a row's facts a text states."""

import hashlib
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal

from hfrecipes.data.columns import name_key
from hfrecipes.language.keywords import UNSPACED, forms, invented_numbers, is_literal, occurrences, tidy
from hfrecipes.language.restrictions import Phrases, Restrictions

UNSAID = ""
"""What a reader finds where a text says nothing of its column."""
LONGEST_CUE = 3
_BLANK = "\ue000"
_TOKEN = re.compile(rf"[{UNSPACED}]|n't|[^\W_{UNSPACED}]+?(?=n't)|[^\W_{UNSPACED}]+|[.!?。{_BLANK}$€£¥%]")
_NUMBER = re.compile(r"(0|[1-9][0-9]{0,14})(\.[0-9]{1,15})?")


@dataclass(frozen=True)
class Reader:
    """A logistic regression from a text's phrases to one column's value."""

    values: list[str]
    bias: list[float]
    cues: dict[str, list[float]]

    def read(self, phrases: set[str]) -> dict[str, float]:
        """The chance of each value."""
        if not (found := [self.cues[phrase] for phrase in sorted(phrases & self.cues.keys())]):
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

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.invented) + len(self.numbers) + len(self.unknown)

    def __str__(self) -> str:
        parts = {
            "wrong": [name for name in self.missing if name in self.invented],
            "missing": [name for name in self.missing if name not in self.invented],
            "not in the row": [name for name in self.invented if name not in self.missing] + self.numbers,
            "a value that training did not have": self.unknown,
        }
        return "; ".join(f"{what}: {', '.join(names)}" for what, names in parts.items() if names)


@dataclass(frozen=True)
class Wording:
    columns: list[Column]
    usual_numbers: list[str] | None = field(default_factory=list)
    """Those that most texts have whatever their row, such as a guarantee's years. None if they are withheld."""
    has_values: bool = True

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
        return cls(columns, stored["usual_numbers"], stored.get("has_values", True))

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
        found: dict[str, list[str]] = defaultdict(list)
        for column, value in self._cells(facts):
            key, chances = value_key(value), column.reader.read(phrases) if column.reader else {UNSAID: 1.0}
            if column.how == "quoted":
                is_missing = not all(quote_spans(text, quote) for quote in quotes.get(column.name, ()))
                is_missing = is_missing and chances.get(key, 0) < 0.5
            elif column.reader and value and key not in column.reader.values:
                found["unknown"].append(column.name)
                continue
            else:
                is_missing = bool(column.reader and value) and chances.get(key, 0) < 0.5
            others = sum(chance for each, chance in chances.items() if each not in (UNSAID, key))
            found["missing"] += [column.name] * is_missing
            found["invented"] += [column.name] * (
                others > 0.5 or (bool(foreign) and not foreign.isdisjoint(column.names))
            )
        numbers = [] if limits.numbers_of is None else invented_numbers(text, limits.numbers_of)
        return Check(found["missing"], found["invented"], numbers, found["unknown"])


def value_key(value: str) -> str:
    return tidy(unicodedata.normalize("NFKC", value)).casefold().removesuffix(".")


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:16]


def quote_spans(text: str, quote: str) -> list[tuple[int, int]]:
    """Where a tidied text has the value, in any case."""
    return list(occurrences(tidy(text).lower(), forms(quote.lower(), exact=is_literal(quote))))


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
