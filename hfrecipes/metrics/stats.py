"""A metric as counts that add up over rows, so that any resample of them can be scored exactly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU

from hfrecipes.metrics.terms import describe
from hfrecipes.recipe.spec import Metric

RESAMPLES = 2000
FEWEST_DOCUMENTS = 20
"""With fewer documents than this, contiguous blocks of windows are resampled in their place."""

Measured = Iterable[Sequence[float]] | float
"""A metric as each row's counts, or as its value where it does not add up over rows."""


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
        for draws in resamples(units.max() + 1, seed=0):
            aggregated += [metric.value(np.repeat(values, times[units], axis=0)) for times in draws]
        return cls(metric.name, [], documents, metric.greater_is_better, aggregated)

    @property
    def value(self) -> float:
        return self.aggregated[0] if self.aggregated else metric_value(self.metric, self.counts)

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
        totals = (draws.astype(float) @ by_unit for draws in resamples(len(by_unit), seed))
        return np.concatenate([aggregate(self.metric, each) for each in totals])


def resampling_units(documents: Sequence[int]) -> NDArray[np.intp]:
    """For each row, the number of the document or block that it is drawn with."""
    numbers: dict[int, int] = {}
    units = np.array([numbers.setdefault(document, len(numbers)) for document in documents])
    if len(numbers) < min(FEWEST_DOCUMENTS, len(units)):
        return np.arange(len(units)) * min(len(units), 2 * FEWEST_DOCUMENTS) // len(units)
    return units


def resamples(units: int, seed: int) -> Iterator[NDArray[np.int64]]:
    """(resamples, units) of how often each unit is drawn, a million numbers at a time."""
    rng, at_once = np.random.default_rng(seed), max(1, min(RESAMPLES, 10**6 // units))
    for _ in range(0, RESAMPLES, at_once):
        yield np.stack([np.bincount(picks, minlength=units) for picks in rng.integers(units, size=(at_once, units))])


def metric_value(metric: str, measured: Measured) -> float:
    if isinstance(measured, float):
        return measured
    totals = sum(np.array(counts, float) for counts in measured)
    return float(aggregate(metric, np.atleast_2d(totals))[0])


def aggregate(metric: str, totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """The metric for each row of summed counts. Perplexity's sum is the negative log-likelihood."""
    aggregation = describe(metric).aggregation
    if aggregation == "bleu":
        rows = totals.round().astype(int).tolist()
        return np.minimum([BLEU.compute_bleu(row[2:6], row[6:], row[0], row[1], "exp").score for row in rows], 100.0)
    sums, counts = totals[:, 0::2], totals[:, 1::2]
    ratios = sums / np.where(counts, counts, 1)  # The F1 of nothing is 0.
    if aggregation == "mean_of_ratios":
        return np.asarray(ratios.sum(1) / np.maximum(np.count_nonzero(counts, axis=1), 1))
    return np.exp(np.minimum(ratios[:, 0], 700)) if aggregation == "exp" else ratios[:, 0]
