"""A classifier's metrics, the calibration of its confidence, and its thresholds."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_softmax, softmax
from sklearn.metrics import f1_score, matthews_corrcoef, roc_auc_score

Values = NDArray[np.float64]

BINS = 10
_TOLERANCE = 0.02
"""By how much the answers may fall short of the precision that was asked for."""

_TRIED = np.arange(0.02, 0.981, 0.01)
_ROWS_FOR_HALF = 50
"""With this many held-out rows of a label, its threshold goes half way from the shared one to its own best."""


def class_metrics(predicted: Values, labels: Values, classes: int) -> dict[str, float]:
    """With two classes `f1` is the second one's. With more, it is the mean over the classes that occur."""
    with warnings.catch_warnings(action="ignore"):  # That a few rows have one class, or nearly as many as rows.
        f1 = f1_score(labels, predicted, average="binary" if classes == 2 else "macro", zero_division=0)
        return {"f1": float(f1), "mcc": float(matthews_corrcoef(labels, predicted))}


def correlations(predicted: Values, labels: Values) -> dict[str, float]:
    if not (np.ptp(predicted) and np.ptp(labels)):
        return {"pearson": 0.0, "spearman": 0.0}
    pearson, spearman = stats.pearsonr(predicted, labels), stats.spearmanr(predicted, labels)
    return {"pearson": float(pearson.statistic), "spearman": float(spearman.statistic)}


def auc(scores: Values, positive: NDArray[np.bool_]) -> float:
    return float(roc_auc_score(positive, scores)) if 0 < positive.sum() < len(positive) else 0.5


@dataclass(frozen=True)
class Calibration:
    """It is kept in the model's config, under `calibration`."""

    temperature: float
    """What the logits are divided by, which changes no answer."""
    precisions: list[list[float]]
    """Pairs of a confidence and the precision of the answers that reach it, both rising."""

    @classmethod
    def of(cls, entries: Mapping[str, Any]) -> "Calibration | None":
        stored = entries.get("calibration")
        return cls(**stored) if isinstance(stored, dict) and stored.keys() == {"temperature", "precisions"} else None

    def entries(self) -> dict[str, object]:
        """As a model's config has it."""
        return {"calibration": asdict(self)}

    def least_confidence(self, precision: float) -> float:
        """Infinite where no answers were that precise."""
        return next((confidence for confidence, reached in self.precisions if reached >= precision), math.inf)


def calibrate(logits: NDArray[np.floating], labels: NDArray[np.integer]) -> Calibration:
    """Temperature scaling. One row's worth of doubt is spread over the labels, so that few rows give no certainty."""
    doubt = 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        logs = log_softmax(logits / math.exp(log_temperature), axis=1)
        others = np.where(np.arange(logs.shape[1]) == labels[:, None], -np.inf, logs)
        return -float((1 - doubt) * logs[np.arange(len(labels)), labels].mean() + doubt * others.max(1).mean())

    temperature = math.exp(minimize_scalar(loss, bounds=(-4, 4), method="bounded").x)
    confidence = softmax(logits / temperature, axis=1).max(1)
    return Calibration(temperature, _precisions(confidence, logits.argmax(1) == labels))


def calibrate_odds(log_odds: Values, right: NDArray[np.bool_]) -> Calibration:
    """The same for answers of many parts, from the model's own log-odds that each answer is wholly right."""
    temperature = calibrate(np.stack([np.zeros_like(log_odds), log_odds], 1), right.astype(int)).temperature
    return Calibration(temperature, _precisions(expit(log_odds / temperature), right))


def _precisions(confidence: NDArray[np.floating], right: NDArray[np.bool_]) -> list[list[float]]:
    """Answers may be right by luck, so their precision counts for no more than their mean confidence, or than
    their number can show. The luckiest of many thresholds is taken, so a one-sided 95% bound would be too bold."""
    found: list[list[float]] = []
    for least in np.unique(np.floor(confidence.astype(float) * 1000) / 1000).tolist():
        kept = confidence >= least
        at_least = wilson_interval(int(right[kept].sum()), int(kept.sum()))[0]
        precision = math.floor(min(right[kept].mean(), confidence[kept].mean(), at_least + _TOLERANCE) * 1000) / 1000
        if not found or precision > found[-1][1]:
            found.append([least, precision])
    return found


def wilson_interval(right: float, rows: float) -> tuple[float, float]:
    """At 95%, for a share. A bootstrap of a few rows that are all right would give an interval of no width."""
    z = 1.96
    centre, width = right + z**2 / 2, z * math.sqrt(right * (rows - right) / rows + z**2 / 4)
    return (centre - width) / (rows + z**2), (centre + width) / (rows + z**2)


def calibration_error(confidence: NDArray[np.floating], right: NDArray[np.bool_]) -> float:
    """The mean distance between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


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
