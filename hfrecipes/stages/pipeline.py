"""Which stages a run has, and which of a classifier's models it keeps."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hfrecipes import ranks
from hfrecipes.clock import run_clock
from hfrecipes.evaluate.logits import (
    HeldOutLogits,
    LogitScorer,
    as_others_choose,
    cross_fit,
    model_logits,
    on_scale_of,
    primary_stats,
)
from hfrecipes.evaluate.scores import score
from hfrecipes.metrics.folds import folds
from hfrecipes.modeling.hardware import peak_memory_mb
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages.answers import with_rows
from hfrecipes.stages.probe import fit_heads
from hfrecipes.stages.prune import ask_dense, start_from_dense, tune_dense
from hfrecipes.stages.rejection import learn_from_checks
from hfrecipes.stages.state import RunState, StageResult, seconds_since
from hfrecipes.stages.tuning import tune, tune_folds
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import objective_of
from hfrecipes.tasks.vectors import Matrix
from hfrecipes.train.runner import TrainingStats, export, load_for_training

logger = logging.getLogger("hfrecipes")

_CLOCK = "clock.json"

Stage = Callable[[RunState, RunFolder], RunState]
"""A resumed run goes through every stage again. Each finds what it has done in the folder or the cache."""


def stages_of(state: RunState) -> list[Stage]:
    if not objective_of(state.recipe).tunes:
        return [fit_heads, export_head]
    heads: list[Stage] = [fit_heads] if state.task.fits_head else []
    if state.prunes_dense:
        return [*heads, add_answers, tune_dense, ask_dense, add_answers, start_from_dense, tune]
    if state.recipe.rejection_sampling:
        return [add_answers, tune, learn_from_checks]
    return [*heads, add_answers, tune_head if heads and not state.recipe.pruning else tune]


def run_stages(state: RunState, folder: RunFolder) -> RunState:
    """They leave `model/`."""
    for stage in stages_of(state):
        state = stage(state, folder)
    return state


def add_answers(state: RunState, folder: RunFolder) -> RunState:
    """The teacher's answers that pass become training rows. The run is judged on the rows that it was planned with."""
    if not state.lesson:
        return state
    began, answers = time.perf_counter(), state.lesson.answers()
    ranks.on_main(partial(answers.record, folder))
    table = with_rows(state.train.table, answers.rows, state.recipe.data)
    train = Examples(table, state.recipe, state.task, seed=state.train.seed, scoring=False)
    stages = (*state.stages, StageResult("teacher", seconds_since(began)))
    return replace(state, splits=replace(state.splits, train=train), stages=stages, lesson=None, unlabelled=None)


def tune_head(state: RunState, folder: RunFolder) -> RunState:
    if ranks.on_main(partial(_is_out_of_time, state, folder)):
        logger.info("The minutes leave no time to tune, so the frozen model with its head is the run's model.")
        return export_head(state, folder)
    began = time.perf_counter()
    in_folds = None if state.splits.sampled is None else tune_folds(state, folder)
    seconds, state = seconds_since(began), tune(state, folder)
    *heads, tuning = state.stages
    state = replace(state, stages=(*heads, replace(tuning, seconds=round(tuning.seconds + seconds, 1))))
    return keep_best(state, folder, in_folds)


def _is_out_of_time(state: RunState, folder: RunFolder) -> bool:
    """Tuning gains nothing in less time than the heads took. A resumed run finds the decision in its folder."""
    if (minutes := state.training.get("minutes")) and not folder.read_optional(_CLOCK):
        left = 60 * minutes - run_clock().spent - run_clock().judging
        folder.write_json(_CLOCK, {"tunes": left > state.stages[0].seconds})
    return not folder.read_optional(_CLOCK).get("tunes", True)


def export_head(state: RunState, folder: RunFolder) -> RunState:
    """The frozen model with its head."""
    assert state.head
    model = load_for_training(state.train, torch.float32)
    state.head.put_into(model)
    ranks.on_main(partial(export, [model], state.train, folder))
    seconds = round(sum(stage.seconds for stage in state.stages), 1)
    untuned = TrainingStats(0, None, 0, seconds, peak_memory_mb(state.device), "fp32", ranks.world_size())
    return replace(state, stats=state.stats or untuned)


def keep_best(state: RunState, folder: RunFolder, in_folds: Matrix | None) -> RunState:
    """The tuned model stays only if the validation rows find it better than the head that it started from.

    If it has learned those rows, their logits `in_folds` stand for it.
    """
    assert state.logits
    validation = state.splits.validation
    task = state.task_of(folder.model)
    model = state.load(task)
    candidates = [state.logits.validation, model_logits(model, validation) if in_folds is None else in_folds]
    scorer = LogitScorer(model, task)
    best = scorer.chooser(validation, candidates)
    chosen, scored = best(np.ones(len(validation), bool)), None
    if validation is state.scored and len(validation):
        frozen = candidates[0] if state.logits.scored is None else state.logits.scored
        alike = [on_scale_of(candidates[chosen], each, validation) for each in (frozen, candidates[1])]
        scored = as_others_choose(alike, best, list(folds(validation.documents())))
        if in_folds is None and np.array_equal(scored, candidates[chosen]):
            scored = None
    *heads, tuning = state.stages
    if chosen == 0:
        logger.info("Tuning did not beat the frozen model with its head, so that one is the run's model.")
        if validation is state.scored:
            tuned = scorer.score(validation, candidates[1], cross_fit(validation, candidates[1], validation))
        else:
            tuned = score(model, state.scored, "Tuned model")
        tuning = replace(tuning, score=primary_stats(tuned, state.scored).value, kept=False)
        heads = [replace(stage, kept=False) if stage.name == "teacher" else stage for stage in heads]
        state = export_head(state, folder)
    of_export = chosen == 1 and in_folds is None
    return replace(state, stages=(*heads, tuning), logits=HeldOutLogits(candidates[chosen], scored, of_export))
