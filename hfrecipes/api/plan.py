"""Makes every check that a run can make before it writes a file."""

import copy
import dataclasses
import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.api.budget import more_epochs, row_limits
from hfrecipes.api.combinations import check_combination
from hfrecipes.api.defaults import is_short_run, learning_rate, metric_to_pick_by
from hfrecipes.api.division import Division, all_to_train, divide
from hfrecipes.api.idle import (
    needs_held_out_rows,
    refuse_idle_for_data,
    refuse_idle_for_model,
    refuse_idle_for_recipe,
    refuse_idle_in_folds,
    refuse_idle_without_tuning,
    tuning_settings,
)
from hfrecipes.api.request import ResolvedRecipe, RunRequest, check_window
from hfrecipes.api.sources import LoadedData, Sources, read_sources, rows_and_labels
from hfrecipes.api.stored_encodings import with_stored_encodings
from hfrecipes.api.teaching import (
    lesson_without_labels,
    more_to_score,
    open_answering,
    sharing_probabilities,
    teacher_positions,
    with_answers,
    with_fewer_epochs,
    with_teacher_settled,
)
from hfrecipes.api.window import wider_window
from hfrecipes.clock import downloads_aside
from hfrecipes.compute.probes import Probed
from hfrecipes.data.spec import Row
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.evaluate.scores import Splits, output_metric
from hfrecipes.evaluate.trial import head_suffices
from hfrecipes.modeling.loading import skeleton
from hfrecipes.modeling.lora import candidates
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.parts import prunable_weights
from hfrecipes.modeling.scratch import build_scratch
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe, Scratch
from hfrecipes.runs.writing import Json
from hfrecipes.stages.answers import Answers, Lesson
from hfrecipes.stages.endpoint import Endpoint
from hfrecipes.stages.state import RunState
from hfrecipes.tasks.answers import answer_column
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import Examples, preview_rows
from hfrecipes.tasks.label_map import is_regression
from hfrecipes.tasks.objective import Objective, Suggestion, objective_of, open_task
from hfrecipes.train.arguments import (
    best_model_settings,
    build_arguments,
    global_batch,
    is_sharded,
    refuse_idle,
    resolve_training,
    smaller_batch,
)
from hfrecipes.train.precision import settle_hardware
from hfrecipes.train.streaming import StreamedExamples

logger = logging.getLogger("hfrecipes")

REVIEWED_ROWS = 1000
_BATCH = "per_device_train_batch_size"
_SAME_SETTING = {"num_train_epochs": "max_steps", "learning_rate": "noam_factor"}


@dataclass(frozen=True, kw_only=True)
class Plan(RunState):
    """The state that a run starts in."""

    rows: Division
    chosen: Settings
    """The defaults that followed the data. A run keeps them with the user's own settings."""
    answered: tuple[Lesson, Answers] | None = None
    """Where no row had an answer, so that the run is planned on the teacher's."""
    probed: Probed = dataclasses.field(default_factory=dict)
    """What holds for the base model, and so for its export."""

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


class Planner:
    """Settles the recipe as the rows and the model become known. Making one checks the settings and reads the data."""

    def __init__(self, request: RunRequest, stored_answers: Sequence[Row] = ()) -> None:
        self.request, self.resuming, self.chosen = request, bool(request.earlier), Settings()
        self.resolved = with_stored_encodings(request)
        self.given = {} if self.resuming else request.settings
        self.names_model = any(key.startswith("model.") for key in request.settings)
        recipe, training = self.recipe, self.training
        arguments = build_arguments(training, Path("checkpoints"))  # Under a launcher, this joins the other processes.
        if not self.resuming:  # A run goes on with whatever it was allowed to start with.
            refuse_idle({key.partition(".")[0] for key in self.given}, {**training, **recipe.training}, arguments)
        check_combination(recipe, training, request.settings)
        refuse_idle_for_recipe(self.given, recipe)
        if "data.eval_size" in self.given and "data.eval_limit" not in self.given:
            self._choose({"data.eval_limit": None})  # The preset's would overrule the user's size.
        if "objective.sentence_encoder" in self.given and "objective.tone_encoder" not in self.given:
            self._choose({"objective.tone_encoder": None})  # Or the user's encoder.
        self.sources = self._read()
        self.teacher = open_answering(self.resolved, self.sources, stored_answers if self.resuming else None)
        if self.teacher and isinstance(self.teacher.model, Endpoint):
            self._choose({"teacher.model": self.teacher.model.model})
        self.lesson = lesson_without_labels(self.teacher, self.resolved, self.sources)
        """Where no row has an answer, the run cannot be planned before its teacher is asked."""

    @property
    def recipe(self) -> Recipe:
        return self.resolved.recipe

    @property
    def objective(self) -> Objective:
        return objective_of(self.recipe)

    @property
    def training(self) -> Settings:
        return resolve_training(self.recipe.training, self.resolved.device)

    def plan(self) -> Plan:
        sources, teacher, answered = self.sources, self.teacher, None
        if self.lesson:
            answered = self.lesson, self.lesson.answers()
            sources = with_answers(sources, answered[1], self.recipe)
        if not self.resuming:
            self._follow(more_to_score(teacher, sources))
            self._follow(self._for_few_labels(sources))
        rows = self._divide(sources)
        refuse_idle_for_data(self.given, rows, is_own=self.request.data is not None)
        task = self._open_task(rows, chooses=self.objective.tunes and not self.resuming)
        model = skeleton(task.auto_class, task.spec)
        self._check_task(task, model)
        minutes = None if self.resuming else self.recipe.training.get("minutes")
        if minutes and (limits := ranks.from_all(row_limits(self.resolved, rows, task, self.given))[0]):
            self._follow(Suggestion(limits, f"It has {minutes:g} minutes"))
            # As a resumed run will: a limit also decides which rows of the Hub are read, and so the labels.
            rows = self._divide(self._read())
            task = self._open_task(rows, chooses=False)
        if minutes and "data.limit" not in self.chosen:
            self._follow(more_epochs(self.recipe, task))
        splits = self._encode(rows, self._settle_window(rows, task, model), model)

        train, stream = splits.train, None
        if self.objective.tunes:
            device, training = settle_hardware(train, model, self.resolved.device)
        else:
            device, training = self.resolved.device, self.training | {"bf16": False, "fp16": False}
        if rows.source.stream:
            held_out = {group for table in rows.held_out for group in table.column("_group")}
            stream = StreamedExamples(rows.source.stream, train, held_out)
            # The stream finds its own place, and each rank reads for itself.
            training |= {"ignore_data_skip": True, "accelerator_config": {"dispatch_batches": False}}
        return Plan(
            splits=splits,
            unlabelled=rows.unlabelled if teacher else _usable(rows.unlabelled, train, self.given),
            lesson=Lesson.of(teacher, rows.unlabelled, splits) if teacher and rows.unlabelled else None,
            answered=answered,
            training=training,
            device=device,
            stream=stream,
            teacher=sharing_probabilities(self.resolved, train, answers=bool(teacher)),
            callbacks=self.request.callbacks,
            rows=rows,
            chosen=self.chosen,
        )

    def _choose(self, settings: Settings) -> None:
        self.chosen |= settings
        self.resolved = self.resolved.with_settings(settings)

    def _follow(self, suggestion: Suggestion | None) -> None:
        """Its settings, less those that the user gave. A rate for larger batches than theirs is lowered."""
        taken = {*self.given, *(ours for ours, theirs in _SAME_SETTING.items() if theirs in self.given)}
        settings = {key: value for key, value in suggestion.settings.items() if key not in taken} if suggestion else {}
        if suggestion and settings:
            if "learning_rate" in settings and _BATCH in self.given and _BATCH in suggestion.settings:
                share = min(1, self.training[_BATCH] / suggestion.settings[_BATCH])
                settings["learning_rate"] = float(f"{settings['learning_rate'] * math.sqrt(share):.2g}")
            used = " ".join(f"{key}={value}" for key, value in settings.items())
            logger.info(f"{suggestion.reason}, so the run takes {used}.")
            self._choose(settings)

    def _for_few_labels(self, sources: Sources) -> Suggestion | None:
        """To leave the model frozen, or else to tune it by cross-validation."""
        asked = bool(self.request.callbacks or tuning_settings(self.given) or "objective.tune" in self.given)
        all_rows = rows_and_labels(sources.source.table, sources.unlabelled, self.resolved)
        untuned = self.objective.untuned_defaults(self.recipe, all_rows, self.named, asked=asked)
        if not (untuned and untuned.most_mistakes) or self._passes_trial(untuned, untuned.most_mistakes, sources):
            return untuned
        return None if sources.eval_source or needs_held_out_rows(self.recipe) else untuned.otherwise

    def _passes_trial(self, untuned: Suggestion, most_mistakes: float, sources: Sources) -> bool:
        """No row of --eval-data or --test-data has a part in it. The vectors that it reads are cached for the run."""
        trial = copy.copy(self)
        trial.resolved = self.resolved.with_settings(untuned.settings | self.given)
        trial.named = None  # Opening a task changes the model's config.
        rows = all_to_train(dataclasses.replace(sources, eval_source=None, test_source=None), trial.resolved)
        task = trial._open_task(rows, chooses=False)
        train = Examples(rows.train, trial.recipe, task, seed=self.resolved.seed, scoring=False, quiet=True)
        return head_suffices(train, rows.sampled or [], self.resolved.device, most_mistakes)

    def _read(self) -> Sources:
        with downloads_aside():
            sources = read_sources(self.resolved, self.request.data, self.request.eval_data, self.request.test_data)
        self._choose(sources.chosen)
        model = self.recipe.model
        self.named = open_model(model) if self.names_model and not isinstance(model, Scratch) else None
        return sources

    def _divide(self, sources: Sources) -> Division:
        if not self.objective.tunes:
            refuse_idle_without_tuning(self.given, self.recipe)
            return all_to_train(sources, self.resolved)
        if self.objective.cross_validates:
            rows = all_to_train(sources, self.resolved)
            refuse_idle_in_folds(self.given, self.recipe, rows)
            self._choose({"load_best_model_at_end": False, "eval_strategy": "no"})  # It would be on training rows.
            return rows
        rows = divide(sources, self.resolved, self.training, resuming=self.resuming)
        self._choose(rows.chosen)
        return rows

    def _open_task(self, rows: Division, *, chooses: bool) -> Task:
        """For the base model, which the rows may choose."""
        named = self.named or (_open_base(self.resolved, rows.train) if self.names_model else None)
        if chooses:
            own_rows = rows_and_labels(rows.train, None, self.resolved)
            suggestion = self.objective.data_defaults(self.recipe, own_rows, named)
            self._follow(with_fewer_epochs(suggestion, self.recipe, rows, self.teacher))
        spec, objective = named or _open_base(self.resolved, rows.train), self.objective
        objective.model_class(spec)
        spec = dataclasses.replace(spec, reading=self.resolved.reading)
        unlabelled = None if objective.tunes else rows.unlabelled
        spec = objective.update_config(spec, rows_and_labels(rows.train, unlabelled, self.resolved))
        refuse_idle_for_model(self.given, spec)
        return open_task(self.recipe, spec)

    def _check_task(self, task: Task, model: PreTrainedModel) -> None:
        recipe, spec = self.recipe, task.spec
        if task.needs_reference and recipe.data.streaming:
            raise UserError(
                "This recipe runs the base model over all rows first. Use data.limit in place of data.streaming."
            )
        if recipe.pruning and not prunable_weights(model):
            raise UserError(f"{spec.name} has no linear layer in its body to prune. Leave the pruning settings out.")
        if recipe.rejection_sampling and not (
            task.prompter and answer_column(recipe) and self.objective.checks_outputs
        ):
            raise UserError(
                "Rejection sampling is for a model that writes answers, under a constraint or a checker. "
                "Give the recipe's objective a checker, or leave the rejection_sampling settings out."
            )
        if recipe.lora:
            candidates(model, spec.name, recipe.lora)
        check_window(self.resolved, spec)
        self.resolved = dataclasses.replace(self.resolved, recipe=with_teacher_settled(recipe, task))

    def _settle_window(self, rows: Division, task: Task, model: PreTrainedModel) -> Task:
        most = teacher_positions(self.resolved, task.spec, answers=bool(self.teacher))
        if self.resuming or not (window := wider_window(self.resolved, task, rows.train, model, most)):
            return task
        logger.info(f"Some rows are long, so the run takes objective.max_length={window}.")
        self._choose({"objective.max_length": window})
        return open_task(self.recipe, task.spec)

    def _encode(self, rows: Division, task: Task, model: PreTrainedModel) -> Splits:
        """The examples, under the recipe with the defaults that follow their lengths and their number."""
        spec, seed, training = task.spec, self.resolved.seed, self.training
        train = Examples(rows.train, self.recipe, task, seed=seed, scoring=False)
        if remark := task.review(itertools.islice(train.mapped_rows(), REVIEWED_ROWS)):
            logger.info(remark)
        if not self.resuming and (batch := smaller_batch(training, len(train))):
            self._follow(Suggestion({_BATCH: batch}, f"The examples are only {len(train):,}"))
            training = self.training
        if training.get("dataloader_drop_last") and not rows.source.stream and len(train) < global_batch(training):
            raise UserError(f"dataloader_drop_last would drop all {len(train):,} examples. Leave it out.")
        rate = learning_rate(self.resolved, model, train)
        quicker = {} if self.resuming else self.objective.short_run_defaults(spec, rate)
        if quicker and is_short_run(train, model):
            self._follow(Suggestion(quicker, "The text is short"))
        recipe = dataclasses.replace(
            self.recipe,
            objective=train.fitted_objective(),
            training={**self.recipe.training, "learning_rate": self.chosen.get("learning_rate", rate)},
        )
        train.task = task = open_task(recipe, spec)
        tables = filter(None, (rows.validation, rows.scored))
        scored = [Examples(table, recipe, task, seed=seed, scoring=True) for table in tables]
        of_outputs = None if is_sharded(training) else output_metric(scored[0])
        if not self.resuming and (name := metric_to_pick_by(recipe.training, scored[0], of_outputs)):
            self.chosen["metric_for_best_model"] = name
        names = filter(None, [*task.evaluator.names, of_outputs])
        directions = {name: task.evaluator.greater_is_better(name) for name in names}
        best = best_model_settings({**recipe.training, **self.chosen}, directions)
        for examples in (train, *scored):
            examples.recipe = dataclasses.replace(recipe, training={**recipe.training, **best})
        return Splits(train, scored[0], scored[-1], rows.scored_on, rows.mixed, rows.sampled)


def _usable(unlabelled: Table | None, train: Examples, given: Settings) -> Table | None:
    task, pruning = train.task, train.recipe.pruning
    if train.recipe.rejection_sampling or (pruning and pruning.from_dense and answer_column(train.recipe)):
        return unlabelled
    if not unlabelled or (task.fits_head and task.evaluator.has_classes):
        return unlabelled
    if "data.unlabelled" in given and not task.evaluator.has_labels:
        other = " or rejection_sampling.rounds=3" if objective_of(train.recipe).checks_outputs else ""
        raise UserError(f"This recipe learns only from answers. Add a --teacher{other}, or leave --unlabelled out.")
    audit = "" if is_regression(task.spec.config) else " `audit` can say which of the others to label."
    logger.info(f"This run learns from the labelled rows alone.{audit}")
    return None


def _open_base(resolved: ResolvedRecipe, train: Table) -> ModelSpec:
    recipe = resolved.recipe
    if not isinstance(recipe.model, Scratch):
        return open_model(recipe.model)
    if recipe.lora:
        raise UserError("--lora would freeze a model that starts from random weights. Leave it out, or give --model.")

    def texts() -> Iterator[str]:
        return map(objective_of(recipe).corpus_text, preview_rows(train, recipe, resolved.seed))

    return build_scratch(recipe.model, texts, objective_of(recipe).symbols, resolved.seed, resolved.reading)
