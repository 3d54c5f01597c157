"""The dense model of a pruned run: tuned first, then the start, the teacher and the measure of the pruned one."""

import dataclasses
import json
import logging
import shutil
from functools import partial
from pathlib import Path

import torch

from hfrecipes import ranks
from hfrecipes.api.plan import Plan
from hfrecipes.api.request import load_for_use
from hfrecipes.evaluate.scores import Score, score, with_baseline
from hfrecipes.evaluate.speed import speedup
from hfrecipes.modeling.export import export_model
from hfrecipes.modeling.loading import stored_dtype
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, folder_written_aside
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.objective import open_task
from hfrecipes.train.distillation import TeacherModel
from hfrecipes.train.pruning import shrink
from hfrecipes.train.runner import Job, train_and_export

logger = logging.getLogger("hfrecipes")

_KEPT_LAYERS = "kept_layers.json"


def pruning_job(plan: Plan, folder: RunFolder) -> Job:
    """Does what is still missing of the stages before it. Each leaves a folder, by which a resumed run skips it."""
    if not (plan.base_is_teacher or ranks.on_main(folder.dense.model.is_dir)):
        _tune_dense(plan, folder.dense)
    dense = start = _dense_task(plan, folder)
    depth = getattr(dense.spec.config, "num_hidden_layers", 0)
    layers = list(range(depth))
    if plan.recipe.pruning and (wanted := plan.recipe.pruning.speedup):
        cut = folder.dense.path / "cut"
        ranks.on_main(partial(_cut, plan, dense, wanted, cut))
        start, kept = _task(plan, cut), json.loads((cut / _KEPT_LAYERS).read_bytes())
        layers = [following - 1 for following in [*kept[1:], depth]]  # Each stands in for those that went after it.
    teaching = TeacherModel(dense, layers=layers) if plan.base_is_teacher or not plan.teaching else plan.teaching
    train, validation = (each.under(plan.recipe, start) for each in (plan.train, plan.splits.validation))
    return Job(train, validation, plan.training, teaching=teaching)


def beside_dense(plan: Plan, folder: RunFolder, base: Score, pruned: Task) -> tuple[Score, Json]:
    """The base's score with the dense model's among its baselines, and both models' sizes and speeds."""
    task = _dense_task(plan, folder)
    base = with_baseline(base, "dense", score(load_for_use(task, plan.device), plan.scored, "Dense model"), plan.task)
    own, its = (each.loader.load(torch.float32).to(plan.device) for each in (pruned, task))
    size = {"weights": own.num_parameters(), "dense_weights": its.num_parameters()}
    size["nonzero"] = sum(int(weight.count_nonzero()) for weight in own.parameters())
    if plan.recipe.pruning and plan.recipe.pruning.speedup:
        size["speedup"] = dataclasses.asdict(speedup(own, its, plan.scored))
    return base, size


def _task(plan: Plan, model: Path) -> Task:
    return open_task(plan.recipe, open_model(Pretrained(str(model), trust_remote_code=plan.spec.trust_remote_code)))


def _dense_task(plan: Plan, folder: RunFolder) -> Task:
    return plan.task if plan.base_is_teacher else _task(plan, folder.dense.model)


def _tune_dense(plan: Plan, folder: RunFolder) -> None:
    logger.info("Tuning the dense model first. The pruned one starts from it.")
    folder.path.mkdir(exist_ok=True)
    checkpoint = ranks.on_main(lambda: next(folder.checkpoints.whole(), None))
    ranks.on_main(partial(folder.cut_log, checkpoint.step if checkpoint else 0))
    recipe = dataclasses.replace(plan.recipe, pruning=None)
    train, validation = (each.under(recipe, plan.task) for each in (plan.train, plan.splits.validation))
    train_and_export(Job(train, validation, plan.training, teaching=plan.teaching), folder, checkpoint)
    ranks.on_main(partial(shutil.rmtree, folder.checkpoints.path, ignore_errors=True))


def _cut(plan: Plan, dense: Task, wanted: float, target: Path) -> None:
    """It rests on timings, so it is stored and never repeated."""
    if target.is_dir():
        return
    smaller, layers = shrink(dense.loader.load(torch.float32).to(plan.device), plan.train, wanted)
    target.parent.mkdir(exist_ok=True)
    with folder_written_aside(target) as aside:
        export_model(smaller, dense.spec, stored_dtype(dense.spec), aside)
        (aside / _KEPT_LAYERS).write_text(json.dumps(layers), encoding="utf-8")
