"""Texts as weighted counts, and a linear model on those: the baseline that needs no pretrained model."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge

from hfrecipes.data.spec import Row

EXPLAINED = {
    "tfidf": "TF-IDF is {fit} regression on counts of words and of runs of characters",
    "frozen": "frozen is {fit} regression on the mean token vector of the base model as it is",
}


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
