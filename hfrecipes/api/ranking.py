"""Scores several models on the same rows, and ranks them."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfrecipes.api.evaluation import score_model
from hfrecipes.api.resolving import ResolvedRecipe
from hfrecipes.api.sheets import check_new_sheet, check_not_input, write_sheet
from hfrecipes.evaluate.paired import ExampleScores, paired_verdict
from hfrecipes.evaluate.scores import example_scores
from hfrecipes.evaluate.verdict import Verdict
from hfrecipes.runs.writing import Json

logger = logging.getLogger("hfrecipes")


@dataclass(frozen=True)
class RankedModel:
    name: str
    metrics: dict[str, float]
    method: Json
    scores: ExampleScores
    verdict: Verdict | None = None
    """Against the best model."""

    def as_json(self) -> Json:
        verdict = self.verdict and dataclasses.asdict(self.verdict)
        return {
            "model": self.name,
            **self.metrics,
            "scoring": self.method,
            "ranked_by": self.scores.ranked_by,
            "verdict": verdict,
        }


def rank(candidates: Sequence[ResolvedRecipe], data: Any, output: Path | None) -> list[RankedModel]:
    """Best first. `output` gets each row's score under each model."""
    if output:
        check_new_sheet(output)
        check_not_input(output, data, candidates[0])
    models, vocabularies = [], set()
    for resolved in candidates:
        examples, score = score_model(resolved, data)
        method = {"data": examples.table.name, **score.method}
        models.append(RankedModel(examples.spec.name, score.metrics, method, example_scores(examples, score)))
        vocabularies.add(hash(frozenset(examples.spec.tokenizer.get_vocab())))
    if len(vocabularies) > 1 and "perplexity" in models[0].metrics:
        logger.warning("These models have different tokenizers, so their loss, perplexity and accuracy do not compare.")
    if output:
        _write_rows(output, list(examples.table.rows["_place"]), models)
    best, *others = sorted(models, key=lambda each: -each.scores.tally.sign * each.scores.value)
    return [best, *(dataclasses.replace(each, verdict=paired_verdict(best.scores, each.scores)) for each in others)]


def _write_rows(path: Path, places: list[str], models: list[RankedModel]) -> None:
    rows: list[list[object]] = [["place", "model", "metric", "value", "count"]]
    for model in models:
        for row, (total, count) in model.scores.by_row().items():
            rows.append([places[row], model.name, model.scores.metric, total / count, round(count)])
    write_sheet(path, rows)
