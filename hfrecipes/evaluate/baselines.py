"""What a classifier's user could have with no fine-tuning: TF-IDF, or the frozen base model, under a linear model."""

import dataclasses
import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from transformers import PreTrainedModel

from hfrecipes.data.spec import Row
from hfrecipes.evaluate.scores import Score
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.frozen import fit_linear, mean_vectors

logger = logging.getLogger("hfrecipes")

_EXPLAINED = {
    "tfidf": "TF-IDF is {fit} regression on counts of words and of runs of characters",
    "frozen": "frozen is {fit} regression on the mean token vector of the base model as it is",
}


def with_linear_baselines(base: Score, model: PreTrainedModel, train: Examples, scored: Examples) -> Score:
    """Both learn from the run's training rows, and are scored on its scored rows."""
    if not train.task.metric.has_labels:
        return base
    classes = train.spec.config.num_labels
    if len(train) * classes > MAX_ROWS_TIMES_LABELS:
        logger.info(f"The linear baselines are left out: they take up to {MAX_ROWS_TIMES_LABELS:,} rows times labels.")
        return base
    examples = [each[at] for each in (train, scored) for at in range(len(each))]
    labels, truth = np.split(np.array([example.label for example in examples]), [len(train)])
    scores: dict[str, np.ndarray] = {}
    rows = [*train.mapped_rows(), *scored.mapped_rows()]
    if len(rows) == len(examples) and (counts := tfidf_vectors(rows, len(train))) is not None:
        scores["tfidf"] = _sparse_scores(counts[: len(train)], labels, counts[len(train) :], classes)
    title = "" if train.recipe.training.get("disable_tqdm") else "Baselines"
    if (vectors := mean_vectors(model, examples, train.spec.pad_id, title)) is not None:
        scores["frozen"] = fit_linear(vectors[: len(train)], labels, classes)(vectors[len(train) :])
    metric = train.task.metric.names[0]
    sums = {
        f"{name}_{metric}": (each[:, 0] - truth) ** 2 if classes == 1 else each.argmax(1) == truth
        for name, each in scores.items()
    }
    explained = [_EXPLAINED[name].format(fit="ridge" if classes == 1 else "logistic") for name in scores]
    return dataclasses.replace(
        base,
        metrics=base.metrics | {name: float(values.mean()) for name, values in sums.items()},
        sums=base.sums | {name: values.astype(float).tolist() for name, values in sums.items()},
        method=base.method | {"baseline": "; ".join(filter(None, [base.method.get("baseline"), *explained]))},
    )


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


def _sparse_scores(
    train: sparse.csr_matrix, labels: np.ndarray, scored: sparse.csr_matrix, classes: int
) -> NDArray[np.float64]:
    """Each class against the rest, so that only one class's weights are in memory."""
    if classes == 1:
        return np.asarray(Ridge().fit(train, labels).predict(scored))[:, None]
    scores, seen = np.full((scored.shape[0], classes), -np.inf), np.unique(labels)
    scores[:, seen] = 0
    for label in seen if len(seen) > 2 else seen[1:]:
        with warnings.catch_warnings(action="ignore"):  # That it stopped at max_iter.
            fitted = LogisticRegression(C=10, solver="liblinear", dual=True, tol=0.1, random_state=0)
            scores[:, label] = fitted.fit(train, labels == label).decision_function(scored)
    return scores
