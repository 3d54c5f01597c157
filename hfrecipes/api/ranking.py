"""Scores several models on the same rows, and ranks them."""

import csv
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hfrecipes.api.evaluation import score_subject
from hfrecipes.api.scores import example_scores
from hfrecipes.api.subject import Subject
from hfrecipes.errors import UserError
from hfrecipes.escaping import as_cell
from hfrecipes.metrics.paired import ExampleScores, paired_verdict
from hfrecipes.metrics.verdict import lower_is_better

logger = logging.getLogger("hfrecipes")


def rank(subjects: Sequence[Subject], data: Any, output: Path | None) -> list[dict[str, Any]]:
    """Best first, each with its verdict against the best. `output` gets each row's score under each model."""
    if output and (output.suffix.lower() != ".csv" or output.exists() or not output.parent.is_dir()):
        raise UserError(f"Cannot write {output}. --output takes a new .csv file in a folder that exists.")
    found: list[tuple[dict[str, Any], ExampleScores]] = []
    vocabularies = set()
    for subject in subjects:
        examples, score = score_subject(subject, data)
        scoring = {"data": examples.table.name, **score.method}
        found.append(
            ({"model": examples.spec.name, **score.metrics, "scoring": scoring}, example_scores(examples, score))
        )
        vocabularies.add(hash(frozenset(examples.spec.tokenizer.get_vocab())))
    if len(vocabularies) > 1 and "perplexity" in found[0][0]:
        logger.warning("These models have different tokenizers, so their loss, perplexity and accuracy do not compare.")
    if output:
        _write_rows(output, list(examples.table.rows["_place"]), found)
    found.sort(key=lambda each: each[1].value, reverse=not lower_is_better(found[0][1].metric))
    best = found[0][1]
    return [
        metrics
        | {
            "ranked_by": best.metric,
            "verdict": None if scores is best else dataclasses.asdict(paired_verdict(best, scores)),
        }
        for metrics, scores in found
    ]


def _write_rows(path: Path, places: list[str], found: list[tuple[dict[str, Any], ExampleScores]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["place", "model", "metric", "value", "count"])
        for metrics, scores in found:
            for row, (total, count) in scores.by_row().items():
                writer.writerow(
                    [as_cell(places[row]), as_cell(metrics["model"]), scores.metric, total / count, round(count)]
                )
