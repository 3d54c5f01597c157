"""Finds the rows that `eval` and `replay` score, and the model for them."""

import logging
from typing import Any

from datasets import Dataset

from hfrecipes import ranks
from hfrecipes.api.resolving import ResolvedRecipe, check_window, load_for_use
from hfrecipes.api.sources import TEST_SPLITS, read_source, read_whole, split_source, within_eval_limit
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.evaluate.loop import SCORING_SETTINGS, with_reference
from hfrecipes.evaluate.scores import Score, score
from hfrecipes.modeling.opening import open_model
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import open_task
from hfrecipes.train.arguments import check_ranges

logger = logging.getLogger("hfrecipes")

_OF_TRAINING = ("data.mix", "data.mix_share")
_OF_THE_SPLIT = ("data.eval_size", "data.group_by", "data.streaming")


def examples_to_score(resolved: ResolvedRecipe, data: Any) -> Examples:
    """All of `data`, or the held-out rows."""
    for key in resolved.settings:
        if key not in SCORING_SETTINGS and not key.startswith(("data.", "objective.", "model.")):
            raise UserError(f"{key} is a training setting, and this command does not train. Leave it out.")
        if key == "data.limit" and (data is not None or resolved.folder):
            raise UserError("data.limit counts training rows. To score fewer rows, set data.eval_limit.")
        if key in _OF_TRAINING or (key in _OF_THE_SPLIT and (data is not None or resolved.folder)):
            raise UserError(f"{key} is about a run's training rows, and this command does not train. Leave it out.")
    check_ranges(resolved.recipe.training)
    ranks.join(cpu=resolved.device.type == "cpu")
    table = _table_to_score(resolved, data)
    task = open_task(resolved.recipe, open_model(resolved.recipe.model))
    check_window(resolved, task.spec)
    examples = Examples(table, resolved.recipe, task, seed=resolved.seed, scoring=True)
    if not (task.needs_reference and resolved.base):
        return examples
    base = open_task(resolved.recipe, resolved.open_base())
    if base.spec.tokenizer.get_vocab() != task.spec.tokenizer.get_vocab():
        raise UserError(
            f"This recipe scores a model against the one that it was tuned from, and {task.spec.name} has another "
            f"vocabulary than {base.spec.name}. Name that one with model.name=NAME."
        )
    return with_reference(load_for_use(base, resolved.device), examples)


def held_out_examples(resolved: ResolvedRecipe) -> Examples:
    """To write for. They lack what a loss may need of the base model."""
    task = open_task(resolved.recipe, open_model(resolved.recipe.model))
    return Examples(_table_to_score(resolved, None), resolved.recipe, task, seed=resolved.seed, scoring=True)


def score_model(resolved: ResolvedRecipe, data: Any) -> tuple[Examples, Score]:
    examples = examples_to_score(resolved, data)
    return examples, score(load_for_use(examples.task, resolved.device), examples, "Scoring")


def evaluate(resolved: ResolvedRecipe, data: Any = None) -> Json:
    """The metrics, and under `scoring` how they were computed."""
    examples, result = score_model(resolved, data)
    return {**result.metrics, "scoring": {"data": examples.table.name, **result.method}}


def _table_to_score(resolved: ResolvedRecipe, data: Any) -> Table:
    if data is not None:
        return read_whole(data, resolved, TEST_SPLITS).table
    if resolved.folder:
        return within_eval_limit(_held_out_table(resolved.folder), resolved)
    source = read_source(None, resolved)
    if source.is_sample:
        logger.info("Scoring the held-out rows of the recipe's sample. Give your own with --data.")
    return split_source(source, resolved)[1]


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
