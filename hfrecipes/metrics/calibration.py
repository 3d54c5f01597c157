"""Turns a classifier's scores into the chance that its answer is right."""

import math
from dataclasses import asdict, dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from transformers import PreTrainedConfig

BINS = 10


@dataclass(frozen=True)
class Calibration:
    """It is kept in the model's config, under `calibration`."""

    temperature: float
    """What the logits are divided by, which changes no answer."""
    precisions: list[list[float]]
    """Pairs of a confidence and the precision of the answers that reach it, both rising."""

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Calibration | None":
        stored = getattr(config, "calibration", None)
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


def _precisions(confidence: NDArray[np.floating], right: NDArray[np.bool_]) -> list[list[float]]:
    """Answers may be right by luck, so their precision counts for no more than their mean confidence."""
    found: list[list[float]] = []
    for least in np.unique(np.floor(confidence.astype(float) * 1000) / 1000).tolist():
        kept = confidence >= least
        precision = math.floor(min(right[kept].mean(), confidence[kept].mean()) * 1000) / 1000
        if not found or precision > found[-1][1]:
            found.append([least, precision])
    return found


def calibration_error(confidence: NDArray[np.floating], right: NDArray[np.bool_]) -> float:
    """The mean distance between confidence and accuracy, over bins of equal width."""
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))
