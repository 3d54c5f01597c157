"""Metrics that are no mean over examples. Each is 0 where it is undefined, and AUC is then 0.5."""

import warnings

import numpy as np
from numpy.typing import NDArray
from scipy import stats
from sklearn.metrics import f1_score, matthews_corrcoef, roc_auc_score

Values = NDArray[np.float64]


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
