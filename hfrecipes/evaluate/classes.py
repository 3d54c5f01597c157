"""A classifier's answers in detail: its confidence, each class's figures, and which classes it confuses."""

import copy
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from datasets import Dataset
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.metrics import precision_recall_fscore_support
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.evaluate.scores import Score, Splits, batch_size
from hfrecipes.generate.batches import describe_input
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.metrics.classification import Calibration, calibration_error
from hfrecipes.metrics.folds import folds
from hfrecipes.runs.writing import Json, write_atomically
from hfrecipes.tasks.dataset import Examples, without_gaps

PRECISIONS = (0.8, 0.9, 0.95, 0.99)
MATRIX_CLASSES = 12
CONFUSED_PAIRS = 8


@dataclass(frozen=True)
class Fitted:
    """The config entries for some of the scored examples, which had no part in fitting them."""

    scored: NDArray[np.bool_]
    entries: Json
    logits: np.ndarray | None = None
    """Those examples', where the entries are not the export's own."""


def calibrate_export(model: PreTrainedModel, splits: Splits, folder: Path) -> list[Fitted]:
    """Fits the confidence or the thresholds of a model that was loaded from `folder`, and adds them to its config."""
    validation = splits.validation
    engine, size, count = TorchEngine(model.eval(), validation.spec), batch_size(validation), len(validation)

    def one_batch(first: int) -> np.ndarray:
        return engine.class_logits(validation.batch(range(first, min(first + size, count)), model.device)).numpy()

    @cache
    def logits() -> np.ndarray:
        return np.concatenate(ranks.in_turns(range(0, count, size), one_batch))

    def fit(rows: NDArray[np.bool_]) -> Json:
        examples = (validation[at] for at in np.flatnonzero(rows).tolist())
        return validation.task.evaluator.fit(lambda: logits()[rows], examples) if rows.any() else {}

    entries = fit(np.ones(count, bool))
    if not entries:
        return []
    model.config.update(entries)
    validation.spec.config.update(entries)
    if ranks.is_main():
        path = folder / "config.json"
        write_atomically(path, json.dumps(json.loads(path.read_bytes()) | entries, indent=2, sort_keys=True) + "\n")
    if validation is not splits.scored:
        return [Fitted(np.ones(len(splits.scored), bool), entries)]
    return [Fitted(fold, fit(~fold), logits()[fold]) for fold in folds(validation.documents())]


def with_fold_thresholds(scored: Examples, fitted: Sequence[Fitted]) -> Examples:
    """Each row with the thresholds of its fold. `held_out.jsonl` keeps them, for `eval` and for exports."""
    if not any(each.logits is not None for each in fitted) or not hasattr(scored.spec.config, "thresholds"):
        return scored
    thresholds, rows = np.full((len(scored.table.rows), scored.spec.config.num_labels), 0.5), scored.row_numbers()
    for each in fitted:
        if each.entries:
            thresholds[np.array(rows)[each.scored]] = list(each.entries["thresholds"].values())
    cells = scored.table.rows.with_format("arrow")[:].append_column("_thresholds", [thresholds.tolist()])
    examples = copy.copy(scored)
    examples.table = replace(scored.table, rows=Dataset(cells))
    return examples


def confidence_figures(fitted: Sequence[Fitted], tuned: Score) -> Json:
    """What `--precision` would do on the scored rows."""
    confidence, right = np.array(tuned.details["confidence"]), np.array(tuned.sums["accuracy"]) > 0
    answered = {asked: np.zeros(len(right), bool) for asked in PRECISIONS}
    for each in fitted:
        calibration = Calibration(**each.entries["calibration"]) if each.entries else Calibration(1.0, [])
        if each.logits is not None:
            confidence[each.scored] = softmax(each.logits / calibration.temperature, axis=1).max(1)
        for asked, kept in answered.items():
            kept[each.scored] = confidence[each.scored] >= calibration.least_confidence(asked)
    return {
        "calibration_error": calibration_error(confidence, right),
        "precisions": [
            {"asked": asked, "answered": float(kept.mean()), "right": float(right[kept].mean()) if kept.any() else None}
            for asked, kept in answered.items()
        ],
    }


def class_analysis(scored: Examples, tuned: Score) -> Json:
    if not scored.task.evaluator.has_classes:
        return {"confusion": None}
    names = scored.spec.config.id2label
    true, said = (np.array(tuned.details[name], int) for name in ("label", "predicted"))
    pairs, present = Counter(zip(true.tolist(), said.tolist(), strict=True)), np.union1d(true, said).tolist()
    with warnings.catch_warnings(action="ignore"):  # That there are nearly as many classes as rows.
        precision, recall, f1, rows = precision_recall_fscore_support(true, said, labels=present, zero_division=np.nan)
    classes = [
        {"label": names[present[at]], "precision": precision[at], "recall": recall[at], "rows": int(rows[at])}
        for at in np.argsort(f1, kind="stable")
    ]
    matrix = None
    if len(present) <= MATRIX_CLASSES:
        counts = [[pairs[label, answer] for answer in present] for label in present]
        matrix = {"labels": [names[at] for at in present], "counts": counts}
    numbers, confused = np.array(scored.row_numbers()), []
    mistakes = (item for item in pairs.most_common() if item[0][0] != item[0][1])
    for (label, answer), count in itertools.islice(mistakes, CONFUSED_PAIRS):
        examples = (without_gaps(scored.table.rows[int(at)]) for at in numbers[(true == label) & (said == answer)][:2])
        texts = [describe_input(row, scored.recipe.data)[:300] for row in examples]
        confused.append({"label": names[label], "given": names[answer], "rows": count, "examples": texts})
    return {"confusion": matrix, "classes": classes, "confused": confused}
