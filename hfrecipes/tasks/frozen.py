"""Logistic regression on a frozen model's vectors: a baseline, a head's starting point, and a check on labels."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.compute.batch import Batch, to_device
from hfrecipes.modeling.loading import last_layer
from hfrecipes.progress import progress_bar
from hfrecipes.tasks.example import Example, collate

Matrix = NDArray[np.float32]

_TOKENS_A_BATCH = 2048
_C = 30.0
"""The inverse of the penalty, for vectors at a mean distance of 1 from their centre."""


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Matrix

    def __call__(self, vectors: Matrix) -> Matrix:
        return vectors @ self.weight.T + self.bias


def fit_linear(vectors: Matrix, labels: np.ndarray, classes: int) -> Linear:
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
            fitted = LogisticRegression(C=_C, max_iter=300).fit(scaled, labels)
        bias[seen] = 0
        scored = seen[-len(fitted.coef_) :]  # Of two classes, only the second has a score.
        weight[scored], bias[scored] = fitted.coef_, fitted.intercept_
    return Linear(weight / spread, bias - weight @ centre / spread)


def mean_vectors(model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str) -> Matrix | None:
    """The mean of each example's token vectors from the model's body. None if it has no vector for each token."""
    seen: list[Tensor] = []

    def read(batch: Batch) -> Tensor:
        mask, states = batch["attention_mask"][..., None], seen.pop() if seen else torch.empty(0)
        if states.shape[:2] != mask.shape[:2]:
            return torch.empty(len(mask), 0)
        return (states.float() * mask).sum(1) / mask.sum(1)

    with model.base_model.register_forward_hook(lambda module, inputs, output: seen.append(output[0])):
        vectors = _read_each(model, examples, pad_id, label, read)
    return vectors if vectors.size and np.isfinite(vectors).all() else None


@torch.no_grad()
def fit_head(model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str) -> None:
    """Sets the last layer to the best that it can be while all others stay as they are."""
    head, seen = last_layer(model), []
    with head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0])):
        vectors = _read_each(model, examples, pad_id, label, lambda batch: seen.pop())
    fitted = fit_linear(vectors, np.array([example.label for example in examples]), head.out_features)
    head.weight.copy_(torch.from_numpy(fitted.weight))
    head.bias.copy_(torch.from_numpy(fitted.bias))


@torch.no_grad()
def _read_each(
    model: PreTrainedModel, examples: Sequence[Example], pad_id: int, label: str, read: Callable[[Batch], Tensor]
) -> Matrix:
    """Examples of one length go together, so nothing is padded. Without a label, there is no progress bar."""
    by_length: dict[int, list[int]] = {}
    for at, example in enumerate(examples):
        by_length.setdefault(len(example.input_ids), []).append(at)
    batches = []
    for length, numbers in by_length.items():
        size = max(1, _TOKENS_A_BATCH // length)
        batches += [numbers[first : first + size] for first in range(0, len(numbers), size)]

    def one_batch(number: int) -> Matrix:
        batch = to_device(collate([examples[at] for at in batches[number]], pad_id), model.device)
        model(**{name: values for name, values in batch.items() if name != "labels"})
        bar.update(min(len(batches[number]) * ranks.world_size(), len(examples) - bar.n))
        return read(batch).float().cpu().numpy()

    with progress_bar(label, len(examples), hidden=not label) as bar:
        vectors = np.concatenate(ranks.in_turns(range(len(batches)), one_batch))
    return vectors[np.argsort(np.concatenate(batches))]
