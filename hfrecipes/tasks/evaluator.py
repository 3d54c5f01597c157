"""The part of a task that judges a model: by its loss, and by its outputs for the held-out inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.predictor import Prediction, Span
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.metrics.terms import describe
from hfrecipes.modeling.prompts import Shot
from hfrecipes.recipe.spec import Metric
from hfrecipes.tasks.encoding import Example

OF_TOKENS = ("perplexity", "loss", "nll", "accuracy")
"""An evaluator's names where the job is to predict text."""
CHEAP_TO_WRITE = 500
"""Up to this many validation examples, what a model writes for them picks its best checkpoint."""
SHOWN_MISTAKES = 10


@dataclass(frozen=True)
class Case:
    """One input to answer."""

    row: Row
    question: str
    references: list[str]
    requirements: list[str] = field(default_factory=list)
    whole_row: Row | None = None
    """Where `row` is only the part that the model is given."""

    @property
    def for_metrics(self) -> Row:
        """The row that a user's metric gets."""
        reference = {"target": self.references[0]} if self.references else {}
        return reference | (self.whole_row or self.row)


def documents_of(cases: Sequence[Case]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(case.for_metrics["_group"], len(numbers)) for case in cases]


@dataclass(frozen=True)
class BaselineInputs:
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
    judged_by: str | None = None
    """In place of the primary metric."""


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


@dataclass(frozen=True)
class Evaluation:
    """What the metrics are computed from."""

    rows: Callable[[], Iterable[Row]]
    """The mapped rows that were scored."""
    totals: Mapping[str, float]
    """The sums over all examples."""
    predict: Callable[[Sequence[Row], bool], list[Prediction]]
    """Predicts once for each row; with the constraint off if the second argument is true."""


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    names: tuple[str, ...] = ("loss", "nll", "perplexity", "accuracy")
    """The metrics that come with the loss. The first is the primary one, unless `primary_metric` gives another."""
    wanted: Sequence[str] = ()
    """The built-in metrics of the outputs."""
    has_free: bool = False
    """Whether those are also given with the constraint off, as `free_*`."""
    method: Mapping[str, object] = field(default_factory=dict)
    """What a score depends on. `unit` is what it counts, if not tokens, and `baseline` explains `baseline_*`."""
    has_labels: bool = False
    """Whether each example has one class or number, which a linear model could learn as well."""
    has_classes: bool = False
    own: Sequence[Metric] = ()
    """The user's metrics of the outputs."""
    primary: str | None = None
    """The metric that the user chose."""
    as_input: Callable[[Row], Row] = dict

    # What a task may override.

    def fit(self, logits: Callable[[], np.ndarray], examples: Iterable[Example]) -> dict[str, Any]:
        """Entries for the trained model's config, from its logits for the validation examples."""
        return {}

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """What to answer, from the mapped rows that are scored."""
        return [Case(self.as_input(row), str(row.get("text", "")), [], whole_row=row) for row in rows]

    def wanted_metrics(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        """Each with `prefix` before its name."""
        return {}

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        return None

    def countable(self) -> list[str]:
        """The built-in metrics that `counts` knows."""
        return []

    def counts(self, name: str, cases: Sequence[Case], outputs: Sequence[str]) -> list[list[float]]:
        """A built-in metric for each case, as `MetricStats` has it."""
        raise NotImplementedError

    def shots(self, row: Row) -> Iterator[Shot]:
        """A mapped training row as questions with their answers, where a prompt can hold such examples."""
        return iter(())

    def baselines(self, known: BaselineInputs, cases: Sequence[Case]) -> list[Baseline]:
        return []

    def errors(self, cases: Sequence[Case], outputs: Sequence[str]) -> Errors | None:
        return None

    def picks_checkpoint(self, examples: int) -> bool:
        """Whether the outputs for so many validation examples choose the best checkpoint, in place of the loss."""
        return examples <= CHEAP_TO_WRITE

    def compute(self, evaluation: Evaluation) -> dict[str, float]:
        """The metrics that need more than the loss's sums."""
        if not self.needs_outputs:
            return {}
        cases, values = self.cases(evaluation.rows()), dict[str, float]()
        for free in (False, True) if self.has_free else (False,):
            predictions = evaluation.predict([case.row for case in cases], free)
            values |= self.output_metrics(cases, [each.output for each in predictions], "free_" if free else "")
        return values

    # What is the same for every task.

    def with_own(self, own: Sequence[Metric], primary: str | None, as_input: Callable[[Row], Row]) -> "Evaluator":
        summed = [name for name in self.names if name in (self.names[0], "loss", "accuracy")]
        choices = [*(metric.name for metric in own), *summed, *self.countable()]
        if primary and primary not in choices:
            raise UserError(f"objective.primary_metric={primary} is not one of this run's: {listing(choices, 20)}.")
        names = (primary, *self.names) if primary in summed else self.names
        return replace(self, names=tuple(dict.fromkeys(names)), own=own, primary=primary, as_input=as_input)

    @property
    def needs_outputs(self) -> bool:
        return bool(self.wanted or self.own or self.primary not in (None, self.names[0]))

    def primary_metric(self, cases: Sequence[Case]) -> str | None:
        """The metric of the outputs that gives the verdict. None leaves that to the first of `names`."""
        if self.primary:
            return None if self.primary == self.names[0] else self.primary
        return self.default_primary(cases) if self.wanted else None

    def greater_is_better(self, name: str) -> bool:
        own = {metric.name: metric.greater_is_better for metric in self.own}
        return own.get(name, describe(name).greater_is_better)

    def output_metrics(self, cases: Sequence[Case], outputs: Sequence[str], prefix: str = "") -> dict[str, float]:
        values = {prefix + metric.name: metric.value(_per_row(metric, cases, outputs)) for metric in self.own}
        if self.primary in self.countable():
            values[prefix + self.primary] = self.stats(self.primary, cases, outputs).value
        return values | (self.wanted_metrics(cases, outputs, prefix) if self.wanted else {})

    def stats(self, name: str, cases: Sequence[Case], outputs: Sequence[str]) -> MetricStats:
        for metric in self.own:
            if metric.name == name:
                return MetricStats.of_own(metric, _per_row(metric, cases, outputs), documents_of(cases))
        return MetricStats(name, self.counts(name, cases, outputs), documents_of(cases))

    def primary_stats(self, rows: Iterable[Row], outputs: Sequence[str]) -> MetricStats | None:
        """None where the verdict is not on the outputs that `compute` asked for."""
        if not (self.needs_outputs and outputs):
            return None
        cases = self.cases(rows)
        name = self.primary_metric(cases)
        return self.stats(name, cases, outputs) if name else None


def _per_row(metric: Metric, cases: Sequence[Case], outputs: Sequence[str]) -> np.ndarray:
    values = [metric.of_row(output, case.for_metrics) for case, output in zip(cases, outputs, strict=True)]
    if len({len(each) for each in values}) > 1:
        raise UserError(f"The metric {metric.name} gives more numbers for some rows than for others. Give as many.")
    return np.array(values) if len(values[0]) > 1 else np.array(values)[:, 0]
