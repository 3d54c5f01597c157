"""Tries a frozen encoder on the training rows, to see whether tuning it is worth the rows and the time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from hfrecipes.evaluate.logits import FOLDS, Mask
from hfrecipes.metrics.folds import folds
from hfrecipes.tasks.base import load_for_use
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.linear import fit_texts, sparse_scores, tfidf_vectors
from hfrecipes.tasks.vectors import head_inputs


def head_suffices(train: Examples, sampled: Sequence[int], device: torch.device, most_mistakes: float) -> bool:
    """Tuning gains where the encoder misses what the labels are about: where it errs often, or more than TF-IDF.

    Only the `sampled` rows count, since those that `audit` chose are the hard ones.
    """
    examples, config = list(train), train.spec.config
    labels, parts = np.array([example.label for example in examples]), list(folds(train.documents(), FOLDS))
    counts = np.isin(train.row_numbers(), sampled)
    if not counts.any() or len(parts) < 2:  # Nothing could show that tuning helps.
        return True
    if labels.ndim > 1 or len(parts) < FOLDS:
        return False
    title = "" if train.recipe.training.get("disable_tqdm") else "Reading"
    vectors = head_inputs(load_for_use(train.task, device, announce=False), examples, train.spec.pad_id, title)

    def mistakes(logits: Callable[[Mask], np.ndarray]) -> int:
        return sum(int(np.sum(logits(fold).argmax(1) != labels[fold], where=counts[fold])) for fold in parts)

    of_head = mistakes(lambda fold: fit_texts(vectors[~fold], labels[~fold], config).of_texts(vectors[fold], config))
    if of_head > most_mistakes * (counts.sum() - np.bincount(labels[counts]).max()):
        return False
    words = tfidf_vectors(list(train.mapped_rows()), len(labels))
    if words is None or words.shape[0] != len(labels):
        return False
    return of_head <= mistakes(lambda fold: sparse_scores(words[~fold], labels[~fold], words[fold], config))
