"""Judges outputs that are sets of things, such as spans, fields or labels, by which of them are exactly right."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import ClassVar, NamedTuple

from hfrecipes.errors import UserError
from hfrecipes.generate.predictor import Span
from hfrecipes.tasks.evaluator import SHOWN_MISTAKES, Case, Errors, Evaluator, Mistake

_SHOWN_KINDS = 40
_SHOWN_CHARACTERS = 600


class Item(NamedTuple):
    kind: str
    """A label or a field's name."""
    value: str = ""
    place: Span | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {self.value[:200]}" if self.value else self.kind


Items = Counter[Item]


class Counts(NamedTuple):
    right: int
    given: int
    true: int

    @property
    def precision(self) -> float:
        return self.right / (self.given or 1)

    @property
    def recall(self) -> float:
        return self.right / (self.true or 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / (self.given + self.true or 1)

    def as_ratio(self, measure: str) -> list[float]:
        """The two sides of precision, of recall, or else of F1."""
        if measure == "precision":
            return [self.right, self.given]
        return [self.right, self.true] if measure == "recall" else [2 * self.right, self.given + self.true]


def _counts(said: Items, truth: Items, kind: str) -> Counts:
    """Of one kind of item, or with none of all."""
    sides = said & truth, said, truth
    return Counts(*(sum(count for item, count in side.items() if kind in ("", item.kind)) for side in sides))


@dataclass(frozen=True, kw_only=True)
class MatchEvaluator(Evaluator):
    f1: ClassVar[str]
    """Its name for the F1 over all items, which gives the verdict."""
    kind: ClassVar[str]
    """What an item's kind is called."""
    kinds: Sequence[str] = ()
    """All that the model can give, where each may be judged by itself."""

    @abstractmethod
    def items(self, output: str) -> Items:
        """Those of an output, or of a case's reference."""

    def _pairs(self, cases: Sequence[Case], outputs: Sequence[str]) -> Iterator[tuple[Items, Items]]:
        """What was given and what is true, for each case."""
        for case, output in zip(cases, outputs, strict=True):
            yield self.items(output), self.items(case.references[0])

    def _by_kind(self, cases: Sequence[Case], outputs: Sequence[str]) -> dict[str, Counts]:
        right, given, true = Counter[str](), Counter[str](), Counter[str]()
        for said, truth in self._pairs(cases, outputs):
            for counter, items in ((right, said & truth), (given, said), (true, truth)):
                counter.update(item.kind for item in items.elements())
        return {kind: Counts(right[kind], given[kind], true[kind]) for kind in sorted({*given, *true})}

    def wanted_metrics(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        kinds = list(self._by_kind(cases, outputs).values()) or [Counts(0, 0, 0)]
        whole = Counts(*map(sum, zip(*kinds, strict=True)))
        values = {
            self.f1: whole.f1,
            "macro_f1": fmean(each.f1 for each in kinds),
            "precision": whole.precision,
            "recall": whole.recall,
            "exact_match": fmean(said == truth for said, truth in self._pairs(cases, outputs)),
        }
        return {prefix + name: values[name] for name in self.wanted if name in values}

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        return self.f1 if self.f1 in self.wanted else None

    def countable(self) -> list[str]:
        of_kinds = [f"{name}:{kind}" for kind in self.kinds for name in ("recall", "precision", "f1")]
        return [self.f1, "precision", "recall", "exact_match", *(["macro_f1", *of_kinds] if self.kinds else [])]

    def counts(self, name: str, cases: Sequence[Case], outputs: Sequence[str]) -> list[list[float]]:
        pairs = list(self._pairs(cases, outputs))
        if name == "exact_match":
            return [[float(said == truth), 1.0] for said, truth in pairs]
        if name != "macro_f1":
            measure, _, kind = name.partition(":")
            return [_counts(said, truth, kind).as_ratio(measure) for said, truth in pairs]
        # The same columns for every model, with a label that only the scored rows have.
        kinds = sorted({*self.kinds, *(item.kind for _, truth in pairs for item in truth)})
        columns, counts = {kind: 2 * at for at, kind in enumerate(kinds)}, []
        for said, truth in pairs:
            row = [0.0] * (2 * len(kinds))
            for kind in {item.kind for item in said + truth}:
                row[columns[kind] : columns[kind] + 2] = _counts(said, truth, kind).as_ratio("f1")
            counts.append(row)
        return counts

    def primary_metric(self, cases: Sequence[Case]) -> str | None:
        kind = (self.primary or "").partition(":")[2]
        if kind and not any(item.kind == kind for case in cases for item in self.items(case.references[0])):
            raise UserError(f"No row to score has the {self.kind} of {self.primary}. Give some with --test-data.")
        return super().primary_metric(cases)

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> Errors | None:
        kinds = sorted(self._by_kind(cases, outputs).items(), key=lambda pair: pair[1].f1)
        table = [[self.kind, "F1", "precision", "recall", "in the rows"]]
        for kind, each in kinds[:_SHOWN_KINDS]:
            precision = f"{each.precision:.1%}" if each.given else "never given"
            table.append([kind, f"{each.f1:.3f}", precision, f"{each.recall:.1%}", f"{each.true:,}"])
        pairs = zip(cases, self._pairs(cases, outputs), strict=True)
        wrong = [(case, said - truth, truth - said) for case, (said, truth) in pairs if said != truth]
        note = f"{len(wrong):,} of the {len(cases):,} scored rows have a mistake."
        if len(kinds) > _SHOWN_KINDS:
            note += f" The table leaves out the {len(kinds) - _SHOWN_KINDS:,} strongest."
        spread = wrong[:: max(1, len(wrong) // SHOWN_MISTAKES)][:SHOWN_MISTAKES]
        return Errors(f"Each {self.kind}, the weakest first", table, note, [_mistake(*each) for each in spread])


def _mistake(case: Case, added: Items, missed: Items) -> Mistake:
    """A long text is shown from near its first mistake."""
    places = sorted(item.place for item in (*missed, *added) if item.place)
    first = places[0][0] - 100 if places and places[0][1] > _SHOWN_CHARACTERS and places[0][0] > 100 else 0
    marks = [(start - first, end - first) for start, end in places if end - first <= _SHOWN_CHARACTERS]
    lines = {word: "; ".join(map(str, list(items)[:10])) for word, items in (("missed", missed), ("wrong", added))}
    shown = case.question[first : first + _SHOWN_CHARACTERS]
    return Mistake(shown, {word: line for word, line in lines.items() if line}, marks)
