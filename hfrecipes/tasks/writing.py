"""Judges a model by what it writes for the held-out inputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from hfrecipes.data.spec import Row
from hfrecipes.metrics.catalog import TEXT_METRICS, Outputs
from hfrecipes.metrics.overlap import bleu_counts, plain_words
from hfrecipes.metrics.tally import Tally
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.task import OF_TOKENS, Evaluation, Metric

OF_REFERENCES = ("bleu", "rouge_l", "set_f1", "exact_match")
"""The first of these that a recipe has gives the verdict."""
BLEU_WORDS = 4
"""BLEU counts runs of up to this many words, so it says nothing of shorter texts."""


@dataclass(frozen=True)
class Case:
    """One input to write for."""

    row: Row
    question: str
    references: list[str]
    demands: list[str]


def documents_of(cases: Sequence[Case]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(case.row["_group"], len(numbers)) for case in cases]


@dataclass(frozen=True, kw_only=True)
class WritingMetric(Metric, ABC):
    names: tuple[str, ...] = OF_TOKENS
    wanted: Sequence[str]
    """The metrics of the outputs."""
    has_free: bool = False
    """Whether they are also given with the constraint off, as `free_*`."""

    @abstractmethod
    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """What to write for, from the mapped rows that are scored."""

    @abstractmethod
    def shots(self, row: Row) -> Iterator[Shot]:
        """A mapped training row as questions with their answers."""

    def compute(self, evaluation: Evaluation) -> dict[str, float]:
        if not self.wanted:
            return {}
        cases, values = self.cases(evaluation.rows()), dict[str, float]()
        for free in (False, True) if self.has_free else (False,):
            written = evaluation.predict([case.row for case in cases], free)
            values |= self.figures(cases, [each.output for each in written], "free_" * free)
        return values

    def figures(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        from hfrecipes.metrics.wrappers import compute_metrics  # Importing `evaluate` takes seconds.

        found = compute_metrics(self.wanted, self.outputs(cases, outputs))
        return {prefix + name: value for name, value in found.items()}

    def outputs(self, cases: Sequence[Case], texts: Sequence[str]) -> Outputs:
        return Outputs(list(texts), [case.references for case in cases], [case.demands for case in cases])

    def headline(self, cases: Sequence[Case]) -> str | None:
        short = median(len(plain_words(case.references[0])) for case in cases) < BLEU_WORDS
        return next((name for name in OF_REFERENCES if name in self.wanted and not (short and name == "bleu")), None)

    def tally(self, rows: Iterable[Row], outputs: Sequence[str]) -> Tally | None:
        if not (self.wanted and outputs and (name := self.headline(cases := self.cases(rows)))):
            return None
        documents = documents_of(cases)
        if name == "bleu":
            return Tally(name, bleu_counts(outputs, [case.references for case in cases]), documents)
        each = (self.outputs([case], [text]) for case, text in zip(cases, outputs, strict=True))
        return Tally(name, [[TEXT_METRICS[name](one) or 0.0, 1.0] for one in each], documents)
