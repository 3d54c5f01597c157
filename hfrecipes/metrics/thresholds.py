"""Chooses from which probability on each of several labels is given."""

import numpy as np

_TRIED = np.arange(0.02, 0.981, 0.01)
_ROWS_FOR_HALF = 50
"""With this many held-out rows of a label, its threshold goes half way from the shared one to its own best."""


def choose_thresholds(shares: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For the best micro-F1. Both are (rows, labels)."""
    truth = truth.astype(bool)
    if not truth.any():
        return np.full(truth.shape[1], 0.5)
    given = np.stack([(shares >= tried).sum(0) for tried in _TRIED])
    right = np.stack([((shares >= tried) & truth).sum(0) for tried in _TRIED])
    f1 = 2 * right.sum(1) / (given.sum(1) + truth.sum())
    # F1 rises by an answer whose chance of being right is above half of that F1.
    own = np.array([_middle_of_best(gain) for gain in (2 * right - f1.max() * given).T])
    shared, rows = _middle_of_best(f1), truth.sum(0)
    return (shared + (own - shared) * rows / (rows + _ROWS_FOR_HALF)).round(3)


def _middle_of_best(scores: np.ndarray) -> float:
    best = _TRIED[np.isclose(scores, scores.max())]
    return float(best[len(best) // 2])
