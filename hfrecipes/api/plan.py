"""Makes every check that a run can make before it downloads weights or writes a file."""

import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, TrainingArguments

from hfrecipes.api.division import Division, all_to_train, divide, divide_answers
from hfrecipes.api.idle import (
    asks_for_tuning,
    refuse_idle_for_data,
    refuse_idle_for_model,
    refuse_idle_for_recipe,
    refuse_idle_without_tuning,
)
from hfrecipes.api.request import ResolvedRecipe, check_window
from hfrecipes.api.sources import LoadedData, Sources, read_sources, rows_and_labels
from hfrecipes.api.teaching import OF_PROBABILITIES, lesson_without_labels, open_answering
from hfrecipes.api.window import wider_window
from hfrecipes.data.spec import Row
from hfrecipes.data.table import Table
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.evaluate.scores import Splits, output_metric
from hfrecipes.modeling.loading import skeleton
from hfrecipes.modeling.lora import candidates
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.parts import prunable_weights
from hfrecipes.modeling.quantizing import check_installed
from hfrecipes.modeling.scratch import build_scratch
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe, Scratch
from hfrecipes.runs.writing import Json
from hfrecipes.stages.answers import Answers, Lesson, with_rows
from hfrecipes.stages.endpoint import Endpoint
from hfrecipes.stages.state import RunState
from hfrecipes.tasks.answers import answer_column
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import Examples, preview_rows
from hfrecipes.tasks.objective import Suggestion, objective_of, open_task
from hfrecipes.train.arguments import (
    best_model_settings,
    build_arguments,
    global_batch,
    is_sharded,
    noam_peak,
    refuse_idle,
    resolve_training,
    suited_rate,
    warmup_count,
)
from hfrecipes.train.distillation import TeacherModel, open_teacher
from hfrecipes.train.precision import settle_hardware
from hfrecipes.train.streaming import StreamedExamples

logger = logging.getLogger("hfrecipes")

REVIEWED_ROWS = 1000
FEW_BESIDE_A_TEACHER = 400
"""With fewer labelled rows, half of them are scored."""
_SAME_SETTING = {"num_train_epochs": "max_steps", "learning_rate": "noam_factor"}


@dataclass
class NeedsAnswers(Exception):
    """No row has an answer, so the run cannot be planned before its teacher is asked."""

    lesson: Lesson


@dataclass(frozen=True, kw_only=True)
class Plan(RunState):
    """The state that a run starts in."""

    rows: Division
    chosen: Settings
    """The defaults that followed the data. A run keeps them with the user's own settings."""
    answered: tuple[Lesson, Answers] | None = None
    """Where no row had an answer, so that the run is planned on the teacher's."""

    @property
    def source(self) -> LoadedData:
        return self.rows.source

    def data_counts(self) -> Json:
        rows, source = self.rows, self.source.table
        dropped = Counter(source.dropped) + self.train.dropped + self.scored.dropped
        if rows.validation and any(each is rows.validation for each in rows.held_out):
            dropped["held out to pick the checkpoint"] = len(rows.validation.rows)
        used = len(rows.train.rows) - rows.mixed + sum(len(each.rows) for each in rows.held_out)
        if len(source.rows) > used:
            dropped["beyond data.limit"] = len(source.rows) - used
        unlabelled = len(self.unlabelled.rows) if self.unlabelled else 0
        if self.source.unlabelled and not (unlabelled or rows.is_answered):
            dropped["the label is empty"] = len(self.source.unlabelled.rows)
        if given := rows.test_source or rows.eval_source:
            dropped.update(given.table.dropped)
        return {
            "rows": source.read,
            "train_rows": self.splits.own_count,
            "eval_rows": len(self.scored.stats.kept),
            "dropped": dict(dropped),
            "truncated": self.train.stats.truncated + self.scored.stats.truncated,
            **rows.leaks,
            **({"unlabelled_rows": unlabelled} if unlabelled else {}),
            **({"mixed_rows": len(self.train.stats.kept) - self.splits.own_count} if rows.mix_source else {}),
        } | (self.stream.data_counts() if self.stream else {})


def make_plan(
    resolved: ResolvedRecipe,
    data: Any,
    eval_data: Any,
    test_data: Any,
    *,
    resuming: bool = False,
    has_callbacks: bool = False,
    stored_answers: Sequence[Row] = (),
    may_ask: bool = True,
) -> Plan:
    recipe, seed, device = resolved.recipe, resolved.seed, resolved.device
    objective, training = objective_of(recipe), resolve_training(recipe.training, device)
    arguments = build_arguments(training, Path("checkpoints"))  # Under a launcher, this also joins the other processes.
    if not resuming:  # A run goes on with whatever it was allowed to start with.
        refuse_idle({key.partition(".")[0] for key in resolved.settings}, {**training, **recipe.training}, arguments)
    _check_combination(recipe, training)
    given, chosen = {} if resuming else resolved.settings, Settings()
    refuse_idle_for_recipe(given, recipe)
    if "data.eval_size" in given and "data.eval_limit" not in given:
        chosen["data.eval_limit"] = None  # The preset's would overrule the user's size.
        resolved = resolved.with_settings(chosen)

    sources = read_sources(resolved, data, eval_data, test_data)
    chosen |= sources.chosen
    resolved = resolved.with_settings(chosen)
    names_model = any(key.startswith("model.") for key in resolved.settings)
    named = open_model(recipe.model) if names_model and not isinstance(recipe.model, Scratch) else None
    answering, answered = open_answering(resolved, sources, stored_answers), None
    if answering and isinstance(answering.model, Endpoint):
        chosen["teacher.model"] = answering.model.model
    if answering and not len(sources.source.table.rows):
        lesson = lesson_without_labels(answering, resolved, sources)
        if not may_ask:
            raise NeedsAnswers(lesson)
        answered = lesson, lesson.answers()
        sources = _with_answers(sources, answered[1], recipe)
    elif answering and answering.model.is_prompted and not resuming:
        chosen |= _taken(_more_to_score(sources), given)
    resolved = resolved.with_settings(chosen)
    if not resuming:
        asked = has_callbacks or any(map(asks_for_tuning, given))
        all_rows = rows_and_labels(sources.source.table, sources.unlabelled, resolved)
        chosen |= _taken(objective.untuned_defaults(recipe, all_rows, named, asked=asked), given)
        resolved = resolved.with_settings(chosen)
    tunes = objective_of(resolved.recipe).tunes
    if not tunes:
        refuse_idle_without_tuning(given, resolved.recipe)
    division = divide_answers if answered else divide
    rows = division(sources, resolved, training, resuming=resuming) if tunes else all_to_train(sources, resolved)
    refuse_idle_for_data(given, rows, is_own=data is not None)
    source, train_table = rows.source, rows.train
    chosen |= rows.chosen

    if names_model:
        named = named or _open_base(resolved, train_table)
    if tunes and not resuming:
        suggestion = objective.data_defaults(recipe, rows_and_labels(train_table, None, resolved), named)
        if suggestion and answering and rows.unlabelled:
            added = min(len(rows.unlabelled.rows), answering.max_rows)
            suggestion = _with_fewer_epochs(suggestion, recipe, len(train_table.rows), added)
        chosen |= _taken(suggestion, given)
    resolved = resolved.with_settings(chosen)
    recipe, objective = resolved.recipe, objective_of(resolved.recipe)
    spec = named or _open_base(resolved, train_table)
    objective.model_class(spec)
    spec = dataclasses.replace(spec, cuts_texts=resolved.reading < Since.WHOLE_TEXTS)
    spec = objective.update_config(spec, rows_and_labels(train_table, None if tunes else rows.unlabelled, resolved))
    refuse_idle_for_model(given, spec)
    task = open_task(recipe, spec)
    model = skeleton(task.loader.auto_class, spec)
    if task.needs_reference and source.stream:
        raise UserError(
            "This recipe runs the base model over all rows first. Use data.limit in place of data.streaming."
        )
    if recipe.pruning and not prunable_weights(model):
        raise UserError(f"{spec.name} has no linear layer in its body to prune. Leave the pruning settings out.")
    recipe = _with_teacher_settled(recipe, task, resolved.settings)
    if recipe.lora:
        candidates(model, spec.name, recipe.lora)
    check_window(resolved, spec)
    if not resuming and (window := wider_window(recipe, task, train_table, seed, model, device)):
        logger.info(f"Some rows are long, so the run takes objective.max_length={window}.")
        chosen["objective.max_length"] = window
        objective = dataclasses.replace(objective, max_length=window)
        recipe = dataclasses.replace(recipe, objective=objective)
        task = open_task(recipe, spec)

    train = Examples(train_table, recipe, task, seed=seed, scoring=False)
    if remark := task.encoder.review(itertools.islice(train.mapped_rows(), REVIEWED_ROWS)):
        logger.info(remark)
    train.recipe = recipe = dataclasses.replace(
        recipe,
        objective=objective.fit(train.stats.longest_label, round(train.stats.labels / (len(train) or 1))),
        training={**recipe.training, "learning_rate": _learning_rate(resolved, model, len(train))},
    )
    train.task = task = open_task(recipe, spec)
    if training.get("dataloader_drop_last") and not source.stream and len(train) < global_batch(training):
        raise UserError(f"dataloader_drop_last would drop all {len(train):,} examples. Leave it out.")
    scored = [
        Examples(table, recipe, task, seed=seed, scoring=True) for table in (rows.validation, rows.scored) if table
    ]
    of_outputs = None if is_sharded(training) else output_metric(scored[0])
    if of_outputs and not resuming and _may_pick_by_outputs(recipe.training, scored[0]):
        chosen |= {"metric_for_best_model": of_outputs}
    names = {name: task.evaluator.greater_is_better(name) for name in filter(None, [*task.evaluator.names, of_outputs])}
    best = best_model_settings({**recipe.training, **chosen}, names)
    recipe = dataclasses.replace(recipe, training={**recipe.training, **best})
    for examples in (train, *scored):
        examples.recipe = recipe

    if tunes:
        device, training = settle_hardware(train, model, device)
    else:
        training |= {"bf16": False, "fp16": False}
    stream = None
    if source.stream:
        held_out = {group for table in rows.held_out for group in table.rows["_group"]}
        stream = StreamedExamples(source.stream, train, held_out)
        # The stream finds its own place, and each rank reads for itself.
        training |= {"ignore_data_skip": True, "accelerator_config": {"dispatch_batches": False}}
    splits = Splits(train, scored[0], scored[-1], rows.scored_on, rows.mixed, rows.sampled)
    return Plan(
        splits=splits,
        unlabelled=rows.unlabelled if answering else _usable(rows.unlabelled, train, given),
        lesson=Lesson.of(answering, rows.unlabelled, splits) if answering and rows.unlabelled else None,
        answered=answered,
        training=training,
        device=device,
        stream=stream,
        teacher=_sharing_probabilities(resolved, train, answers=bool(answering)),
        rows=rows,
        chosen=chosen,
    )


def _with_answers(sources: Sources, answers: Answers, recipe: Recipe) -> Sources:
    """The teacher's rows stand in for the user's, of which there are none."""
    table = with_rows(sources.source.table, answers.rows, recipe.data)
    return dataclasses.replace(sources, source=dataclasses.replace(sources.source, table=table), is_answered=True)


def _more_to_score(sources: Sources) -> Suggestion | None:
    if sources.eval_source or sources.test_source or len(sources.source.table.rows) >= FEW_BESIDE_A_TEACHER:
        return None
    return Suggestion({"data.eval_size": 0.5}, "The teacher adds rows to train on, and only yours can score")


def _with_fewer_epochs(suggestion: Suggestion, recipe: Recipe, own: int, added: int) -> Suggestion:
    """Epochs that make up for few rows, less what the teacher's rows make up for."""
    if not (epochs := suggestion.settings.get("num_train_epochs")):
        return suggestion
    fewer = max(math.ceil(epochs * own / (own + added)), recipe.training.get("num_train_epochs", 1))
    return dataclasses.replace(suggestion, settings=suggestion.settings | {"num_train_epochs": min(epochs, fewer)})


def _sharing_probabilities(resolved: ResolvedRecipe, train: Examples, *, answers: bool) -> TeacherModel | None:
    """Beside a teacher's answers, only a classifier's probabilities are learned unasked, since they take one pass."""
    recipe = train.recipe
    if not (recipe.teacher and recipe.teacher.name) or recipe.teacher.is_url:
        return None
    is_dense = recipe.pruning and recipe.teacher.name == train.spec.name
    if not answers or is_dense or resolved.settings.keys() & OF_PROBABILITIES:
        return open_teacher(recipe.teacher.name, train)
    if train.task.evaluator.has_classes and not recipe.pruning:
        with suppress(UserError):  # With another tokenizer, its answers have to do.
            return open_teacher(recipe.teacher.name, train)
    return None


def _usable(unlabelled: Table | None, train: Examples, given: Settings) -> Table | None:
    task, pruning = train.task, train.recipe.pruning
    if pruning and pruning.from_dense and answer_column(train.recipe):
        return unlabelled
    if not unlabelled or (task.loader.fits_head and task.evaluator.has_classes):
        return unlabelled
    if "data.unlabelled" in given and not task.evaluator.has_labels:
        raise UserError("This recipe learns only from answers. Add a --teacher, or leave --unlabelled out.")
    logger.info("This run learns from the labelled rows alone. `audit` can say which of the others to label.")
    return None


def _with_teacher_settled(recipe: Recipe, task: Task, given: Settings) -> Recipe:
    """Pruning does without a dense model where it could not learn from one, or would have to read a stream twice."""
    pruning, named = recipe.pruning, recipe.teacher and recipe.teacher.name
    speedup = pruning and pruning.speedup
    if not task.takes_teacher and (named or speedup):
        what = "--teacher" if named else "pruning.speedup"
        raise UserError(f"{what} is for recipes that predict tokens or labels, which this one does not. Leave it out.")
    if speedup and recipe.data.streaming:
        raise UserError("pruning.speedup trains twice on the same rows. Use data.limit in place of data.streaming.")
    if speedup and (zeros := given.keys() & {"pruning.sparsity", "pruning.start", "pruning.end"}):
        raise UserError(f"pruning.speedup removes whole parts, and {min(zeros)} is about zeros. Give one of them.")
    if pruning and (recipe.data.streaming or not task.takes_teacher):
        pruning = dataclasses.replace(pruning, from_dense=False)
    if recipe.teacher and not named and not (pruning and pruning.from_dense):
        raise UserError("The teacher settings need a teacher. Name one with --teacher, or leave them out.")
    return dataclasses.replace(recipe, pruning=pruning)


def _check_combination(recipe: Recipe, training: Settings) -> None:
    if recipe.lora and (reason := objective_of(recipe).without_lora):
        raise UserError(f"--lora does not suit this recipe: {reason}. Leave it out.")
    if recipe.lora and recipe.lora.quantized:
        check_installed()
        if is_sharded(training):
            raise UserError(
                "--qlora keeps the whole base on each device, and is not sharded. Use --lora with sharding."
            )
    if recipe.lora and recipe.pruning:
        raise UserError("Merging LoRA adapters would fill the pruned zeros in. Leave out --lora, or the pruning.")
    if recipe.pruning and is_sharded(training):
        raise UserError("Pruning needs whole weights, which fsdp and deepspeed split. Leave one of them out.")
    if recipe.data.streaming:
        if training.get("max_steps", -1) < 1:
            raise UserError("A stream has no known length, so data.streaming needs one, as in max_steps=10000.")
        for name in ("dataloader_num_workers", "train_sampling_strategy", "accelerator_config"):
            if training.get(name):
                raise UserError(f"{name} does not go with data.streaming, which reads in an order of its own.")


def _taken(suggestion: Suggestion | None, given: Settings) -> Settings:
    """Its settings, less those that the user gave."""
    if not suggestion:
        return {}
    taken = {*given, *(ours for ours, theirs in _SAME_SETTING.items() if theirs in given)}
    chosen = {key: value for key, value in suggestion.settings.items() if key not in taken}
    used = " ".join(f"{key}={value}" for key, value in chosen.items())
    if chosen:
        logger.info(f"{suggestion.reason}, so the run takes {used}.")
    return chosen


def _may_pick_by_outputs(training: Mapping[str, Any], validation: Examples) -> bool:
    keeps_best = training.get("load_best_model_at_end") or training.get("early_stopping_patience")
    evaluator = validation.task.evaluator
    picks = bool(evaluator.primary) or evaluator.picks_checkpoint(len(validation))
    return bool(keeps_best) and "metric_for_best_model" not in training and picks


def _open_base(resolved: ResolvedRecipe, train: Table) -> ModelSpec:
    recipe = resolved.recipe
    if not isinstance(recipe.model, Scratch):
        return open_model(recipe.model)
    if recipe.lora:
        raise UserError("--lora would freeze a model that starts from random weights. Leave it out, or give --model.")

    def texts() -> Iterator[str]:
        return map(objective_of(recipe).corpus_text, preview_rows(train, recipe, resolved.seed))

    return build_scratch(recipe.model, texts, objective_of(recipe).symbols, resolved.seed, resolved.reading)


def _learning_rate(resolved: ResolvedRecipe, model: PreTrainedModel, examples: int) -> float:
    """The user's rate, or Noam's peak, or the preset's as it suits this model."""
    recipe, preset = resolved.recipe, resolved.file.recipe
    rate = recipe.training.get("learning_rate")
    if "learning_rate" in resolved.settings:
        if "noam_factor" in resolved.settings:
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
