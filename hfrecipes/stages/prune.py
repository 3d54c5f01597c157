"""The dense model of a pruned run: tuned first, then the start, the teacher and the measure of the pruned one."""

import json
import logging
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from hfrecipes import ranks
from hfrecipes.evaluate.scores import Score, score, with_baseline
from hfrecipes.evaluate.speed import speedup
from hfrecipes.generate.batches import Generator
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.modeling.export import export_model
from hfrecipes.modeling.loading import stored_dtype
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, folder_written_aside
from hfrecipes.stages.answers import Lesson
from hfrecipes.stages.state import RunState, StageResult, seconds_since
from hfrecipes.stages.teacher import LocalTeacher, Teacher
from hfrecipes.tasks.base import Task
from hfrecipes.train.distillation import TeacherModel
from hfrecipes.train.pruning import shrink
from hfrecipes.train.runner import Job, train_aside

logger = logging.getLogger("hfrecipes")

DENSE_COST = 0.75
"""A step with no teacher, in steps with one of the model's own size."""
_KEPT_LAYERS = "kept_layers.json"


def tune_dense(state: RunState, folder: RunFolder) -> RunState:
    began, dense = time.perf_counter(), folder.dense
    if state.base_is_teacher:
        return state
    if not ranks.on_main(dense.model.is_dir):
        logger.info("Tuning the dense model first. The pruned one starts from it.")
        dense.path.mkdir(exist_ok=True)
        recipe = replace(state.recipe, pruning=None)
        train, validation = (each.under(recipe, state.task) for each in (state.train, state.splits.validation))
        job = Job(train, validation, state.training, None, state.teacher, state.head, later_training=1 / DENSE_COST)
        train_aside(job, dense)
    return replace(state, stages=(*state.stages, StageResult("dense", seconds_since(began))))


def ask_dense(state: RunState, folder: RunFolder) -> RunState:
    """The dense model is to answer the unlabelled rows that no teacher has."""
    if not state.unlabelled:
        return state
    task = _dense_task(state, folder)
    generator = Generator(state.recipe, task.spec, task, lambda: TorchEngine(state.load(task), task.spec))
    teacher = Teacher(LocalTeacher(generator), state.recipe.teacher.max_rows if state.recipe.teacher else None)
    return replace(state, lesson=Lesson.of(teacher, state.unlabelled, state.splits))


def start_from_dense(state: RunState, folder: RunFolder) -> RunState:
    """For a speedup, whole parts of it are removed first."""
    dense = start = _dense_task(state, folder)
    depth = getattr(dense.spec.config, "num_hidden_layers", 0)
    layers = list(range(depth))
    if state.recipe.pruning and (wanted := state.recipe.pruning.speedup):
        cut = folder.dense.path / "cut"
        ranks.on_main(partial(_cut, state, dense, wanted, cut))
        start, kept = state.task_of(cut), json.loads((cut / _KEPT_LAYERS).read_bytes())
        layers = [following - 1 for following in [*kept[1:], depth]]  # Each stands in for those that went after it.
    teacher = TeacherModel(dense, layers=layers) if state.base_is_teacher or not state.teacher else state.teacher
    train, validation = (each.under(state.recipe, start) for each in (state.train, state.splits.validation))
    return replace(state, splits=replace(state.splits, train=train, validation=validation), teacher=teacher, head=None)


def beside_dense(plan: RunState, folder: RunFolder, base: Score, pruned: Task) -> tuple[Score, Json]:
    """The base's score with the dense model's among its baselines, and both models' sizes and speeds."""
    task = _dense_task(plan, folder)
    base = with_baseline(base, "dense", score(plan.load(task), plan.scored, "Dense model"), plan.task)
    own, its = (each.load(torch.float32).to(plan.device) for each in (pruned, task))
    size = {"weights": own.num_parameters(), "dense_weights": its.num_parameters()}
    size["nonzero"] = sum(int(weight.count_nonzero()) for weight in own.parameters())
    if plan.recipe.pruning and plan.recipe.pruning.speedup:
        size["speedup"] = asdict(speedup(own, its, plan.scored))
    return base, size


def _dense_task(state: RunState, folder: RunFolder) -> Task:
    return state.task if state.base_is_teacher else state.task_of(folder.dense.model)


def _cut(state: RunState, dense: Task, wanted: float, target: Path) -> None:
    """It rests on timings, so it is stored and never repeated."""
    if target.is_dir():
        return
    smaller, layers = shrink(dense.load(torch.float32).to(state.device), state.train, wanted)
    target.parent.mkdir(exist_ok=True)
    with folder_written_aside(target) as aside:
        export_model(smaller, dense.spec, stored_dtype(dense.spec), aside)
        (aside / _KEPT_LAYERS).write_text(json.dumps(layers), encoding="utf-8")
