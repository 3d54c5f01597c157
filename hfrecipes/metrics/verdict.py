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


def compare_losses(
    base: Sequence[float], tuned: Sequence[float], counts: Sequence[float], documents: Sequence[Hashable], seed: int
) -> Verdict:
    """Each argument has an entry for each example: its summed losses, its count and its document."""
    numbers: dict[Hashable, int] = {}
    unit = np.array([numbers.setdefault(document, len(numbers)) for document in documents])
    if len(numbers) < FEWEST_DOCUMENTS and len(unit) > len(numbers):
        blocks = min(len(unit), 2 * FEWEST_DOCUMENTS)
        unit = np.arange(len(unit)) * blocks // len(unit)
    gains = np.bincount(unit, np.asarray(tuned) - np.asarray(base))
    sizes = np.bincount(unit, np.asarray(counts))
    difference = float(gains.sum() / sizes.sum())
    if len(sizes) < FEWEST_UNITS:
        return Verdict("loss", difference, None, "unclear", len(sizes))
    rng = np.random.default_rng(seed)
    picks = (rng.integers(len(sizes), size=len(sizes)) for _ in range(RESAMPLES))
    low, high = np.percentile([gains[pick].sum() / sizes[pick].sum() for pick in picks], [2.5, 97.5])
    result: Literal["better", "worse", "unclear"] = "better" if high < 0 else "worse" if low > 0 else "unclear"
    return Verdict("loss", difference, (float(low), float(high)), result, len(sizes))
