"""A classifier's answers in detail: its confidence, each class's figures, and which classes it confuses."""

import itertools
import json
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from sklearn.metrics import precision_recall_fscore_support
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.evaluate.loop import batch_size
from hfrecipes.evaluate.scores import Score
from hfrecipes.generate.batches import describe_input
from hfrecipes.generate.engine import Engine
from hfrecipes.metrics.calibration import Calibration, calibration_error
from hfrecipes.runs.writing import Json, write_atomically
from hfrecipes.tasks.dataset import Examples, without_gaps

PRECISIONS = (0.8, 0.9, 0.95, 0.99)
MATRIX_CLASSES = 12
CONFUSED_PAIRS = 8


def calibrate_export(model: PreTrainedModel, validation: Examples, folder: Path) -> None:
    """Fits the confidence or the thresholds of a model that was loaded from `folder`, and adds them to its config."""
    engine, size, count = Engine(model.eval(), validation.spec), batch_size(validation), len(validation)

    def one_batch(first: int) -> np.ndarray:
        return engine.class_logits(validation.batch(range(first, min(first + size, count)), model.device)).numpy()

    def logits() -> np.ndarray:
        return np.concatenate(ranks.in_turns(range(0, count, size), one_batch))

    if entries := validation.task.metric.fit(logits, (validation[at] for at in range(count))):
        model.config.update(entries)
        validation.spec.config.update(entries)
        if ranks.is_main():
            path = folder / "config.json"
            write_atomically(path, json.dumps(json.loads(path.read_bytes()) | entries, indent=2, sort_keys=True) + "\n")


def confidence_figures(calibration: Calibration, tuned: Score) -> Json:
    """What `--precision` would do on the scored rows."""
    confidence, right = np.array(tuned.details["confidence"]), np.array(tuned.sums["accuracy"]) > 0
    answered = {asked: confidence >= calibration.least_confidence(asked) for asked in PRECISIONS}
    return {
        "calibration_error": calibration_error(confidence, right),
        "precisions": [
            {"asked": asked, "answered": float(kept.mean()), "right": float(right[kept].mean()) if kept.any() else None}
            for asked, kept in answered.items()
        ],
    }


def class_analysis(scored: Examples, tuned: Score) -> Json:
    if not scored.task.metric.has_classes:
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
