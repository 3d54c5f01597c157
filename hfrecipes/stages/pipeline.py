"""Which stages a run has, and the two that most have: tuning, and keeping the best model."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hfrecipes import ranks
from hfrecipes.evaluate.logits import HeldOutLogits, LogitScorer, as_others_choose, model_logits, primary_stats
from hfrecipes.evaluate.scores import score
from hfrecipes.metrics.folds import folds
from hfrecipes.modeling.hardware import peak_memory_mb
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages.probe import fit_heads
from hfrecipes.stages.prune import start_from_dense, tune_dense
from hfrecipes.stages.state import RunState, StageResult
from hfrecipes.tasks.base import load_for_use
from hfrecipes.tasks.objective import objective_of
from hfrecipes.train.runner import Job, TrainingStats, export, train_and_export

logger = logging.getLogger("hfrecipes")

Stage = Callable[[RunState, RunFolder], RunState]
"""A resumed run goes through every stage again. Each finds what it has done in the folder or the cache."""


def stages_of(state: RunState) -> list[Stage]:
    if not objective_of(state.recipe).tunes:
        return [fit_heads, export_head]
    heads: list[Stage] = [fit_heads] if state.task.loader.fits_head else []
    if state.prunes_dense:
        return [*heads, tune_dense, start_from_dense, tune]
    return [*heads, tune, keep_best] if heads and not state.recipe.pruning else [*heads, tune]


def run_stages(state: RunState, folder: RunFolder) -> RunState:
    """They leave `model/`."""
    for stage in stages_of(state):
        state = stage(state, folder)
    return state


def tune(state: RunState, folder: RunFolder) -> RunState:
    job = Job(state.train, state.splits.validation, state.training, state.stream, state.teacher, state.head)
    stats = train_and_export(job, folder, state.checkpoint, callbacks=state.callbacks)
    stages = (*state.stages, StageResult("tuning", stats.seconds))
    return replace(state, stats=stats, stages=stages)


def export_head(state: RunState, folder: RunFolder) -> RunState:
    """The frozen model with its head."""
    assert state.head
    model = state.task.loader.load(torch.float32)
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
    model = load_for_use(task, state.device, announce=False)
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
        state = export_head(state, folder)
    return replace(state, stages=(*heads, tuning), logits=HeldOutLogits(candidates[chosen], scored))
