"""Scores and compares classifiers by their logits, which come from held-out rows or from cross-validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from hfrecipes.data.spec import Row
from hfrecipes.evaluate.scores import Measurement, Score, Splits, batch_size, in_batches, score_from
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.metrics.classification import Calibration
from hfrecipes.metrics.folds import folds
from hfrecipes.metrics.stats import MetricStats, aggregate
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.encoding import Example
from hfrecipes.tasks.linear import Linear
from hfrecipes.tasks.objective import objective_of
from hfrecipes.tasks.vectors import Matrix, head_inputs

Mask = NDArray[np.bool_]
Numbers = NDArray[np.intp]

FOLDS = 5
_OTHERS_IN_FOLDS = 160


@dataclass(frozen=True)
class HeldOutLogits:
    validation: Matrix
    """Of the model that ships, or in cross-validation of its folds' models."""
    scored: Matrix | None
    """Where that model cannot be scored itself: it has trained on the scored rows, or they chose it."""
    of_export: bool = False
    """Whether the exported model itself gave `validation`, and not a head on kept vectors."""


@dataclass(frozen=True)
class Fitted:
    """The config entries for some examples, which had no part in fitting them."""

    examples: Mask
    entries: Json


def training_folds(splits: Splits) -> list[Mask]:
    """The training examples that cross-validation holds out in turn.

    The more a fold's model lacks, the lower it scores. So folds are small where all rows give the figure and only
    heads are fitted, and have only as many of the other rows as it takes to compare stages.
    """
    rows = splits.train.row_numbers()
    groups = np.array(list(splits.train.table.column("_group")), object)[rows]
    is_sampled = np.ones(len(rows), bool) if splits.sampled is None else np.isin(rows, splits.sampled)
    are_small = splits.sampled is not None and is_sampled.all() and not objective_of(splits.train.recipe).tunes
    count = 2 * FOLDS if are_small else FOLDS
    others = np.unique(groups[~is_sampled])
    kept = {*groups[is_sampled], *others[:: len(others) // _OTHERS_IN_FOLDS + 1]}
    is_kept = np.array([group in kept for group in groups], bool)
    return [fold & is_kept for fold in folds(groups.tolist(), count)]


class AllExamples:
    """The examples of a run's splits in one list, with the training ones first."""

    def __init__(self, splits: Splits) -> None:
        self.examples, self.rows = list[Example](), list[Row]()
        self.train, self.folds = self._add(splits.train), training_folds(splits)
        self.in_folds = reduce(np.logical_or, self.folds, np.zeros(len(self.train), bool))
        if splits.sampled is None:
            self.validation = self._add(splits.validation)
        else:
            self.validation = np.flatnonzero(np.isin(splits.train.row_numbers(), splits.sampled))
        self.scored = self.validation if splits.scored is splits.validation else self._add(splits.scored)
        self.labels = np.array([example.label for example in self.examples])

    def _add(self, more: Examples) -> Numbers:
        first = len(self.examples)
        self.examples += more
        self.rows += more.mapped_rows()
        return np.arange(first, len(self.examples))

    def logits(self, predict: Callable[[Numbers, Numbers], np.ndarray], wanted: Numbers, width: int) -> Matrix:
        """A row for every example, filled in for the wanted ones by a model that has not learned them.

        `predict` takes the numbers of the examples to learn, and of those to answer.
        """
        logits = np.zeros((len(self.examples), width), np.float32)
        parts = [(self.train[~fold], np.intersect1d(self.train[fold], wanted)) for fold in self.folds]
        for known, asked in [*parts, (self.train, np.setdiff1d(wanted, self.train))]:
            if len(asked):
                logits[asked] = predict(known, asked)
        return logits


def model_logits(model: PreTrainedModel, examples: Examples, label: str = "") -> Matrix:
    engine = TorchEngine(model.eval(), examples.spec)

    def one_batch(numbers: range) -> Matrix:
        return engine.class_logits(examples.batch(numbers, model.device)).float().numpy()

    return np.concatenate(in_batches(examples, label, len(examples), batch_size(examples), one_batch))


def score_by_vectors(model: PreTrainedModel, examples: Examples) -> Score:
    """What `score` gives for a model with a new head, from the vectors that its fitted head needs anyway."""
    config = examples.spec.config
    logits = Linear.of(model).of_texts(head_inputs(model, list(examples), examples.spec.pad_id, ""), config)
    fitted = [Fitted(np.ones(len(examples), bool), vars(config))]
    return LogitScorer(model, examples.task).score(examples, logits, fitted, samples=True)


def fit_entries(examples: Examples, logits: Matrix, among: Mask | None = None) -> Json:
    """A classifier's confidence or thresholds, as its config has them."""
    numbers = np.arange(len(examples)) if among is None else np.flatnonzero(among)
    if not len(numbers):
        return {}
    return examples.task.evaluator.fit(logits[numbers], np.array([examples[at].label for at in numbers.tolist()]))


def cross_fit(validation: Examples, logits: Matrix, scored: Examples) -> list[Fitted]:
    """The entries for the scored examples. Where those are the validation examples, each fold gets the others'."""
    if validation is not scored:
        return [Fitted(np.ones(len(scored), bool), fit_entries(validation, logits))]
    return [Fitted(fold, fit_entries(validation, logits, ~fold)) for fold in folds(validation.documents())]


class LogitScorer:
    def __init__(self, model: PreTrainedModel, task: Task) -> None:
        """The model is not run."""
        self._loss = cast(ClassLoss, task.loss(model.eval()))

    def measure(self, examples: Examples, logits: Matrix, smoothing: float = 0.0) -> Measurement:
        labels = torch.tensor([example.label for example in examples])
        return Measurement.of([self._loss.of_logits(torch.from_numpy(logits), labels, smoothing)], self._loss)

    def score(self, examples: Examples, logits: Matrix, fitted: Sequence[Fitted], *, samples: bool = False) -> Score:
        measured = self.measure(examples, logits)
        places = list(examples.table.column("_place"))
        numbers = {places[row]: at for at, row in enumerate(examples.row_numbers())}

        def answer(row: Row) -> Prediction:
            at = numbers[row["_place"]]
            entries = next(each.entries for each in fitted if each.examples[at])
            return examples.task.of_logits(torch.from_numpy(logits[at]), entries, GenerationOptions())[0]

        return score_from(measured, lambda rows, free: list(map(answer, rows)), examples, samples=samples)

    def of_scored(self, splits: Splits, rows: AllExamples, logits: Matrix) -> Score:
        """From a row of logits for each of all examples."""
        needs_entries = splits.scored.task.evaluator.needs_outputs
        fitted = cross_fit(splits.validation, logits[rows.validation], splits.scored) if needs_entries else []
        return self.score(splits.scored, logits[rows.scored], fitted)

    def chooser(
        self, examples: Examples, candidates: Sequence[Matrix], known: Mask | None = None
    ) -> Callable[[Mask], int]:
        """Says which candidate is best among any of the examples: by the primary metric, and in a tie by the loss.

        The candidates may have logits for only the `known` examples.
        """
        if len(candidates) == 1 or not len(examples):
            return lambda among: len(candidates) - 1
        everything = np.ones(len(examples), bool)
        usable = everything if known is None else known
        scores = []
        for logits in candidates:
            entries = fit_entries(examples, logits, usable) if examples.task.evaluator.needs_outputs else {}
            scores.append(self.score(examples, logits, [Fitted(everything, entries)]))
        primary = [primary_stats(each, examples) for each in scores]

        def best(among: Mask) -> int:
            among = among & usable
            totals = np.array([np.array(each.counts)[among].sum(0) for each in primary])
            values = primary[0].sign * aggregate(primary[0].metric, totals)
            losses = np.array([np.array(each.sums["loss"])[among].sum() for each in scores])
            return int(np.lexsort((-losses, np.where(np.isfinite(losses), values, -np.inf)))[-1])

        return best


def primary_stats(score: Score, examples: Examples) -> MetricStats:
    """A user's `aggregate` cannot be taken over a part of the rows, so the task's own metric stands in for it."""
    stats = score.stats()
    if stats and stats.counts:
        return stats
    name = examples.task.evaluator.summed_metric
    return MetricStats.of_means(name, score.sums[name], score.sums["count"], examples.documents())


def on_scale_of(other: Matrix, logits: Matrix, examples: Examples) -> Matrix:
    """Logits that the other model's temperature calibrates, so that the two can be scored side by side."""
    own, its = (Calibration.of(fit_entries(examples, each)) for each in (logits, other))
    return logits * (its.temperature / own.temperature) if own and its else logits


def as_others_choose(candidates: Sequence[Matrix], best: Callable[[Mask], int], parts: Sequence[Mask]) -> Matrix:
    """Each part's logits from the candidate that the other parts find best, so that no row flatters its own choice."""
    logits = candidates[0].copy()
    for part in parts:
        logits[part] = candidates[best(~part)][part]
    return logits
