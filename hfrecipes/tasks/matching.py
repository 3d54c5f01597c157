"""Judges outputs that are sets of things, such as spans, fields or labels, by which of them are exactly right."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from hfrecipes.errors import UserError
from hfrecipes.generate.predictor import Span
from hfrecipes.metrics.stats import Measured
from hfrecipes.tasks.evaluator import SHOWN_MISTAKES, Case, Errors, Evaluator

_SHOWN_KINDS = 40


class Item(NamedTuple):
    kind: str
    """A label or a field's name."""
    value: str = ""
    place: Span | None = None


Items = Counter[Item]
Pairs = list[tuple[Items, Items]]
"""What was given and what is true, for each case."""


class Counts(NamedTuple):
    right: int
    given: int
    true: int

    def ratio(self, measure: str) -> tuple[int, int]:
        """The two sides of precision, of recall, or else of F1."""
        ratios = {"precision": (self.right, self.given), "recall": (self.right, self.true)}
        return ratios.get(measure, (2 * self.right, self.given + self.true))

    @property
    def f1(self) -> float:
        return 2 * self.right / (self.given + self.true)


def _counts(said: Items, truth: Items, kind: str) -> Counts:
    """Of one kind of item, or with none of all."""
    sides = said & truth, said, truth
    return Counts(*(sum(count for item, count in side.items() if kind in ("", item.kind)) for side in sides))


def _ratios(name: str, pairs: Pairs) -> list[tuple[int, int]]:
    """For a metric such as `recall`, or `recall:LABEL`."""
    measure, _, kind = name.partition(":")
    return [_counts(said, truth, kind).ratio(measure) for said, truth in pairs]


@dataclass(frozen=True, kw_only=True)
class MatchEvaluator(Evaluator[str]):
    f1: ClassVar[str]
    """Its name for the F1 over all items, which gives the verdict."""
    kind: ClassVar[str]
    """What an item's kind is called."""
    kinds: Sequence[str] = ()
    """All that the model can give, where each may be judged by itself."""

    @abstractmethod
    def items(self, output: str) -> Items:
        """Those of an output, or of a case's reference."""

    def _pairs(self, cases: Sequence[Case], outputs: Sequence[str]) -> Pairs:
        truths = (self.items(case.references[0]) for case in cases)
        return list(zip(map(self.items, outputs), truths, strict=True))

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[str]) -> Mapping[str, Measured]:
        pairs = self._pairs(cases, outputs)
        of_rows = {"exact_match": [(said == truth, 1) for said, truth in pairs], "macro_f1": self._f1_by_kind(pairs)}
        return {name: of_rows.get(name) or _ratios(name, pairs) for name in names}

    def _f1_by_kind(self, pairs: Pairs) -> Iterator[list[int]]:
        """The same columns for every model, with a label that only the scored rows have."""
        kinds = sorted({*self.kinds, *(item.kind for said, truth in pairs for item in said + truth)})
        columns = {kind: 2 * at for at, kind in enumerate(kinds)}
        for said, truth in pairs:
            row = [0] * (2 * len(kinds) or 2)
            for kind in {item.kind for item in said + truth}:
                row[columns[kind] : columns[kind] + 2] = _counts(said, truth, kind).ratio("f1")
            yield row

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        return self.f1 if self.f1 in self.wanted else None

    def countable(self) -> list[str]:
        of_kinds = [f"{name}:{kind}" for kind in self.kinds for name in ("recall", "precision", "f1")]
        return [self.f1, "precision", "recall", "exact_match", *(["macro_f1", *of_kinds] if self.kinds else [])]

    def primary_metric(self, cases: Sequence[Case]) -> str | None:
        kind = (self.primary or "").partition(":")[2]
        if kind and not any(item.kind == kind for case in cases for item in self.items(case.references[0])):
            raise UserError(f"No row to score has the {self.kind} of {self.primary}. Give some with --test-data.")
        return super().primary_metric(cases)

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> Errors | None:
        pairs = self._pairs(cases, outputs)
        right = Counter(item.kind for said, truth in pairs for item in (said & truth).elements())
        given = Counter(item.kind for said, _ in pairs for item in said.elements())
        true = Counter(item.kind for _, truth in pairs for item in truth.elements())
        kinds = {kind: Counts(right[kind], given[kind], true[kind]) for kind in sorted(given + true)}
        table = [[self.kind, "F1", "precision", "recall", "in the rows"]]
        for kind, each in sorted(kinds.items(), key=lambda pair: pair[1].f1)[:_SHOWN_KINDS]:
            precision = f"{each.right / each.given:.1%}" if each.given else "never given"
            table.append([kind, f"{each.f1:.3f}", precision, f"{each.right / (each.true or 1):.1%}", f"{each.true:,}"])
        wrong = [at for at, (said, truth) in enumerate(pairs) if said != truth]
        note = f"{len(wrong):,} of the {len(cases):,} scored rows have a mistake."
        if len(kinds) > _SHOWN_KINDS:
            note += f" The table leaves out the {len(kinds) - _SHOWN_KINDS:,} strongest."
        spread = wrong[:: max(1, len(wrong) // SHOWN_MISTAKES)][:SHOWN_MISTAKES]
        return Errors(f"Each {self.kind}, the weakest first", table, note, spread)

    def compared(self, case: Case, output: str) -> dict[str, Any]:
        said, truth = self.items(output), self.items(case.references[0])
        results = {"right": said & truth, "wrong": said - truth, "missed": truth - said}
        parts = [item._asdict() | {"result": name} for name, items in results.items() for item in items.elements()]
        return {"question": case.question, "parts": parts}
