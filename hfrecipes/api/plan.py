"""Makes every check that a run can make before it downloads weights or writes a file."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import TrainingArguments

from hfrecipes.api.sources import TEST_SPLITS, VALIDATION_SPLITS, Source, read_source, read_whole, training_tables
from hfrecipes.api.subject import Subject, check_window
from hfrecipes.data.overlap import leaked_rows
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.models.loading import skeleton
from hfrecipes.models.lora_targets import candidates
from hfrecipes.models.memory import check_training_fits
from hfrecipes.models.opening import open_model
from hfrecipes.models.scratch import build_scratch
from hfrecipes.models.spec import ModelSpec
from hfrecipes.recipe.spec import Recipe, Scratch
from hfrecipes.training.arguments import best_model_settings, build_arguments, resolve_training, suited_rate
from hfrecipes.training.examples import Examples, preview_rows
from hfrecipes.training.idle import refuse_idle
from hfrecipes.training.pruning import prunable_weights
from hfrecipes.training.runner import Job, working_device
from hfrecipes.training.schedule import global_batch, noam_peak, warmup_count
from hfrecipes.training.streaming import StreamedExamples

logger = logging.getLogger("hfrecipes")

REVIEWED_ROWS = 1000


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With the defaults that follow the model and the data."""
    spec: ModelSpec
    source: Source
    eval_source: Source | None
    test_source: Source | None
    train: Examples
    validation: Examples
    """Evaluated during training, and picks the best checkpoint."""
    scored: Examples
    """Compares the tuned model with its base."""
    training: dict[str, Any]
    device: torch.device
    stream: StreamedExamples | None

    @property
    def scored_source(self) -> Source | None:
        """Where the scored rows come from, if not from `source`."""
        return self.test_source or self.eval_source

    @property
    def job(self) -> Job:
        return Job(self.train, self.validation, self.training, self.stream)

    @cached_property
    def leaked(self) -> NDArray[np.bool_]:
        """Which rows of the scored table are also training rows."""
        return leaked_rows(self.train.table, self.scored.table, self.recipe.data)

    def data_counts(self) -> dict[str, Any]:
        dropped = Counter(self.source.table.dropped) + self.train.dropped + self.scored.dropped
        rows, train_rows, eval_rows = self.source.table.read, len(self.train.tally.kept), len(self.scored.tally.kept)
        used = len(self.train.table.rows) + (0 if self.scored_source else len(self.scored.table.rows))
        if self.validation is not self.scored and not self.eval_source:
            dropped["held out to pick the checkpoint"] = len(self.validation.table.rows)
            used += len(self.validation.table.rows)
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
            "leaked": int(self.leaked.sum()),
        } | (self.stream.data_counts() if self.stream else {})


def make_plan(subject: Subject, data: Any, eval_data: Any, test_data: Any, *, resuming: bool = False) -> Plan:
    recipe, seed, device = subject.recipe, subject.seed, subject.device
    training = resolve_training(recipe.training, device)
    arguments = build_arguments(training, Path("checkpoints"))  # Under a launcher, this also joins the other processes.
    if not resuming:  # A run goes on with whatever it was allowed to start with.
        refuse_idle({key.partition(".")[0] for key in subject.settings}, {**training, **recipe.training}, arguments)
    _check_combination(recipe, training)

    source = read_source(data, subject)
    validation = None if eval_data is None else read_whole(eval_data, subject, VALIDATION_SPLITS)
    test = None if test_data is None else read_whole(test_data, subject, TEST_SPLITS)
    hold_out = validation is None and (test is None or training["eval_strategy"] != "no")
    train_table, held_out = training_tables(source, recipe.data, seed, hold_out=hold_out)
    scored_tables = [held_out] if held_out else []
    scored_tables += [each.table for each in (validation, test) if each]

    spec = _open_base(subject, train_table)
    recipe.objective.model_class(spec)
    spec = recipe.objective.remember(spec, preview_rows(train_table, recipe, seed))
    model = skeleton(recipe.objective.model_class(spec), spec)
    best = best_model_settings(recipe.training, recipe.objective.watched(spec))
    if recipe.pruning and not prunable_weights(model):
        raise UserError(f"{spec.name} has no linear layer in its body to prune. Leave the pruning settings out.")
    if recipe.lora:
        candidates(model, spec.name, recipe.lora)
    check_window(subject, spec)

    train = Examples(train_table, recipe, spec, seed=seed, scoring=False)
    if remark := recipe.objective.review(itertools.islice(train.mapped_rows(), REVIEWED_ROWS)):
        logger.info(remark)
    train.recipe = recipe = dataclasses.replace(
        recipe,
        objective=recipe.objective.fit(train.tally.longest_label, round(train.tally.labels / len(train))),
        training={**recipe.training, **best, "learning_rate": _learning_rate(subject, model, len(train))},
    )
    if training.get("dataloader_drop_last") and not source.stream and len(train) < global_batch(training):
        raise UserError(f"dataloader_drop_last would drop all {len(train):,} examples. Leave it out.")
    scored = [Examples(table, recipe, spec, seed=seed, scoring=True) for table in scored_tables]

    if not (training.get("fsdp") or training.get("deepspeed")):
        longest, lora = train.tally.longest, bool(recipe.lora)
        check_training_fits(spec.name, model, longest, device, lora=lora, bf16=training["bf16"])
    device = working_device(train, device)
    training = resolve_training(recipe.training, device)
    stream = None
    if source.stream:
        stream = StreamedExamples(source.stream, train, set(held_out.rows["_group"]) if held_out else set())
        # The stream finds its own place, and each rank reads for itself.
        training |= {"ignore_data_skip": True, "accelerator_config": {"dispatch_batches": False}}
    return Plan(recipe, spec, source, validation, test, train, scored[0], scored[-1], training, device, stream)


def _check_combination(recipe: Recipe, training: dict[str, Any]) -> None:
    if recipe.lora and recipe.objective.without_lora:
        raise UserError(f"--lora does not suit this recipe: {recipe.objective.without_lora}. Leave it out.")
    if recipe.lora and recipe.pruning:
        raise UserError("Merging LoRA adapters would fill the pruned zeros in. Leave out --lora, or the pruning.")
    if recipe.pruning and (training.get("fsdp") or training.get("deepspeed")):
        raise UserError("Pruning needs whole weights, which fsdp and deepspeed split. Leave one of them out.")
    if recipe.data.streaming:
        if training.get("max_steps", -1) < 1:
            raise UserError("A stream has no known length, so data.streaming needs one, as in max_steps=10000.")
        for name in ("dataloader_num_workers", "train_sampling_strategy", "accelerator_config"):
            if training.get(name):
                raise UserError(f"{name} does not go with data.streaming, which reads in an order of its own.")


def _open_base(subject: Subject, train: Table) -> ModelSpec:
    recipe = subject.recipe
    if not isinstance(recipe.model, Scratch):
        return open_model(recipe.model)
    if recipe.lora:
        raise UserError("--lora would freeze a model that starts from random weights. Leave it out, or give --model.")

    def texts() -> Iterator[str]:
        return map(recipe.objective.corpus_text, preview_rows(train, recipe, subject.seed))

    return build_scratch(recipe.model, texts, recipe.objective.symbols, subject.seed)


def _learning_rate(subject: Subject, model: Any, examples: int) -> float:
    """The user's rate, or Noam's peak, or the preset's as it suits this model."""
    recipe, preset = subject.recipe, subject.file.recipe
    rate = recipe.training.get("learning_rate")
    if "learning_rate" in subject.settings:
        if "noam_factor" in subject.settings:
            raise UserError("learning_rate and noam_factor both set the peak rate. Give one of them.")
        return float(recipe.training["learning_rate"])
    if "noam_factor" in recipe.training or (rate is None and recipe.training.get("lr_scheduler_type") == "noam"):
        width = model.config.get_text_config().hidden_size
        return noam_peak(recipe.training.get("noam_factor", 1.0), width, warmup_count(recipe.training, examples))
    rate = TrainingArguments.learning_rate if rate is None else rate
    if preset.lora or (not recipe.lora and recipe.model == preset.model):
        return rate
    suited = suited_rate(rate, model.num_parameters(), lora=bool(recipe.lora))
    if suited != rate:
        reason = "LoRA" if recipe.lora else f"{model.num_parameters() / 1e9:.1f}B parameters"
        logger.info(f"Using learning_rate={suited:g} for {reason}, in place of the recipe's {rate:g}.")
    return suited
