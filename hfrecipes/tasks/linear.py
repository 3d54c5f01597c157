"""Linear models on TF-IDF or on a frozen model's vectors: baselines, a head's start, and a check on labels."""

import warnings
from collections.abc import Callable, Sequence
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
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes import ranks
from hfrecipes.compute.batch import Batch, to_device
from hfrecipes.data.spec import Row
from hfrecipes.modeling.loading import last_layer
from hfrecipes.modeling.pooling import pool_logits
from hfrecipes.tasks.encoding import Example, collate
from hfrecipes.terminal import progress_bar

Matrix = NDArray[np.float32]

_TOKENS_A_BATCH = 2048
_C = 30.0
"""The inverse of the penalty, for vectors at a mean distance of 1 from their centre."""
_PIECE_PENALTY = 3.0
_PIECE_POWER = 16
"""At this power of its score, a piece with nine tenths of the best one's has a fifth of its weight."""
_DAMPING = 0.3
"""Of the directions in which the pieces of one text differ, for a mean variance of 1."""

EXPLAINED = {
    "tfidf": "TF-IDF is {fit} regression on counts of words and of runs of characters",
    "frozen": "frozen is {fit} regression on the mean token vector of the base model as it is",
}


@dataclass(frozen=True)
class TextVectors:
    """A vector for each distinct sequence of some examples."""

    vectors: Matrix
    texts: list[list[int]]
    """Each example's rows of `vectors`: its own, or else the empty text's and those of its pieces."""

    def __getitem__(self, examples: slice | NDArray[np.bool_]) -> "TextVectors":
        return TextVectors(self.vectors, [self.texts[at] for at in np.arange(len(self.texts))[examples]])


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Matrix

    def __call__(self, vectors: Matrix) -> Matrix:
        return vectors @ self.weight.T + self.bias

    def of_texts(self, texts: TextVectors, config: PreTrainedConfig) -> Matrix:
        logits = torch.from_numpy(self(texts.vectors))
        return torch.stack([pool_logits(logits[rows], config) for rows in texts.texts]).numpy()


def fit_texts(texts: TextVectors, labels: np.ndarray, config: PreTrainedConfig) -> Linear:
    """Where texts are in pieces, each is learned from those that speak for its label (multiple-instance learning)."""
    pieces, classes = [rows[1:] or rows for rows in texts.texts], config.num_labels
    weights = row_weights(labels, config)
    if all(len(rows) == 1 for rows in pieces):
        return fit_linear(texts.vectors[[rows[0] for rows in pieces]], labels, classes, weights)
    targets = np.eye(classes)[labels] if labels.ndim == 1 and classes > 1 else labels.reshape(len(labels), -1)
    targets = (targets - targets.mean(0)).astype(np.float32)
    scores = _piece_scores(texts.vectors, pieces, targets)
    telling, scatter = [], np.zeros((texts.vectors.shape[1],) * 2)
    for rows, target in zip(pieces, targets, strict=True):
        vectors, support = texts.vectors[rows], np.maximum(scores[rows] @ target, 1e-9)
        telling.append(np.average(vectors, 0, (support / support.max()) ** _PIECE_POWER))
        scatter += (vectors - vectors.mean(0)).T @ (vectors - vectors.mean(0))
    # Evidence is measured from the empty text, so that must look like the usual piece.
    empty = next(rows[0] for rows in texts.texts if len(rows) > 1)
    offset = texts.vectors[empty] - np.mean([texts.vectors[rows].mean(0) for rows in pieces], 0)
    scatter += sum(len(rows) for rows in pieces if len(rows) > 1) * np.outer(offset, offset)
    # What varies within a text is not its label. Damping that keeps small talk from looking like one.
    long_share = np.mean([len(rows) > 1 for rows in pieces])
    variances, directions = np.linalg.eigh(long_share * scatter * len(scatter) / (np.trace(scatter) or 1))
    damping = ((directions / np.sqrt(1 + _DAMPING * variances)) @ directions.T).astype(np.float32)
    fitted = fit_linear(np.stack(telling) @ damping, labels, classes, weights)
    return Linear(fitted.weight @ damping, fitted.bias)


def _piece_scores(vectors: Matrix, pieces: Sequence[list[int]], targets: Matrix) -> Matrix:
    """Ridge regression of each piece on the mean target of the texts that have it, which for small talk is 0."""
    owners = np.repeat(np.arange(len(pieces)), [len(rows) for rows in pieces])
    used, places = np.unique(np.concatenate(pieces), return_inverse=True)
    shares = normalize(sparse.csr_matrix((np.ones(len(owners), np.float32), (places, owners))), "l1")
    spread = np.linalg.norm(vectors[used] - vectors[used].mean(0), axis=1).mean() or 1.0
    ridge = Ridge(_PIECE_PENALTY * spread**2).fit(vectors[used], shares @ targets)
    return np.reshape(ridge.predict(vectors), (len(vectors), -1))


def row_weights(labels: np.ndarray, config: PreTrainedConfig) -> np.ndarray | None:
    """By `objective.class_weights`, which the baselines get too."""
    return np.array(config.class_weights)[labels] if hasattr(config, "class_weights") else None


def fit_linear(vectors: Matrix, labels: np.ndarray, classes: int, weights: np.ndarray | None = None) -> Linear:
    """A score for each class, or for each column of `labels`. With one class, the ridge regression of a number."""
    if labels.ndim == 2:
        each = [fit_linear(vectors, column.astype(int), 2) for column in labels.T]
        return Linear(np.stack([one.weight[1] for one in each]), np.array([np.diff(one.bias)[0] for one in each]))
    centre = vectors.mean(0)
    spread = float(np.linalg.norm(vectors - centre, axis=1).mean()) or 1.0
    scaled = (vectors - centre) / spread
    weight, bias = np.zeros((classes, vectors.shape[1]), np.float32), np.full(classes, -20, np.float32)
    if classes == 1:
        ridge = Ridge().fit(scaled, labels)
        weight[0], bias[0] = ridge.coef_, ridge.intercept_
    elif len(seen := np.unique(labels)) == 1:
        bias[seen] = 0
    else:
        with warnings.catch_warnings(action="ignore"):  # That it stopped at max_iter, or that classes are many.
            fitted = LogisticRegression(C=_C, max_iter=300).fit(scaled, labels, weights)
        bias[seen] = 0
        scored = seen[-len(fitted.coef_) :]  # Of two classes, only the second has a score.
        weight[scored], bias[scored] = fitted.coef_, fitted.intercept_
    return Linear(weight / spread, bias - weight @ centre / spread)


def mean_vectors(model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str) -> TextVectors | None:
    """The mean of each sequence's token vectors from the model's body. None if it has no vector for each token."""
    seen: list[Tensor] = []

    def read(batch: Batch) -> Tensor:
        mask, states = batch["attention_mask"][..., None], seen.pop() if seen else torch.empty(0)
        if states.shape[:2] != mask.shape[:2]:
            return torch.empty(len(mask), 0)
        return (states.float() * mask).sum(1) / mask.sum(1)

    with model.base_model.register_forward_hook(lambda module, inputs, output: seen.append(output[0])):
        texts = _read_each(model, examples, pad_id, label, read)
    return texts if texts.vectors.size and np.isfinite(texts.vectors).all() else None


@torch.no_grad()
def fit_head(model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str) -> None:
    """Sets the last layer to the best that it can be while all others stay as they are."""
    head, seen = last_layer(model), []
    with head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
        vectors = _read_each(model, examples, pad_id, label, lambda batch: seen.pop())
    fitted = fit_texts(vectors, np.array([example.label for example in examples]), model.config)
    head.weight.copy_(torch.from_numpy(fitted.weight))
    head.bias.copy_(torch.from_numpy(fitted.bias))


@torch.no_grad()
def _read_each(
    model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str, read: Callable[[Batch], Tensor]
) -> TextVectors:
    """Sequences of one length go together, so nothing is padded. Without a label, there is no progress bar."""
    sequences: list[Example] = []
    numbers_of_pieces: dict[tuple[int, ...], int] = {}
    texts: list[list[int]] = []
    for example in examples:
        texts.append([])
        for sequence in example.sequences:
            number = len(sequences)
            if len(example.sequences) > 1:
                number = numbers_of_pieces.setdefault(tuple(sequence.input_ids), number)
            if number == len(sequences):
                sequences.append(Example((sequence,)))
            texts[-1].append(number)
    by_length: dict[int, list[int]] = {}
    for at, example in enumerate(sequences):
        by_length.setdefault(len(example.input_ids), []).append(at)
    batches = []
    for length, numbers in by_length.items():
        size = max(1, _TOKENS_A_BATCH // length)
        batches += [numbers[first : first + size] for first in range(0, len(numbers), size)]

    def one_batch(number: int) -> Matrix:
        batch = to_device(collate([sequences[at] for at in batches[number]], pad_id), model.device)
        model(**batch)
        bar.update(min(len(batches[number]) * ranks.world_size(), len(sequences) - bar.n))
        return read(batch).float().cpu().numpy()

    with progress_bar(label, len(sequences), hidden=not label) as bar:
        vectors = np.concatenate(ranks.in_turns(range(len(batches)), one_batch))
    return TextVectors(vectors[np.argsort(np.concatenate(batches))], texts)


def tfidf_vectors(rows: Sequence[Row], training: int) -> sparse.csr_matrix | None:
    """Words, pairs of words and runs of characters, as the first rows have them. Runs serve scripts with no spaces."""
    blocks = []
    for name in ("text", "text_pair"):
        texts = [str(row.get(name) or "") for row in rows]
        for analyzer, sizes in (("word", (1, 2)), ("char_wb", (1, 4))):
            counter = TfidfVectorizer(analyzer=analyzer, ngram_range=sizes, sublinear_tf=True, max_features=200_000)
            with suppress(ValueError):  # There is nothing to count.
                blocks.append(
                    sparse.vstack([counter.fit_transform(texts[:training]), counter.transform(texts[training:])])
                )
    return sparse.hstack(blocks, format="csr") if blocks else None


def sparse_scores(
    train: sparse.csr_matrix, labels: np.ndarray, scored: sparse.csr_matrix, classes: int, weights: np.ndarray | None
) -> NDArray[np.float64]:
    """Each class against the rest, so that only one class's weights are in memory."""
    if classes == 1:
        return np.asarray(Ridge().fit(train, labels).predict(scored))[:, None]
    scores, seen = np.full((scored.shape[0], classes), -np.inf), np.unique(labels)
    scores[:, seen] = 0
    for label in seen if len(seen) > 2 else seen[1:]:
        scores[:, label] = log_odds(train, labels == label, scored, weights=weights)
    return scores


def log_odds(
    train: sparse.csr_matrix,
    has: np.ndarray,
    scored: sparse.csr_matrix,
    c: float = 10,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """That each scored row has what these training rows have. `c` is the inverse of the penalty."""
    if has.all() or not has.any():
        return np.full(scored.shape[0], 20.0 if has.any() else -20.0)
    with warnings.catch_warnings(action="ignore"):  # That it stopped at max_iter.
        fitted = LogisticRegression(C=c, solver="liblinear", dual=True, tol=0.1, random_state=0)
        return np.asarray(fitted.fit(train, has, weights).decision_function(scored))
