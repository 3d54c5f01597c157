"""What a user could have with no fine-tuning: TF-IDF or the frozen base under a linear model, or the teacher."""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel

from hfrecipes.evaluate.loop import measure
from hfrecipes.evaluate.prompting import with_outputs
from hfrecipes.evaluate.scores import Score, with_rival
from hfrecipes.limits import MAX_ROWS_TIMES_LABELS
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.evaluator import Baseline
from hfrecipes.tasks.frozen import fit_texts, mean_vectors, row_weights
from hfrecipes.tasks.tfidf import EXPLAINED, sparse_scores, tfidf_vectors

logger = logging.getLogger("hfrecipes")


def with_linear_baselines(base: Score, model: PreTrainedModel, train: Examples, scored: Examples) -> Score:
    """Both learn from the run's training rows, and are scored on its scored rows."""
    if not train.task.evaluator.has_labels:
        return base
    config, classes = train.spec.config, train.spec.config.num_labels
    if len(train) * classes > MAX_ROWS_TIMES_LABELS:
        logger.info(f"The linear baselines are left out: they take up to {MAX_ROWS_TIMES_LABELS:,} rows times labels.")
        return base
    examples = [each[at] for each in (train, scored) for at in range(len(each))]
    labels, truth = np.split(np.array([example.label for example in examples]), [len(train)])
    scores: dict[str, np.ndarray] = {}
    rows = [*train.mapped_rows(), *scored.mapped_rows()]
    if len(rows) == len(examples) and (counts := tfidf_vectors(rows, len(train))) is not None:
        weights = row_weights(labels, config)
        scores["tfidf"] = sparse_scores(counts[: len(train)], labels, counts[len(train) :], classes, weights)
    title = "" if train.recipe.training.get("disable_tqdm") else "Baselines"
    if (vectors := mean_vectors(model, examples, train.spec.pad_id, title)) is not None:
        scores["frozen"] = fit_texts(vectors[: len(train)], labels, config).of_texts(vectors[len(train) :], config)
    if train.task.evaluator.needs_outputs and len(rows) == len(examples):
        base = with_outputs(base, _as_outputs(scores, config, len(scored)), scored)
    metric = "loss" if classes == 1 else "accuracy"
    sums = {
        f"{name}_{metric}": (each[:, 0] - truth) ** 2 if classes == 1 else each.argmax(1) == truth
        for name, each in scores.items()
    }
    explained = [EXPLAINED[name].format(fit="ridge" if classes == 1 else "logistic") for name in scores]
    return dataclasses.replace(
        base,
        metrics=base.metrics | {name: float(values.mean()) for name, values in sums.items()},
        sums=base.sums | {name: values.astype(float).tolist() for name, values in sums.items()},
        method=base.method | {"baseline": "; ".join(filter(None, [base.method.get("baseline"), *explained]))},
    )


def _as_outputs(scores: Mapping[str, np.ndarray], config: PreTrainedConfig, rows: int) -> list[Baseline]:
    """The answers as the model would write them, with the usual training label as the trivial baseline."""
    answers = {kind: each[:, 0] if config.num_labels == 1 else each.argmax(1) for kind, each in scores.items()}
    answers["baseline"] = np.full(rows, config.usual_label)
    spell = "{:.4f}".format if config.num_labels == 1 else config.id2label.__getitem__
    return [Baseline(kind, "", [spell(answer) for answer in each.tolist()]) for kind, each in answers.items()]


def with_teacher(base: Score, teacher: PreTrainedModel, scored: Examples) -> Score:
    """By its loss alone: a teacher is often too large to write the outputs in good time."""
    found = measure(teacher, scored, "Teacher")
    sums = {name: values.tolist() for name, values in found.sums.items()}
    return with_rival(base, "teacher", Score(found.metrics, {}, sums, {}, [], []), scored.task)
