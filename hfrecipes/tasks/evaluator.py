"""The part of a task that judges a model: by its loss, and by its outputs for the held-out inputs."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from transformers import PreTrainedModel

from hfrecipes.data.records import listing
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.predictor import Prediction
from hfrecipes.metrics.stats import Measured, MetricStats, metric_value
from hfrecipes.metrics.terms import describe
from hfrecipes.modeling.prompts import Shot
from hfrecipes.recipe.spec import Metric

Output = TypeVar("Output")
"""What a task's metrics read of a prediction: its `value` if it has one, and else its text."""
Predict = Callable[[Sequence[Row]], list[Prediction]]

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
class Baseline(Generic[Output]):
    kind: str
    """One of `UNTRAINED`."""
    explanation: str
    outputs: Sequence[Output]
    judged_by: str | None = None
    """In place of the primary metric."""


@dataclass(frozen=True)
class Errors:
    """A section of the report."""

    title: str
    table: list[list[str]]
    note: str
    mistakes: list[int]
    """The numbers of the cases to show."""


class OutputScores(NamedTuple):
    metrics: dict[str, float]
    stats: MetricStats | None
    """Of the metric that they are judged by."""


@dataclass(frozen=True, kw_only=True)
class Evaluator(Generic[Output]):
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

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
        """Entries for the trained model's config, from its logits for the validation examples."""
        return {}

    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """What to answer, from the mapped rows that are scored."""
        return [Case(self.as_input(row), str(row.get("text", "")), [], whole_row=row) for row in rows]

    def answer(self, cases: Sequence[Case], predict: Predict) -> list[Prediction]:
        return predict([case.row for case in cases])

    def measure(self, names: Sequence[str], cases: Sequence[Case], outputs: Sequence[Output]) -> Mapping[str, Measured]:
        """These built-in metrics of the outputs, less any that no case asks for."""
        return {}

    def countable(self) -> list[str]:
        """The built-in metrics that can be primary, since `measure` gives their counts for each case."""
        return []

    def default_primary(self, cases: Sequence[Case]) -> str | None:
        return None

    def other_metrics(self, rows: Iterable[Row], totals: Mapping[str, float]) -> dict[str, float]:
        """Those that follow from the scored rows and the loss's sums over them."""
        return {}

    def trivial_scores(self, cases: Sequence[Case]) -> OutputScores:
        """As `baseline_*`, those of outputs that take no model and no training row."""
        return OutputScores({}, None)

    def shots(self, row: Row) -> Iterator[Shot]:
        """A mapped training row as questions with their answers, where a prompt can hold such examples."""
        return iter(())

    def baselines(self, inputs: BaselineInputs, cases: Sequence[Case]) -> list[Baseline]:
        return []

    def errors(self, cases: Sequence[Case], outputs: Sequence[Output]) -> Errors | None:
        return None

    def compared(self, case: Case, output: Output) -> dict[str, Any]:
        """What the report has in place of the output's text: its `parts`, or its `passages`."""
        return {}

    def picks_checkpoint(self, examples: int) -> bool:
        """Whether the outputs for so many validation examples choose the best checkpoint, in place of the loss."""
        return examples <= CHEAP_TO_WRITE

    # What is the same for every task.

    def with_own(self, own: Sequence[Metric], primary: str | None, as_input: Callable[[Row], Row]) -> Self:
        summed = [name for name in self.names if name == self.names[0] or describe(name).is_summed]
        choices = [*(metric.name for metric in own), *summed, *self.countable()]
        if primary and primary not in choices:
            raise UserError(f"objective.primary_metric={primary} is not one of this run's: {listing(choices, 20)}.")
        names = (primary, *self.names) if primary in summed else self.names
        return replace(self, names=tuple(dict.fromkeys(names)), own=own, primary=primary, as_input=as_input)

    @property
    def needs_outputs(self) -> bool:
        return bool(self.wanted or self.own or self.primary not in (None, self.names[0]))

    @property
    def summed_metric(self) -> str:
        """The name of the loss's sums that give the first of `names`."""
        return describe(self.names[0]).summed_as or self.names[0]

    def primary_metric(self, cases: Sequence[Case]) -> str | None:
        """The metric of the outputs that gives the verdict. None leaves that to the first of `names`."""
        if self.primary:
            return None if self.primary == self.names[0] else self.primary
        return self.default_primary(cases) if self.wanted else None

    def greater_is_better(self, name: str) -> bool:
        own = {metric.name: metric.greater_is_better for metric in self.own}
        return own.get(name, describe(name).greater_is_better)

    def score_outputs(
        self, cases: Sequence[Case], outputs: Sequence[Output], judged_by: str | None = None, prefix: str = ""
    ) -> OutputScores:
        """The user's metrics and the wanted ones, each computed once and with `prefix` before its name."""
        metrics, stats = {}, None
        for metric in self.own:
            values = _per_row(metric, cases, outputs)
            metrics[metric.name] = metric.value(values)
            if metric.name == judged_by:
                stats = MetricStats.of_own(metric, values, documents_of(cases))
        chosen = [name for name in self.countable() if name == self.primary]
        for name, measured in self.measure([*chosen, *self.wanted], cases, outputs).items():
            if name == judged_by:
                stats = _as_stats(name, measured, cases)
                measured = stats.counts
            metrics[name] = metric_value(name, measured)
        return OutputScores({prefix + name: value for name, value in metrics.items()}, stats)

    def stats(self, name: str, cases: Sequence[Case], outputs: Sequence[Output]) -> MetricStats:
        """Of a countable metric, whether it is wanted or not."""
        return _as_stats(name, self.measure([name], cases, outputs)[name], cases)


def outputs_of(predictions: Iterable[Prediction]) -> list[Any]:
    return [each.output if each.value is None else each.value for each in predictions]


def _as_stats(name: str, counts: Any, cases: Sequence[Case]) -> MetricStats:
    return MetricStats(name, [list(map(float, row)) for row in counts], documents_of(cases))


def _per_row(metric: Metric, cases: Sequence[Case], outputs: Sequence[Any]) -> np.ndarray:
    values = [metric.of_row(output, case.for_metrics) for case, output in zip(cases, outputs, strict=True)]
    if len({len(each) for each in values}) > 1:
        raise UserError(f"The metric {metric.name} gives more numbers for some rows than for others. Give as many.")
    return np.array(values) if len(values[0]) > 1 else np.array(values)[:, 0]
