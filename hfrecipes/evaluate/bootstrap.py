"""Says whether one model beats another on the same rows, by a paired bootstrap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from hfrecipes.errors import UserError
from hfrecipes.metrics.folds import folds
from hfrecipes.metrics.stats import FEWEST_DOCUMENTS, MetricStats, aggregate, resampling_units
from hfrecipes.runs.writing import Json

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


@dataclass(frozen=True)
class ExampleScores:
    """One metric as a sum and a count for each example, in order."""

    metric: str
    fingerprint: str
    """Of the rows."""
    rows: list[int]
    documents: list[int]
    sums: list[float]
    counts: list[float]
    written: Json | None = None
    """The `MetricStats` of the outputs, which takes precedence."""

    @property
    def ranked_by(self) -> str:
        return self.stats.metric

    @cached_property
    def stats(self) -> MetricStats:
        if self.written:
            return MetricStats(**self.written)
        return MetricStats.of_means(self.metric, self.sums, self.counts, self.documents)

    @property
    def value(self) -> float:
        return self.stats.value

    def by_row(self) -> dict[int, tuple[float, float]]:
        sums, counts = (np.bincount(self.rows, values) for values in (self.sums, self.counts))
        return {row: (float(sums[row]), float(counts[row])) for row in dict.fromkeys(self.rows)}


def pick_best(candidates: Sequence[ExampleScores]) -> tuple[int, float] | None:
    """Which is best, and what picking it is worth: each fold is scored by the one that the other folds would pick.

    None where they were not scored on the same examples, or by a user's `aggregate`, which no folder holds.
    """
    stats = [each.stats for each in candidates]
    examples = {(each.fingerprint, each.ranked_by, tuple(each.stats.documents)) for each in candidates}
    if len(candidates) < 2 or len(examples) > 1 or stats[0].aggregated:
        return None
    metric, counts = stats[0].metric, np.array([each.counts for each in stats])  # (candidates, examples, counts)

    def best(among: np.ndarray) -> int:
        return int(np.nanargmax(stats[0].sign * aggregate(metric, among.sum(1))))

    picked = np.concatenate([counts[best(counts[:, ~fold]), fold] for fold in folds(stats[0].documents)])
    return best(counts), float(aggregate(metric, picked.sum(0, keepdims=True))[0])


def paired_verdict(first: ExampleScores, second: ExampleScores, seed: int = 0) -> Verdict:
    """Whether the second is better than the first."""
    if first.fingerprint != second.fingerprint:
        raise UserError("They were scored on different data, so they cannot be ranked.")
    is_alike = (first.ranked_by, first.stats.documents) == (second.ranked_by, second.stats.documents)
    if first.written and second.written and is_alike:
        return compare_stats(first.stats, second.stats, seed)
    if first.metric != second.metric:
        raise UserError(f"One is judged by {first.metric} and the other by {second.metric}, so they cannot be ranked.")
    if first.rows == second.rows and np.allclose(first.counts, second.counts):
        return compare(first.metric, first.sums, second.sums, first.counts, first.documents, seed)
    rows = first.by_row(), second.by_row()
    counts = [[count for _, count in each.values()] for each in rows]
    if rows[0].keys() != rows[1].keys() or not np.allclose(counts[0], counts[1]):
        raise UserError(f"They scored different tokens of the same rows, so their {first.metric} cannot be ranked.")
    if len(set(first.documents)) >= FEWEST_DOCUMENTS:
        sums = [[total for total, _ in each.values()] for each in rows]
        documents = list(dict(zip(first.rows, first.documents, strict=True)).values())
        return compare(first.metric, sums[0], sums[1], counts[0], documents, seed)
    # The windows do not line up, so both are shared out over the same stretches of the text.
    blocks = min(len(first.sums), len(second.sums), 2 * FEWEST_DOCUMENTS)
    edges = np.linspace(0, sum(first.counts), blocks + 1)
    sums = [
        np.diff(np.interp(edges, np.cumsum([0, *each.counts]), np.cumsum([0, *each.sums]))).tolist()
        for each in (first, second)
    ]
    return compare(first.metric, sums[0], sums[1], np.diff(edges).tolist(), range(blocks), seed)
