"""Makes every check that a run can make before it downloads weights or writes a file."""

import dataclasses
import itertools
import logging
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hfrecipes.api.sources import Source, read_source, read_whole, training_tables
from hfrecipes.api.subject import Subject, check_window
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.models.loading import skeleton
from hfrecipes.models.lora import target_layers
from hfrecipes.models.memory import check_training_fits
from hfrecipes.models.spec import ModelSpec, open_model
from hfrecipes.recipe.spec import Recipe
from hfrecipes.training.arguments import build_arguments, resolve_training, suited_rate
from hfrecipes.training.examples import Examples
from hfrecipes.training.runner import working_device

logger = logging.getLogger("hfrecipes")

REVIEWED_ROWS = 1000


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With the defaults that follow the model and the data."""
    spec: ModelSpec
    source: Source
    scored_source: Source | None
    """Where the scored rows come from, if not from `source`."""
    train: Examples
    validation: Examples
    """Evaluated during training, and picks the best checkpoint."""
    scored: Examples
    """Compares the tuned model with its base."""
    training: dict[str, Any]
    device: torch.device

    def data_counts(self) -> dict[str, Any]:
        dropped = Counter(self.source.table.dropped) + self.train.dropped + self.scored.dropped
        rows, train_rows, eval_rows = self.source.table.read, len(self.train.tally.kept), len(self.scored.tally.kept)
        used = len(self.train.table.rows) + (0 if self.scored_source else len(self.scored.table.rows))
        if (unused := len(self.source.table.rows) - used) > 0:
            dropped["beyond data.limit"] = unused
        if self.scored_source:
            dropped.update(self.scored_source.table.dropped)
        return {
            "rows": rows,
            "train_rows": train_rows,
            "eval_rows": eval_rows,
            "dropped": dict(dropped),
            "truncated": self.train.tally.truncated + self.scored.tally.truncated,
            "leaked": _leaked(self.train.table, self.scored.table, self.recipe),
        }


def make_plan(subject: Subject, data: Any, eval_data: Any, test_data: Any) -> Plan:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("A run uses one process. For several, use hfrecipes.RecipeTrainer in a script of your own.")
    recipe, seed = subject.recipe, subject.seed
    _check_training(recipe, subject.device)

    eval_limit = recipe.data.eval_limit if "data.eval_limit" in subject.settings else None
    source = read_source(data, subject.file, recipe.data)
    given = [
        None if each is None else read_whole(each, subject.file, recipe.data, seed, eval_limit)
        for each in (eval_data, test_data)
    ]
    validates = resolve_training(recipe.training, subject.device)["eval_strategy"] != "no"
    hold_out = given[0] is None and (given[1] is None or validates)
    train_table, held_out = training_tables(source, recipe.data, seed, hold_out=hold_out)
    tables = [table for table in (held_out, *(each and each.table for each in given)) if table is not None]

    spec = open_model(recipe.model)
    model = skeleton(recipe.objective.model_class(spec), spec)
    if recipe.lora:
        target_layers(model, spec, recipe.lora)
    check_window(subject, spec)
    train = Examples(train_table, recipe, spec, seed=seed, scoring=False)
    if remark := recipe.objective.review(list(itertools.islice(train.mapped_rows(), REVIEWED_ROWS))):
        logger.info(remark)
    recipe = _with_defaults(subject, train.tally.longest_label, model.num_parameters())
    train.recipe = recipe
    scored = [Examples(table, recipe, spec, seed=seed, scoring=True) for table in tables]

    training = resolve_training(recipe.training, subject.device)
    check_training_fits(
        spec.name,
        spec.config,
        model.num_parameters(),
        train.tally.longest,
        subject.device,
        lora=bool(recipe.lora),
        bf16=training["bf16"],
    )
    device = working_device(train, subject.device)
    if device != subject.device:
        training = resolve_training(recipe.training, device)
    return Plan(recipe, spec, source, given[1] or given[0], train, scored[0], scored[-1], training, device)


def _check_training(recipe: Recipe, device: torch.device) -> None:
    training = resolve_training(recipe.training, device)
    build_arguments(training, Path("checkpoints"))
    best = str(training.get("metric_for_best_model") or "loss").removeprefix("eval_")
    if best not in ("loss", "nll", "perplexity", "accuracy", "top5_accuracy"):
        raise UserError(
            f"metric_for_best_model={best} is not computed during training. Use loss, perplexity or accuracy."
        )


def _with_defaults(subject: Subject, longest_label: int, parameters: int) -> Recipe:
    recipe = subject.recipe
    training = dict(recipe.training)
    preset = training.get("learning_rate", 5e-5)
    added_lora = recipe.lora is not None and subject.file.recipe.lora is None
    if "learning_rate" not in subject.settings and (added_lora or recipe.model != subject.file.recipe.model):
        training["learning_rate"] = rate = (
            suited_rate(preset, parameters, lora=added_lora) if added_lora or not recipe.lora else preset
        )
        if rate != preset:
            reason = "LoRA" if added_lora else f"{parameters / 1e9:.1f}B parameters"
            logger.info(f"Using learning_rate={rate:g} for {reason}, in place of the recipe's {preset:g}.")
    if "perplexity" in str(training.get("metric_for_best_model")) or "nll" in str(
        training.get("metric_for_best_model")
    ):
        training.setdefault("greater_is_better", False)  # The Trainer knows that only of names that end in "loss".
    return dataclasses.replace(recipe, objective=recipe.objective.fit(longest_label), training=training)


def _leaked(train: Table, scored: Table, recipe: Recipe) -> int:
    """Scored rows that are also training rows, up to case and spacing."""
    columns = [
        name for name in recipe.data.columns if name in train.rows.column_names and name in scored.rows.column_names
    ]

    def keys(table: Table) -> list[int]:
        rows = table.rows.select_columns(columns)
        return [hash(tuple(" ".join(str(value).casefold().split()) for value in row.values())) for row in rows]

    seen = set(keys(train))
    return sum(key in seen for key in keys(scored))
