"""Which stages a run has, and the two that most have: tuning, and keeping the best model."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hfrecipes import ranks
from hfrecipes.clock import run_clock
from hfrecipes.compute.linear import speed_up_inference
from hfrecipes.evaluate.logits import HeldOutLogits, LogitScorer, as_others_choose, model_logits, primary_stats
from hfrecipes.evaluate.scores import score
from hfrecipes.metrics.folds import folds
from hfrecipes.modeling.hardware import peak_memory_mb
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages.answers import with_rows
from hfrecipes.stages.probe import fit_heads
from hfrecipes.stages.prune import ask_dense, start_from_dense, tune_dense
from hfrecipes.stages.rejection import INPUTS_A_ROUND, learn_from_checks
from hfrecipes.stages.state import RunState, StageResult, seconds_since
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import objective_of
from hfrecipes.train.runner import Job, TrainingStats, export, load_for_training, train_and_export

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


def tune(state: RunState, folder: RunFolder) -> RunState:
    job = Job(_taught(state), state.splits.validation, state.training, state.stream, state.teacher, state.head)
    if rejection := state.recipe.rejection_sampling:  # Writing for an input costs about two steps on a row.
        job = replace(job, later_training=2 * rejection.rounds * min(1, INPUTS_A_ROUND / len(state.train)))
    stats = train_and_export(job, folder, state.checkpoint, callbacks=state.callbacks)
    stages = (*state.stages, StageResult("tuning", stats.seconds))
    return replace(state, stats=stats, stages=stages)


def tune_head(state: RunState, folder: RunFolder) -> RunState:
    if ranks.on_main(partial(_is_out_of_time, state, folder)):
        logger.info("The minutes leave no time to tune, so the frozen model with its head is the run's model.")
        return export_head(state, folder)
    return keep_best(tune(state, folder), folder)


def _is_out_of_time(state: RunState, folder: RunFolder) -> bool:
    """Tuning gains nothing in less time than the heads took. A resumed run finds the decision in its folder."""
    if (minutes := state.training.get("minutes")) and not folder.read_optional(_CLOCK):
        left = 60 * minutes - run_clock().spent - run_clock().judging
        folder.write_json(_CLOCK, {"tunes": left > state.stages[0].seconds})
    return not folder.read_optional(_CLOCK).get("tunes", True)


def _taught(state: RunState) -> Examples:
    """The training examples. With the teacher's logits, if it reads them once."""
    if not (state.teacher and state.teacher_reads_once):
        return state.train
    teacher = state.teacher.load(state.spec, torch.float32, state.device)
    speed_up_inference(teacher)
    return state.train.with_reference(model_logits(teacher, state.train))


def export_head(state: RunState, folder: RunFolder) -> RunState:
    """The frozen model with its head."""
    assert state.head
    model = load_for_training(state.train, torch.float32)
    state.head.put_into(model)
    ranks.on_main(partial(export, [model], state.train, folder))
    seconds = round(sum(stage.seconds for stage in state.stages), 1)
    untuned = TrainingStats(0, None, 0, seconds, peak_memory_mb(state.device), "fp32", ranks.world_size())
    return replace(state, stats=state.stats or untuned)


def keep_best(state: RunState, folder: RunFolder) -> RunState:
    """The tuned model stays only if the validation rows find it better than the head that it started from."""
    assert state.logits
    validation = state.splits.validation
    task = state.task_of(folder.model)
    model = state.load(task)
    candidates = [state.logits.validation, model_logits(model, validation)]
    best = LogitScorer(model, task).chooser(validation, candidates)
    chosen, scored = best(np.ones(len(validation), bool)), None
    if validation is state.scored:
        scored = as_others_choose(candidates, best, list(folds(validation.documents())))
        if np.array_equal(scored, candidates[chosen]):
            scored = None
    *heads, tuning = state.stages
    if chosen == 0:
        logger.info("Tuning did not beat the frozen model with its head, so that one is the run's model.")
        tuned = score(model, state.scored, "Tuned model")
        tuning = replace(tuning, score=primary_stats(tuned, state.scored).value, kept=False)
        heads = [replace(stage, kept=False) if stage.name == "teacher" else stage for stage in heads]
        state = export_head(state, folder)
    return replace(state, stages=(*heads, tuning), logits=HeldOutLogits(candidates[chosen], scored, chosen == 1))
