"""Says whether the tuned model beat its base, by a paired bootstrap over the held-out text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hfrecipes.metrics.tally import Tally, figures
from hfrecipes.runs.record import lower_is_better

RESAMPLES = 2000
FEWEST_UNITS = 10
FEWEST_DOCUMENTS = 20
"""With fewer documents than this, contiguous blocks of windows are resampled in their place."""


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
    first, second = (Tally.of_means(metric, sums, counts, list(documents)) for sums in (base, tuned))
    return compare_tallies(first, second, seed)


def compare_tallies(base: Tally, tuned: Tally, seed: int) -> Verdict:
    numbers: dict[int, int] = {}
    metric, unit = base.metric, np.array([numbers.setdefault(document, len(numbers)) for document in base.documents])
    if len(numbers) < FEWEST_DOCUMENTS and len(unit) > len(numbers):
        unit = np.arange(len(unit)) * min(len(unit), 2 * FEWEST_DOCUMENTS) // len(unit)
    before, after = (np.stack([np.bincount(unit, each) for each in np.transpose(t.counts)], 1) for t in (base, tuned))
    difference, units = tuned.value - base.value, len(before)
    if units < FEWEST_UNITS:
        return Verdict(metric, difference, None, "unclear", units)
    rng, gains = np.random.default_rng(seed), []
    at_once = max(1, min(RESAMPLES, 10**6 // units))
    for _ in range(0, RESAMPLES, at_once):
        picks = rng.integers(units, size=(at_once, units))
        gains.append(figures(metric, after[picks].sum(1)) - figures(metric, before[picks].sum(1)))
    low, high = map(float, np.percentile(gains, [2.5, 97.5]))
    if not (high < 0 or low > 0):
        return Verdict(metric, difference, (low, high), "unclear", units)
    better = (high < 0) == lower_is_better(metric)
    return Verdict(metric, difference, (low, high), "better" if better else "worse", units)
