"""Linear models on TF-IDF or on a frozen model's vectors: baselines, a head's start, and a check on labels."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import normalize
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes.data.spec import Row
from hfrecipes.modeling.loading import last_layer
from hfrecipes.modeling.pooling import MOST_TONES, pool_logits
from hfrecipes.tasks.vectors import Matrix, TextVectors

_C = 30.0
"""The inverse of the penalty, for vectors at a mean distance of 1 from their centre."""
_C_OF_TONES = 4.0
"""The encoder tells tones apart less well than subjects, and a weak penalty would have the head learn noise."""
_CURVATURE, _TOLERANCE = 0.1, 2e-5
"""About that of a fitted row's loss, and the least by which a step must lower the mean loss."""
_SOFTENED = 0.2
_PIECE_PENALTY = 3.0
_PIECE_POWER = 16
"""At this power of its score, a piece with nine tenths of the best one's has a fifth of its weight."""
_DAMPING = 0.3
"""Of the directions in which the pieces of one text differ, for a mean variance of 1."""

EXPLAINED = {
    "tfidf": "TF-IDF is {fit} regression on counts of words and of runs of characters",
    "frozen": "frozen is {fit} regression on the mean token vector of the base model as it is",
    "zero_shot": "the nearest name is the label whose name or description is most like the text, by that vector",
}


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Matrix

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Linear":
        """Its last layer."""
        head = last_layer(model)
        bias = torch.zeros(head.out_features) if head.bias is None else head.bias
        return cls(head.weight.detach().float().cpu().numpy(), bias.detach().float().cpu().numpy())

    def __call__(self, vectors: Matrix) -> Matrix:
        return vectors @ self.weight.T + self.bias

    def softened(self, model: PreTrainedModel) -> "Linear":
        """To tune from: nearer to the model's own bias, since rows that a head is sure of teach nothing."""
        if len(self.bias) == 1:  # A number has to keep its scale.
            return self
        return Linear(_SOFTENED * self.weight, _SOFTENED * self.bias + (1 - _SOFTENED) * Linear.of(model).bias)

    def of_texts(self, texts: TextVectors, config: PreTrainedConfig) -> Matrix:
        logits = self(texts.vectors[[rows[0] for rows in texts.texts]])
        for at, rows in enumerate(texts.texts):
            if len(rows) > 1:
                logits[at] = pool_logits(torch.from_numpy(self(texts.vectors[rows])), config).numpy()
        return logits

    @torch.no_grad()
    def put_into(self, model: PreTrainedModel) -> None:
        """As its last layer."""
        last_layer(model).weight.copy_(torch.from_numpy(self.weight))
        if last_layer(model).bias is not None:
            last_layer(model).bias.copy_(torch.from_numpy(self.bias))


def fit_texts(
    texts: TextVectors,
    labels: np.ndarray,
    config: PreTrainedConfig,
    weights: np.ndarray | None = None,
    steps: int = 300,
) -> Linear:
    """Where texts are in pieces, each is learned from those that speak for its label (multiple-instance learning)."""
    if texts.texts and not texts.has_bias:  # All vectors go about as far along their mean, so that stands in for it.
        centre = texts.means().mean(0)
        constant = centre / (centre @ centre)
        centred = TextVectors(texts.vectors - np.outer(texts.vectors @ constant, centre), texts.texts)
        fitted = fit_texts(centred, labels, config, weights, steps)
        weight = fitted.weight + np.outer(fitted.bias - fitted.weight @ centre, constant)
        return Linear(weight, np.zeros_like(fitted.bias))
    pieces, classes = [rows[1:] or rows for rows in texts.texts], config.num_labels
    weights = row_weights(labels, config) * (1 if weights is None else weights)
    c = _C_OF_TONES if classes <= MOST_TONES else _C
    telling = texts.vectors[[rows[0] for rows in pieces]]
    long = [at for at, rows in enumerate(pieces) if len(rows) > 1]
    if not long:
        return fit_linear(telling, labels, classes, weights, steps, c)
    targets = np.eye(classes)[labels] if labels.ndim == 1 and classes > 1 else labels.reshape(len(labels), -1)
    targets = (targets - targets.mean(0)).astype(np.float32)
    scores = _piece_scores(texts.vectors, pieces, targets)
    scatter = np.zeros((texts.vectors.shape[1],) * 2)
    for at in long:
        vectors, support = texts.vectors[pieces[at]], np.maximum(scores[pieces[at]] @ targets[at], 1e-9)
        telling[at] = np.average(vectors, 0, (support / support.max()) ** _PIECE_POWER)
        scatter += (vectors - vectors.mean(0)).T @ (vectors - vectors.mean(0))
    # Evidence is measured from the empty text, so that must look like the usual piece.
    offset = texts.vectors[texts.texts[long[0]][0]] - texts.means().mean(0)
    scatter += sum(len(pieces[at]) for at in long) * np.outer(offset, offset)
    # What varies within a text is not its label. Damping that keeps small talk from looking like one.
    long_share = len(long) / len(pieces)
    variances, directions = np.linalg.eigh(long_share * scatter * len(scatter) / (np.trace(scatter) or 1))
    damping = ((directions / np.sqrt(1 + _DAMPING * variances)) @ directions.T).astype(np.float32)
    fitted = fit_linear(telling @ damping, labels, classes, weights, steps, c)
    return Linear(fitted.weight @ damping, fitted.bias)


def _piece_scores(vectors: Matrix, pieces: Sequence[list[int]], targets: Matrix) -> Matrix:
    """Ridge regression of each piece on the mean target of the texts that have it, which for small talk is 0."""
    owners = np.repeat(np.arange(len(pieces)), [len(rows) for rows in pieces])
    used, places = np.unique(np.concatenate(pieces), return_inverse=True)
    shares = normalize(sparse.csr_matrix((np.ones(len(owners), np.float32), (places, owners))), "l1")
    spread = np.linalg.norm(vectors[used] - vectors[used].mean(0), axis=1).mean() or 1.0
    ridge = Ridge(_PIECE_PENALTY * spread**2).fit(vectors[used], shares @ targets)
    return np.reshape(ridge.predict(vectors), (len(vectors), -1))


def row_weights(labels: np.ndarray, config: PreTrainedConfig) -> np.ndarray:
    """By `objective.class_weights`, which the baselines get too."""
    return np.array(config.class_weights)[labels] if hasattr(config, "class_weights") else np.ones(len(labels))


def fit_linear(
    vectors: Matrix,
    labels: np.ndarray,
    classes: int,
    weights: np.ndarray | None = None,
    steps: int = 300,
    c: float = _C,
) -> Linear:
    """A score for each class, or for each column of `labels`. With one class, the ridge regression of a number."""
    if not len(labels):
        return Linear(np.zeros((classes, vectors.shape[1]), np.float32), np.zeros(classes, np.float32))
    centre = vectors.mean(0)
    spread = float(np.linalg.norm(vectors - centre, axis=1).mean()) or 1.0
    scaled = (vectors - centre) / spread
    weight, bias = np.zeros((classes, vectors.shape[1]), np.float32), np.full(classes, -20, np.float32)
    weights = np.ones(len(labels)) if weights is None else weights
    if labels.ndim == 2:
        bias[labels.all(0)] = 20
        varies = np.ptp(labels, axis=0) > 0
        weight[varies], bias[varies] = _logistic(scaled, labels[:, varies], weights, steps, _C)
    elif classes == 1:
        ridge = Ridge().fit(scaled, labels)
        weight[0], bias[0] = ridge.coef_, ridge.intercept_
    elif len(seen := np.unique(labels)) > 2:
        weight[seen], bias[seen] = _logistic(scaled, np.searchsorted(seen, labels), weights, steps, c)
    else:  # Of two classes, only the second has a score.
        bias[seen] = 0
        weight[seen[1:]], bias[seen[1:]] = _logistic(scaled, labels[:, None] == seen[1:], weights, steps, c)
    return Linear(weight / spread, bias - weight @ centre / spread)


def _logistic(vectors: Matrix, labels: np.ndarray, weights: np.ndarray, steps: int, c: float) -> tuple[Matrix, Matrix]:
    """scikit-learn's `LogisticRegression` of classes, or of each column, on whitened vectors.

    A round of labelling fits dozens, and with many classes they take half as long in this way.
    """
    width = labels.shape[1] if labels.ndim == 2 else int(labels.max()) + 1
    points, shares = torch.from_numpy(vectors).float(), torch.from_numpy(weights / weights.sum()).float()
    penalty, curvature = 1 / (c * weights.sum()), _CURVATURE / (1 if labels.ndim == 2 else width)
    variances, directions = torch.linalg.eigh(points.T @ (points * shares[:, None]))
    scales = (curvature * variances.clamp(min=0) + penalty).rsqrt()
    whitening = directions * scales
    points, targets = points @ whitening, torch.from_numpy(labels)
    weight, bias = torch.zeros(width, len(scales), requires_grad=True), torch.zeros(width, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=steps, tolerance_change=_TOLERANCE, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = functional.linear(points, weight, bias / curvature**0.5)
        if labels.ndim == 2:
            losses = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").sum(1)
        else:
            losses = functional.cross_entropy(logits, targets, reduction="none")
        total = shares @ losses + penalty * (weight * scales).square().sum() / 2
        total.backward()
        return total

    if width:
        optimizer.step(loss)
    return (weight.detach() @ whitening.T).numpy(), (bias.detach() / curvature**0.5).numpy()


def tfidf_vectors(rows: Sequence[Row], training: int) -> sparse.csr_matrix | None:
    """Words, pairs of words and runs of characters, as the first rows have them. Runs serve scripts with no spaces."""
    blocks = []
    for name in ("text", "text_pair"):
        texts = [str(row.get(name) or "") for row in rows]
        for analyzer, sizes in (("word", (1, 2)), ("char_wb", (1, 4))):
            counter = TfidfVectorizer(analyzer=analyzer, ngram_range=sizes, sublinear_tf=True, max_features=200_000)
            with suppress(ValueError):  # There is nothing to count.
                blocks.append(counter.fit(texts[:training]).transform(texts))
    return sparse.hstack(blocks, format="csr") if blocks else None


def sparse_scores(
    train: sparse.csr_matrix, labels: np.ndarray, scored: sparse.csr_matrix, config: PreTrainedConfig, c: float = 10
) -> NDArray[np.float64]:
    """Each label against the rest, so that only one's weights are in memory. `c` is the inverse of the penalty."""
    if config.num_labels == 1:
        return np.asarray(Ridge().fit(train, labels).predict(scored))[:, None]
    scores, weights = np.zeros((scored.shape[0], config.num_labels)), row_weights(labels, config)
    for label in range(config.num_labels):
        has = labels == label if labels.ndim == 1 else labels[:, label] > 0
        if has.all() or not has.any():
            scores[:, label] = 20.0 if has.any() else -20.0
            continue
        with warnings.catch_warnings(action="ignore"):  # That it stopped at max_iter.
            fitted = LogisticRegression(C=c, solver="liblinear", dual=True, tol=0.1, random_state=0)
            scores[:, label] = fitted.fit(train, has, weights).decision_function(scored)
    return scores
