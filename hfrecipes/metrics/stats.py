"""A metric as counts that add up over rows, so that any resample of them can be scored exactly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from hfrecipes.metrics.terms import describe
from hfrecipes.metrics.text import bleu_from_counts
from hfrecipes.recipe.spec import Metric

RESAMPLES = 2000
FEWEST_DOCUMENTS = 20
"""With fewer documents than this, contiguous blocks of windows are resampled in their place."""


@dataclass(frozen=True)
class MetricStats:
    """Plain data, so that a run's folder holds all that `compare` needs, also for a user's metric."""

    metric: str
    counts: list[list[float]]
    """For each output or example: BLEU's counts, or else sums and what they were summed over."""
    documents: list[int]
    """Those with the same number are resampled together."""
    greater_is_better: bool | None = None
    """None for a built-in metric, whose description says."""
    aggregated: list[float] = field(default_factory=list)
    """Where a user's `aggregate` takes the place of the counts: its value, then that of each of `resamples`."""

    @classmethod
    def of_means(
        cls, metric: str, sums: Sequence[float], counts: Sequence[float], documents: list[int]
    ) -> "MetricStats":
        return cls(metric, np.column_stack([sums, counts]).tolist(), documents)

    @classmethod
    def of_own(cls, metric: Metric, values: NDArray[np.float64], documents: list[int]) -> "MetricStats":
        """`values` has what `metric.per_row` gave for each row."""
        if not metric.aggregate:
            return cls(metric.name, [[value, 1.0] for value in values.tolist()], documents, metric.greater_is_better)
        units = resampling_units(documents)
        aggregated = [metric.value(values)]
        for picks in resamples(units.max() + 1, seed=0):
            times = (np.bincount(pick, minlength=len(pick))[units] for pick in picks)
            aggregated += [metric.value(np.repeat(values, each, axis=0)) for each in times]
        return cls(metric.name, [], documents, metric.greater_is_better, aggregated)

    @property
    def value(self) -> float:
        if self.aggregated:
            return self.aggregated[0]
        return float(aggregate(self.metric, np.sum(self.counts, 0)[None])[0])

    @property
    def sign(self) -> int:
        """1 where higher is better, and else -1."""
        stated = self.greater_is_better
        return 1 if (describe(self.metric).greater_is_better if stated is None else stated) else -1

    def resampled(self, seed: int) -> NDArray[np.float64]:
        """The value of each resample. Two sets of statistics for the same documents draw the same ones."""
        if self.aggregated:
            return np.array(self.aggregated[1:])
        units = resampling_units(self.documents)
        by_unit = np.stack([np.bincount(units, column) for column in np.transpose(self.counts)], 1)
        values = []
        for picks in resamples(len(by_unit), seed):
            times = np.stack([np.bincount(pick, minlength=len(pick)) for pick in picks])
            values.append(aggregate(self.metric, times.astype(float) @ by_unit))
        return np.concatenate(values)


def resampling_units(documents: Sequence[int]) -> NDArray[np.intp]:
    """For each row, the number of the document or block that it is drawn with."""
    numbers: dict[int, int] = {}
    units = np.array([numbers.setdefault(document, len(numbers)) for document in documents])
    if len(numbers) < min(FEWEST_DOCUMENTS, len(units)):
        return np.arange(len(units)) * min(len(units), 2 * FEWEST_DOCUMENTS) // len(units)
    return units


def resamples(units: int, seed: int) -> Iterator[NDArray[np.int64]]:
    """(resamples, units) of unit numbers, a million numbers at a time."""
    rng, at_once = np.random.default_rng(seed), max(1, min(RESAMPLES, 10**6 // units))
    for _ in range(0, RESAMPLES, at_once):
        yield rng.integers(units, size=(at_once, units))


def aggregate(metric: str, totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """The metric for each row of summed counts. Perplexity's sum is the negative log-likelihood."""
    aggregation = describe(metric).aggregation
    if aggregation == "bleu":
        return np.array([bleu_from_counts(each) for each in totals.round().tolist()])
    sums, counts = totals[:, 0::2], totals[:, 1::2]
    ratios = sums / np.where(counts, counts, 1)  # The F1 of nothing is 0.
    if aggregation == "mean_of_ratios":
        return np.asarray(ratios.sum(1) / np.maximum(np.count_nonzero(counts, axis=1), 1))
    return np.exp(np.minimum(ratios[:, 0], 700)) if aggregation == "exp" else ratios[:, 0]
