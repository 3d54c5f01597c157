"""Tunes the model. A classifier with few rows is also tuned without each fold of them, to be scored on it."""

import logging
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from hfrecipes import ranks
from hfrecipes.compute.linear import speed_up_inference
from hfrecipes.data.split import select
from hfrecipes.evaluate.logits import AllExamples, Numbers, model_logits
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages.probe import fit_head
from hfrecipes.stages.rejection import INPUTS_A_ROUND
from hfrecipes.stages.state import RunState, StageResult
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.vectors import Matrix
from hfrecipes.train.arguments import is_sharded
from hfrecipes.train.runner import Job, train_and_export, train_aside

logger = logging.getLogger("hfrecipes")

MOST_TO_REFIT, MOST_A_LABEL_TO_REFIT = 2000, 200
"""With more rows, the steps are enough to bring the softened head up to the tuned model."""


def tune(state: RunState, folder: RunFolder) -> RunState:
    job = Job(_taught(state), state.splits.validation, state.training, state.stream, state.teacher, state.head)
    if rejection := state.recipe.rejection_sampling:  # Writing for an input costs about two steps on a row.
        job = replace(job, later_training=2 * rejection.rounds * min(1, INPUTS_A_ROUND / len(state.train)))
    stats = train_and_export(_with_refit(job, state), folder, state.checkpoint, callbacks=state.callbacks)
    stages = (*state.stages, StageResult("tuning", stats.seconds))
    return replace(state, stats=stats, stages=stages)


def _taught(state: RunState) -> Examples:
    """The training examples. With the teacher's logits, if it reads them once."""
    if not (state.teacher and state.teacher_reads_once):
        return state.train
    teacher = state.teacher.load(state.spec, torch.float32, state.device)
    speed_up_inference(teacher)
    return state.train.with_reference(model_logits(teacher, state.train))


def refits(state: RunState) -> bool:
    """Whether the head is fitted again after tuning. That would undo what a teacher or the user's loss taught it."""
    recipe, width = state.recipe, state.spec.config.num_labels
    if not state.task.fits_head or recipe.teacher or recipe.objective.loss or recipe.pruning:
        return False
    if state.stream or is_sharded(state.training):
        return False
    if len(state.train) <= min(MOST_TO_REFIT, MOST_A_LABEL_TO_REFIT * width):
        return True
    labels = np.array([example.label for example in state.train])
    with_rows = labels.any(0).sum() if labels.ndim == 2 else len(np.unique(labels))
    return bool(with_rows < width)  # The steps unlearn a label that has only its name.


def _with_refit(job: Job, state: RunState) -> Job:
    if not refits(state):
        return job
    return replace(job, refit=partial(fit_head, train=job.train, with_names=state.learns_names))


def tune_folds(state: RunState, folder: RunFolder) -> Matrix:
    """The validation rows' logits, each from a model that was tuned without that row's fold."""
    rows, train = AllExamples(state.splits), state.train
    frozen, folds_done = state.load(state.task), 0
    logger.info(f"Tuning {len(rows.folds)} times without a part of the rows, to score that part, and then on all.")

    def only(numbers: Numbers, *, scoring: bool) -> Examples:
        table = select(train.table, np.array(train.row_numbers())[numbers])
        return Examples(table, state.recipe, state.task, seed=train.seed, scoring=scoring, quiet=True)

    def predict(known: Numbers, asked: Numbers) -> Matrix:
        nonlocal folds_done
        folds_done += 1
        own, held_out, aside = only(known, scoring=False), only(asked, scoring=True), folder.fold(folds_done)
        head = fit_head(frozen, own, with_names=state.learns_names)
        later = len(rows.folds) - folds_done + len(train) / len(own)
        aside.path.mkdir(exist_ok=True)
        train_aside(_with_refit(Job(own, held_out, state.training, head=head, later_training=later), state), aside)
        logits = model_logits(state.load(state.task_of(aside.model)), held_out)
        ranks.on_main(partial(shutil.rmtree, aside.path, ignore_errors=True))
        return logits

    return rows.logits(predict, rows.validation, state.spec.config.num_labels)[rows.validation]
