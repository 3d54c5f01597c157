"""Rejection sampling: the tuned model learns from its own outputs that pass the recipe's checks."""

import itertools
import logging
import math
import random
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hfrecipes import ranks
from hfrecipes.data.spec import Row
from hfrecipes.data.split import limit_rows, select
from hfrecipes.data.table import Table
from hfrecipes.evaluate.bootstrap import compare_stats
from hfrecipes.evaluate.logits import primary_stats
from hfrecipes.evaluate.scores import predict_all, score
from hfrecipes.generate.checker import Checker
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.predictor import Prediction
from hfrecipes.metrics.stats import MetricStats
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, folder_written_aside
from hfrecipes.stages.answers import answered_row, mapped, new_inputs, questions_of, with_rows
from hfrecipes.stages.state import RunState, StageResult, seconds_since
from hfrecipes.tasks.answers import AnswerForm, Rejected, answer_form
from hfrecipes.tasks.dataset import Examples
from hfrecipes.train.arguments import UNEVALUATED, global_batch
from hfrecipes.train.runner import Job, train_aside

logger = logging.getLogger("hfrecipes")

STAGE = "rejection_sampling"
INPUTS_A_ROUND = 2000
INPUTS_TO_JUDGE = 300
MANY_ROWS, _SHARE_OF_RATE = 5000, 0.1
"""After so many, the full rate unsettles the model. After few, or for a user's checker, a lower one teaches nothing."""
_ROWS = "rows.jsonl"


@dataclass(frozen=True)
class _Judged:
    pass_rate: float
    """Of free decoding."""
    primary: MetricStats


def learn_from_checks(state: RunState, folder: RunFolder) -> RunState:
    """A round is kept if more of the free outputs pass, and the primary metric is not clearly below tuning's."""
    assert state.recipe.rejection_sampling and state.stats
    began, form = time.perf_counter(), answer_form(state.recipe, state.spec)
    to_judge, to_sample = _inputs(state, form)
    best = tuned = _judge(state, folder, form, to_judge)
    learned, rounds = list[Row](), list[Json]()
    for number in range(state.recipe.rejection_sampling.rounds):
        if best.pass_rate == 1:
            break
        # A resumed run may have been tuned for longer.
        its = RunFolder(folder.rounds / f"{number + 1}-after-{state.stats.steps}")
        if not ranks.on_main((its.path / _ROWS).exists):
            first, count = number * INPUTS_A_ROUND, min(INPUTS_A_ROUND, len(to_sample))
            inputs = list(itertools.islice(itertools.cycle(to_sample), first, first + count))
            its.path.mkdir(parents=True, exist_ok=True)
            ranks.on_main(partial(its.write_lines, _ROWS, _passing_rows(state, folder, form, inputs, number)))
        if not (rows := its.read_lines(_ROWS)):
            logger.warning("Rejection sampling found no new output that passes, so it has nothing to learn.")
            break
        learned += rows
        if not ranks.on_main(its.model.is_dir):
            _train(state, folder, its, learned, number)
        found = _judge(state, its, form, to_judge)
        holds = compare_stats(tuned.primary, found.primary, state.train.seed).result != "worse"
        kept = holds and found.pass_rate > best.pass_rate
        rounds.append({"rows": len(rows), "pass_rate": found.pass_rate, "score": found.primary.value, "kept": kept})
        outcome = "It is kept" if kept else f"It is dropped{'' if holds else f', since {found.primary.metric} fell'}"
        logger.info(f"Round {number + 1}: {found.pass_rate:.0%} pass freely, against {best.pass_rate:.0%}. {outcome}.")
        if not kept:
            break
        best = found
        ranks.on_main(partial(_adopt, its, folder))
    section = {"inputs": len(to_judge), "pass_rate": tuned.pass_rate, "score": tuned.primary.value, "rounds": rounds}
    stage = StageResult(STAGE, seconds_since(began), kept=best is not tuned)
    return replace(state, stages=(*state.stages, stage), sections=state.sections | {STAGE: section})


def _inputs(state: RunState, form: AnswerForm) -> tuple[list[Row], list[Row]]:
    """Those that give the pass rate, and those to learn from. No scored row is among either."""
    splits, data, seed = state.splits, state.recipe.data, state.train.seed
    table = questions_of(state.train.table, data)
    if state.unlabelled:
        table = new_inputs(state.unlabelled, state.train.table, [splits.validation.table, splits.scored.table], data)
    most = INPUTS_TO_JUDGE + INPUTS_A_ROUND * getattr(state.recipe.rejection_sampling, "rounds", 1)
    own, others = (
        list({form.question(row) or row["_group"]: row for row in mapped(each, form, seed)}.values())
        for each in (questions_of(splits.validation.table, data), limit_rows(table, 4 * most, seed, whole_groups=False))
    )
    random.Random(seed).shuffle(others)
    spared = min(max(0, INPUTS_TO_JUDGE - len(own)), len(others) // 5) if state.unlabelled else 0
    return own + others[:spared], others[spared:]


def _engine(state: RunState, folder: RunFolder) -> TorchEngine:
    task = state.task_of(folder.model)
    return TorchEngine(state.load(task), task.spec)


def _judge(state: RunState, folder: RunFolder, form: AnswerForm, inputs: Sequence[Row]) -> _Judged:
    engine, validation = _engine(state, folder), state.splits.validation
    outputs = predict_all(engine, validation, inputs, "Pass rate", free=True)
    pass_rate = float(np.mean([bool(_as_row(form, *pair)) for pair in zip(inputs, outputs, strict=True)]))
    return _Judged(pass_rate, primary_stats(score(engine.model, validation, "Validation"), validation))


def _passing_rows(
    state: RunState, folder: RunFolder, form: AnswerForm, inputs: Sequence[Row], number: int
) -> list[Row]:
    """A search mends the free output, and only where it had to is there something to learn.

    A checker's samples are less likely than the free output, so those that passed freely are learned beside them.
    """
    outputs = predict_all(_engine(state, folder), state.train, inputs, f"Round {number + 1}, outputs")
    pairs = zip(inputs, outputs, strict=True)
    wanted = (pair for pair in pairs if state.recipe.objective.checker or not _as_row(form, pair[0], pair[1].free))
    return list(filter(None, itertools.starmap(partial(_as_row, form), wanted)))


def _as_row(form: AnswerForm, row: Row, prediction: Prediction | None) -> Row | None:
    with suppress(Rejected):
        if prediction and prediction.status == "ok":
            return answered_row(form, row, prediction.output)
    return None


def _train(state: RunState, folder: RunFolder, its: RunFolder, learned: Sequence[Row], number: int) -> None:
    """With as many of the user's rows, so that the model keeps their style."""
    recipe, seed = state.recipe, state.train.seed + number + 1
    table = with_rows(limit_rows(_own_rows(state), len(learned), seed, whole_groups=False), learned, recipe.data)
    task, adapter = (state.task, folder.adapter) if recipe.lora else (state.task_of(folder.model), None)
    train = Examples(table, recipe, task, seed=seed, scoring=False, quiet=True)
    training = state.training | UNEVALUATED
    if len(state.train) >= MANY_ROWS and not recipe.objective.checker:
        training["learning_rate"] *= _SHARE_OF_RATE
    if (steps := training.get("max_steps", -1)) > 0:  # Those were for all rows, and a round has far fewer.
        epochs = steps / math.ceil(len(state.train) / global_batch(training))
        training |= {"max_steps": -1, "num_train_epochs": max(1, epochs)}
    job = Job(train, state.splits.validation, training, adapter=adapter)
    train_aside(job, its)


def _own_rows(state: RunState) -> Table:
    """Less those that the user's checker refuses, which would teach the opposite."""
    kept, checker = np.array(state.train.stats.kept), state.recipe.objective.checker
    if checker:
        fault, cases_of = Checker(checker).fault, state.task.evaluator.cases
        by_row = (cases_of([row]) for row in state.train.mapped_rows())
        kept = kept[[not any(fault(case.references[0], case.for_metrics) for case in own) for own in by_row]]
    return select(state.train.table, kept)


def _adopt(its: RunFolder, folder: RunFolder) -> None:
    for source in (its.adapter, its.model):
        if source.is_dir():
            with folder_written_aside(folder.path / source.name) as aside:
                shutil.copytree(source, aside, dirs_exist_ok=True)
    folder.note_export()


def drop_round_models(folder: RunFolder) -> None:
    """Once the run is judged. Each round's rows stay, to be read."""
    for path in folder.rounds.glob("*/*/"):
        shutil.rmtree(path, ignore_errors=True)
