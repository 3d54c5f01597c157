"""Says whether the tuned model beat its base, by a paired bootstrap over the held-out text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hfrecipes.metrics.stats import MetricStats, resampling_units

FEWEST_UNITS = 10


@dataclass(frozen=True)
class Verdict:
    metric: str
    difference: float
    """Tuned minus base."""
    interval: tuple[float, float] | None
    """95% of the resampled differences; None with too few units to tell."""
    result: Literal["better", "worse", "unclear"]
    units: int


def compare(
    metric: str,
    base: Sequence[float],
    tuned: Sequence[float],
    counts: Sequence[float],
    documents: Sequence[int],
    seed: int,
) -> Verdict:
    """Each sequence has an entry for each example: the metric's sums, their count, and the example's document."""
    first, second = (MetricStats.of_means(metric, sums, counts, list(documents)) for sums in (base, tuned))
    return compare_stats(first, second, seed)


def compare_stats(base: MetricStats, tuned: MetricStats, seed: int) -> Verdict:
    difference, units = tuned.value - base.value, int(resampling_units(base.documents).max()) + 1
    if units < FEWEST_UNITS:
        return Verdict(base.metric, difference, None, "unclear", units)
    low, high = map(float, np.percentile(tuned.resampled(seed) - base.resampled(seed), [2.5, 97.5]))
    if not (high < 0 or low > 0):
        return Verdict(base.metric, difference, (low, high), "unclear", units)
    return Verdict(base.metric, difference, (low, high), "better" if low * base.sign > 0 else "worse", units)
