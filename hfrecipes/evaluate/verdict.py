"""Says whether the tuned model beat its base, by a paired bootstrap over the held-out text."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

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
    documents: Sequence[Hashable],
    seed: int,
) -> Verdict:
    """Each sequence has an entry for each example: the metric's sums, their count, and the example's document."""
    numbers: dict[Hashable, int] = {}
    unit = np.array([numbers.setdefault(document, len(numbers)) for document in documents])
    if len(numbers) < FEWEST_DOCUMENTS and len(unit) > len(numbers):
        blocks = min(len(unit), 2 * FEWEST_DOCUMENTS)
        unit = np.arange(len(unit)) * blocks // len(unit)
    gains = np.bincount(unit, np.asarray(tuned) - np.asarray(base))
    sizes = np.bincount(unit, np.asarray(counts))
    difference = float(gains.sum() / sizes.sum())
    if len(sizes) < FEWEST_UNITS:
        return Verdict(metric, difference, None, "unclear", len(sizes))
    rng = np.random.default_rng(seed)
    at_once = max(1, min(RESAMPLES, 10**6 // len(sizes)))
    picks = (rng.integers(len(sizes), size=(at_once, len(sizes))) for _ in range(0, RESAMPLES, at_once))
    low, high = np.percentile([gains[pick].sum(1) / sizes[pick].sum(1) for pick in picks], [2.5, 97.5])
    interval = float(low), float(high)
    if not (high < 0 or low > 0):
        return Verdict(metric, difference, interval, "unclear", len(sizes))
    return Verdict(
        metric, difference, interval, "better" if (high < 0) == lower_is_better(metric) else "worse", len(sizes)
    )


def lower_is_better(metric: str) -> bool:
    return metric.endswith(("loss", "nll", "perplexity", "bits_per_byte", "integrity"))
