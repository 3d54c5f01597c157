"""Metrics that are no mean over examples. Each is 0 where it is undefined, and AUC is then 0.5."""

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]


def class_metrics(predicted: Values, labels: Values, classes: int) -> dict[str, float]:
    """With two classes `f1` is the second one's. With more, it is the mean over the classes that occur."""
    predicted_ids, label_ids = predicted.astype(int), labels.astype(int)
    said, true = (np.bincount(ids, minlength=classes).astype(float) for ids in (predicted_ids, label_ids))
    hits = np.bincount(label_ids[predicted_ids == label_ids], minlength=classes)
    f1 = 2 * hits / np.maximum(said + true, 1)
    total = float(len(labels))
    spread = np.sqrt((total**2 - said @ said) * (total**2 - true @ true))
    return {
        "f1": float(f1[1] if classes == 2 else f1[said + true > 0].mean()),
        "mcc": float((hits.sum() * total - said @ true) / spread) if spread else 0.0,
    }


def correlations(predicted: Values, labels: Values) -> dict[str, float]:
    return {"pearson": _pearson(predicted, labels), "spearman": _pearson(_ranks(predicted), _ranks(labels))}


def auc(scores: Values, positive: NDArray[np.bool_]) -> float:
    """The chance that a positive scores above a negative, with a tie as a half."""
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if not positives or not negatives:
        return 0.5
    return float((_ranks(scores)[positive].sum() - positives * (positives + 1) / 2) / (positives * negatives))


def _pearson(first: Values, second: Values) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def _ranks(values: Values) -> Values:
    """From 1, with equal values sharing their mean rank."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[group]
