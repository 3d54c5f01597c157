"""Judges a model by its outputs for the held-out inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from transformers import PreTrainedModel

from hfrecipes.data.spec import Row
from hfrecipes.generate.predictor import Span
from hfrecipes.metrics.tally import Tally
from hfrecipes.modeling.prompts import Shot
from hfrecipes.tasks.task import Evaluation, Metric

CHEAP_TO_WRITE = 500
"""Up to this many validation examples, what a model writes for them picks its best checkpoint."""
SHOWN_MISTAKES = 10


@dataclass(frozen=True)
class Case:
    """One input to answer."""

    row: Row
    question: str
    references: list[str]
    demands: list[str] = field(default_factory=list)


def documents_of(cases: Sequence[Case]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(case.row["_group"], len(numbers)) for case in cases]


@dataclass(frozen=True)
class Known:
    """What a baseline may learn from."""

    train: Callable[[], Iterable[Row]]
    validation: Callable[[], Iterable[Row]]
    base: PreTrainedModel


@dataclass(frozen=True)
class Baseline:
    kind: str
    """One of `UNTRAINED`."""
    explanation: str
    outputs: Sequence[str]


@dataclass(frozen=True)
class Mistake:
    text: str
    lines: dict[str, str]
    """What was wrong, each under a word such as "missed"."""
    marks: Sequence[Span] = ()


@dataclass(frozen=True)
class Errors:
    """A section of the report."""

    title: str
    table: list[list[str]]
    note: str
    mistakes: list[Mistake]


@dataclass(frozen=True, kw_only=True)
class OutputMetric(Metric, ABC):
    wanted: Sequence[str]
    """The metrics of the outputs."""
    has_free: bool = False
    """Whether they are also given with the constraint off, as `free_*`."""

    @abstractmethod
    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """What to answer, from the mapped rows that are scored."""

    @abstractmethod
    def figures(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        """The `wanted` metrics, each with `prefix` before its name."""

    @abstractmethod
    def headline(self, cases: Sequence[Case]) -> str | None:
        """The one that gives the verdict."""

    @abstractmethod
    def counts(self, name: str, cases: Sequence[Case], outputs: Sequence[str]) -> list[list[float]]:
        """The headline metric for each case, as a `Tally` has it."""

    def shots(self, row: Row) -> Iterator[Shot]:
        """A mapped training row as questions with their answers, where a prompt can hold such examples."""
        return iter(())

    def baselines(self, known: Known, cases: Sequence[Case]) -> list[Baseline]:
        return []

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> Errors | None:
        return None

    def picks_checkpoint(self, examples: int) -> bool:
        """Whether the outputs for so many validation examples choose the best checkpoint, in place of the loss."""
        return examples <= CHEAP_TO_WRITE

    def compute(self, evaluation: Evaluation) -> dict[str, float]:
        if not self.wanted:
            return {}
        cases, values = self.cases(evaluation.rows()), dict[str, float]()
        for free in (False, True) if self.has_free else (False,):
            written = evaluation.predict([case.row for case in cases], free)
            values |= self.figures(cases, [each.output for each in written], "free_" * free)
        return values

    def tally(self, rows: Iterable[Row], outputs: Sequence[str]) -> Tally | None:
        if not (self.wanted and outputs and (name := self.headline(cases := self.cases(rows)))):
            return None
        return Tally(name, self.counts(name, cases, outputs), documents_of(cases))
