"""A metric as counts that add up over outputs, so that any resample of them can be scored exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hfrecipes.metrics.overlap import bleu_from_counts


@dataclass(frozen=True)
class Tally:
    metric: str
    counts: list[list[float]]
    """For each output or example: BLEU's counts, or else a sum and what it was summed over."""
    documents: list[int]
    """Those with the same number are resampled together."""

    @classmethod
    def of_means(cls, metric: str, sums: Sequence[float], counts: Sequence[float], documents: list[int]) -> "Tally":
        return cls(metric, np.column_stack([sums, counts]).tolist(), documents)

    @property
    def value(self) -> float:
        return float(figures(self.metric, np.sum(self.counts, 0)[None])[0])


def figures(metric: str, totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """The metric for each row of summed counts. Perplexity's sum is the negative log-likelihood."""
    if metric == "bleu":
        return np.array([bleu_from_counts(each) for each in totals.tolist()])
    means = totals[:, 0] / np.where(totals[:, 1], totals[:, 1], 1)  # The F1 of nothing is 0.
    return np.exp(np.minimum(means, 700)) if metric == "perplexity" else means
