"""A classifier's answers in detail: its confidence, each class's figures, and which classes it confuses."""

import copy
import itertools
import json
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from datasets import Dataset
from scipy.special import expit, logit, softmax
from sklearn.metrics import precision_recall_fscore_support
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.evaluate.logits import Fitted, HeldOutLogits, LogitScorer, cross_fit, fit_entries, model_logits
from hfrecipes.evaluate.scores import NO_SCORE, Score, Splits, predict_all, score
from hfrecipes.generate.batches import describe_input
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.metrics.classification import Calibration, calibrate_odds, calibration_error
from hfrecipes.metrics.folds import folds
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, write_atomically
from hfrecipes.tasks.dataset import Examples, without_gaps
from hfrecipes.tasks.evaluator import documents_of, outputs_of

PRECISIONS = (0.8, 0.9, 0.95, 0.99)
MATRIX_CLASSES = 12
CONFUSED_PAIRS = 8


def score_classifier(
    model: PreTrainedModel, splits: Splits, logits: HeldOutLogits | None, folder: RunFolder
) -> tuple[Score, Json]:
    """Fits the confidence or the thresholds of the run's export, adds them to its config, and scores it with them."""
    validation, scored = splits.validation, splits.scored
    logits = logits or HeldOutLogits(model_logits(model, validation, "Tuned model"), None, of_export=True)
    _add_to_config(fit_entries(validation, logits.validation), model, validation, folder.model)
    if not len(scored):
        return NO_SCORE, {}
    scorer, fitted = LogitScorer(model, scored.task), cross_fit(validation, logits.validation, scored)
    if (of_scored := logits.scored) is not None:
        tuned = scorer.score(scored, of_scored, fitted, samples=True)
    else:
        is_read = logits.of_export and validation is scored
        of_scored = logits.validation if is_read else model_logits(model, scored, "Tuned model")
        measured = scorer.measure(scored, of_scored, scored.recipe.training.get("label_smoothing_factor", 0.0))
        rows = _with_fold_thresholds(scored, fitted)
        ranks.on_main(partial(folder.write_lines, folder.held_out.name, rows.table))
        tuned = score(model, rows, "Tuned model", samples=True, known=measured)
    if "confidence" not in tuned.details:
        return tuned, {}
    own = logits.validation if validation is scored else of_scored
    right = own.argmax(1) == tuned.details["label"]
    return tuned, {"confidence": _precision_metrics(fitted, lambda by: softmax(own / by, axis=1).max(1), right)}


def _add_to_config(entries: Json, model: PreTrainedModel, validation: Examples, folder: Path) -> None:
    model.config.update(entries)
    validation.spec.config.update(entries)
    if entries and ranks.is_main():
        path = folder / "config.json"
        write_atomically(path, json.dumps(json.loads(path.read_bytes()) | entries, indent=2, sort_keys=True) + "\n")


def calibrate_tagger(model: PreTrainedModel, validation: Examples, scored: Examples, folder: Path) -> Json:
    """The same for a model whose answers have many parts. Returns the metrics' section on its confidence."""
    log_odds, right, documents = _judged_answers(model, validation)
    if not np.isfinite(log_odds).all():
        return {}
    entries = calibrate_odds(log_odds, right).entries()
    if validation is scored:
        parts = [fold for fold in folds(documents) if not fold.all()]
        fitted = [Fitted(fold, calibrate_odds(log_odds[~fold], right[~fold]).entries()) for fold in parts]
    else:
        log_odds, right, _ = _judged_answers(model, scored)
        fitted = [Fitted(np.ones(len(right), bool), entries)]
    _add_to_config(entries, model, validation, folder)
    if not fitted:
        return {}
    return {"confidence": _precision_metrics(fitted, lambda temperature: expit(log_odds / temperature), right)}


def _judged_answers(model: PreTrainedModel, examples: Examples) -> tuple[np.ndarray, np.ndarray, Sequence[int]]:
    """Each answer's log-odds before calibration, whether it is wholly right, and its document."""
    evaluator = examples.task.evaluator
    cases = evaluator.cases(examples.mapped_rows())
    answers = predict_all(TorchEngine(model, examples.spec), examples, [case.row for case in cases], "Confidence")
    matches = evaluator.stats("exact_match", cases, outputs_of(answers))
    confidence = np.array([answer.confidence or 0.0 for answer in answers]).clip(1e-6, 1 - 1e-6)
    return logit(confidence), np.array(matches.counts)[:, 0] > 0, documents_of(cases)


def _with_fold_thresholds(scored: Examples, fitted: Sequence[Fitted]) -> Examples:
    """Each row with the thresholds of its fold. `held_out.jsonl` keeps them, for `eval` and for exports."""
    if len(fitted) < 2 or not hasattr(scored.spec.config, "thresholds"):
        return scored
    thresholds, rows = np.full((len(scored.table.rows), scored.spec.config.num_labels), 0.5), scored.row_numbers()
    for each in fitted:
        thresholds[np.array(rows)[each.examples]] = list(each.entries["thresholds"].values())
    cells = scored.table.rows.with_format("arrow")[:].append_column("_thresholds", [thresholds.tolist()])
    examples = copy.copy(scored)
    examples.table = replace(scored.table, rows=Dataset(cells))
    return examples


def _precision_metrics(fitted: Sequence[Fitted], confidences: Callable[[float], np.ndarray], right: np.ndarray) -> Json:
    """What `--precision` would do on the scored rows, which have these `confidences` at a temperature.

    `curve` has shares of the rows, the surest first, each with the share of those that are right.
    """
    confidence = np.zeros(len(right))
    answered = {asked: np.zeros(len(right), bool) for asked in PRECISIONS}
    for each in fitted:
        calibration = Calibration.of(each.entries) or Calibration(1.0, [])
        confidence[each.examples] = confidences(calibration.temperature)[each.examples]
        for asked, kept in answered.items():
            kept[each.examples] = confidence[each.examples] >= calibration.least_confidence(asked)
    surest = right[np.argsort(-confidences(calibration.temperature), kind="stable")]
    counts = np.unique(np.ceil(np.linspace(0.1, 1, 19) * len(right)).astype(int))
    return {
        "rows": len(right),
        "curve": [[count / len(right), surest[:count].mean()] for count in counts],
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
