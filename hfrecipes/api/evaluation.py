"""Finds the rows that `eval` and `replay` score, and the model for them."""

import logging
from typing import Any

from datasets import Dataset

from hfrecipes.api.scores import SCORING_SETTINGS, Score, score
from hfrecipes.api.sources import TEST_SPLITS, read_source, read_whole, within_eval_limit
from hfrecipes.api.subject import Subject, check_window, load_for_use
from hfrecipes.data.split import split
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.models.opening import open_model
from hfrecipes.runfolder import RunFolder
from hfrecipes.training.examples import Examples

logger = logging.getLogger("hfrecipes")


def examples_to_score(subject: Subject, data: Any) -> Examples:
    """All of `data`, or the held-out rows."""
    for key in subject.settings:
        if key not in SCORING_SETTINGS and not key.startswith(("data.", "objective.", "model.")):
            raise UserError(f"{key} is a training setting, and this command does not train. Leave it out.")
        if key == "data.limit" and (data is not None or subject.folder):
            raise UserError("data.limit counts training rows. To score fewer rows, set data.eval_limit.")
    table = _table_to_score(subject, data)
    spec = open_model(subject.recipe.model)
    subject.recipe.objective.model_class(spec)
    check_window(subject, spec)
    return Examples(table, subject.recipe, spec, seed=subject.seed, scoring=True)


def score_subject(subject: Subject, data: Any) -> tuple[Examples, Score]:
    examples = examples_to_score(subject, data)
    return examples, score(load_for_use(subject.recipe, examples.spec, subject.device), examples, "Scoring")


def evaluate(subject: Subject, data: Any = None) -> dict[str, Any]:
    """The metrics, and under `scoring` how they were computed."""
    examples, result = score_subject(subject, data)
    return {**result.metrics, "scoring": {"data": examples.table.name, **result.method}}


def _table_to_score(subject: Subject, data: Any) -> Table:
    spec, seed = subject.recipe.data, subject.seed
    if data is not None:
        return read_whole(data, subject, TEST_SPLITS).table
    if subject.folder:
        return within_eval_limit(_held_out_table(subject.folder), subject)
    source = read_source(None, subject)
    if source.is_sample:
        logger.info("Scoring the held-out rows of the recipe's sample. Give your own with --data.")
    return split(source.table, spec, seed)[1]


def _held_out_table(folder: RunFolder) -> Table:
    rows = folder.read_lines(folder.held_out.name)
    if not rows:
        raise UserError(f"{folder.held_out} is missing or empty. Give the rows to score with --data.")
    record = folder.read_record()
    data = record.scored_data or record.data
    name = data.name if record.scored_data else f"{data.name} (held out)"
    return Table(
        rows=Dataset.from_list(rows),
        name=name,
        kind="file",
        read=len(rows),
        dropped={},
        fingerprint=data.fingerprint,
        capped=False,
    )
