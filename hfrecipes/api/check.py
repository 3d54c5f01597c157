"""Describes a planned run's data, tries all its stages on a few examples, and estimates the whole."""

import copy
import itertools
import logging
import math
import shutil
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel, TrainerCallback

from hfrecipes.api.lifecycle import choose_folder
from hfrecipes.api.plan import Plan, Planner
from hfrecipes.api.request import RunRequest
from hfrecipes.clock import run_clock, timed_run
from hfrecipes.data.overlap import row_keys
from hfrecipes.data.spec import Row
from hfrecipes.data.split import limit_rows
from hfrecipes.errors import writing_to
from hfrecipes.evaluate.cost import judging_cost
from hfrecipes.evaluate.logits import FOLDS
from hfrecipes.generate.batches import predict_batch
from hfrecipes.generate.engine import TorchEngine
from hfrecipes.generate.options import GenerationOptions
from hfrecipes.generate.predictor import Prediction
from hfrecipes.modeling.hardware import peak_memory_mb, precision_name, total_memory
from hfrecipes.modeling.loading import skeleton
from hfrecipes.modeling.memory import least_memory
from hfrecipes.recipe.settings import Settings
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json
from hfrecipes.stages.graph import MOST_TEXTS
from hfrecipes.stages.pipeline import run_stages
from hfrecipes.stages.prune import DENSE_COST
from hfrecipes.stages.teacher import Cost
from hfrecipes.tasks.dataset import preview_rows
from hfrecipes.tasks.label_texts import input_examples
from hfrecipes.tasks.objective import objective_of
from hfrecipes.train.arguments import UNEVALUATED, global_batch, total_steps
from hfrecipes.train.callbacks import SAVE_EVERY_SECONDS
from hfrecipes.train.distillation import TeacherModel
from hfrecipes.train.pace import keeps_moments, saving_seconds
from hfrecipes.train.runner import Job, train_and_export, with_any_reference

SHOWN = 3
MAPPED = 5
LONGEST_FIELD = 2000
CUTS = 10

logger = logging.getLogger("hfrecipes")

TRAINING_SECONDS = 8.0
TRIED_ROWS = 128


@dataclass(frozen=True)
class Inspection:
    name: str
    model: str
    data: Json
    """As in `metrics.json`."""
    duplicates: int
    """Training rows that repeat an earlier one, or nearly."""
    tokens: dict[str, float]
    remarks: list[str]
    """What the objective has to say, such as the balance of labels."""
    examples: list[Row]
    """The file's first rows, after the mapper."""
    encoded: list[str]
    """The first training examples, with what is scored between ⟦ and ⟧."""
    cuts: list[str]
    """Where the first poems start."""


def inspect_data(plan: Plan) -> Inspection:
    train, recipe, table = plan.train, plan.recipe, plan.source.table
    keys = row_keys([train.table], recipe.data) if len(train) else np.empty(0)
    unlabelled = plan.unlabelled if plan.task.evaluator.has_classes else None
    inputs = input_examples(unlabelled, recipe, plan.task, train.seed) if unlabelled else {}
    lengths = np.array([*train.stats.lengths, *(len(example.input_ids) for example in inputs.values())])
    tokens = {
        "total": train.stats.tokens,
        "median": int(np.median(lengths)),
        "p95": int(np.percentile(lengths, 95, method="higher")),
        "longest": int(lengths.max()),
        "max_length": plan.task.window,
        "unknown_share": train.stats.unknown / (train.stats.tokens or 1),
    }
    first = list(itertools.islice(preview_rows(table, recipe, train.seed), CUTS))
    return Inspection(
        name=table.name,
        model=plan.spec.name,
        data=plan.data_counts(),
        duplicates=len(keys) - len(np.unique(keys)),
        tokens=tokens,
        remarks=plan.task.describe(train.mapped_rows()),
        examples=[_fields(row) for row in first[:MAPPED]],
        encoded=[plan.task.show(train[at]) for at in range(min(SHOWN, len(train)))],
        cuts=[_cut(row) for row in first] if recipe.data.unit == "poem" else [],
    )


def _fields(row: Row) -> Row:
    kept = {name: value for name, value in row.items() if not name.startswith("_")}
    return {name: value[:LONGEST_FIELD] if isinstance(value, str) else value for name, value in kept.items()}


def _cut(row: Row) -> str:
    lines = [line.strip() for line in row.get("lines") or row.get("text", "").splitlines() if line.strip()]
    title = row.get("title") or row.get("tune")
    opening = "".join(lines[:1])[:50]
    titled = f"{title}, " if title else ""
    return f'{row["_place"]}: {titled}{len(lines)} lines from "{opening}"'


@dataclass(frozen=True)
class Estimate:
    steps: int
    seconds: int
    training_seconds: int
    memory_mb: int
    disk_mb: int
    device_mb: int
    least_mb: dict[str, int]
    """By the config alone: to train in full, with `--lora` and with `--qlora`."""


@dataclass(frozen=True)
class Check:
    data: Inspection
    loss: float
    sample: Prediction
    estimate: Estimate
    teacher: Cost | None

    def as_json(self) -> Json:
        sample = {name: getattr(self.sample, name) for name in ("output", "status", "note")}
        sections = {"rehearsal": {"loss": self.loss, **sample}, "estimate": asdict(self.estimate)}
        return asdict(self.data) | sections | (self.teacher.as_json() if self.teacher else {})


class _Stopwatch(TrainerCallback):
    """Stops after a few steps. The passes cost by the token, and the optimizer by the step."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, float, float]] = []
        self.seen = 0
        self.ended = time.perf_counter()
        self.set_up = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: PreTrainedModel, **kwargs: Any) -> None:
        self.set_up, self.ended = time.perf_counter() - self.ended, time.perf_counter()
        self.trained_bytes = sum(4 * weight.numel() for weight in model.parameters() if weight.requires_grad)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.passed = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now, tokens = time.perf_counter(), state.num_input_tokens_seen - self.seen
        self.steps.append((tokens, self.passed - self.ended, now - self.passed))
        self.seen, self.ended = state.num_input_tokens_seen, now
        if len(self.steps) > 1 and sum(passes + update for _, passes, update in self.steps) > TRAINING_SECONDS:
            control.should_training_stop = True

    def seconds(self, steps: int, tokens: float) -> float:
        """The first step also allocates the optimizer's state, so it counts only if it is the only one."""
        timed = self.steps[1:] or self.steps
        seen, passes, updates = (sum(values) for values in zip(*timed, strict=True))
        return passes * tokens / max(seen, 1) + updates * steps / len(timed)


@timed_run()
def check(request: RunRequest) -> Check | Cost:
    """No teacher is asked. Where the run would have only its answers, their cost is all that can be said."""
    target, planner = choose_folder(request).path, Planner(request)
    if planner.lesson:
        return planner.lesson.cost(None)
    plan = planner.plan()
    planning = run_clock().spent
    found = inspect_data(plan)
    with tempfile.TemporaryDirectory(prefix="hfrecipes-", ignore_cleanup_errors=True) as folder, writing_to(folder):
        dry_run = _dry_run if objective_of(plan.recipe).tunes else _dry_run_without_tuning
        estimate, loss, sample = dry_run(plan, RunFolder(Path(folder)), planning)
    free = shutil.disk_usage(next(path for path in target.absolute().parents if path.exists())).free / 2**20
    if estimate.disk_mb > free:
        logger.warning(f"The disk of {target} has only {free:,.0f} MB free. Make room, or choose another --output.")
    return Check(found, loss, sample, estimate, plan.lesson.cost(plan.scored) if plan.lesson else None)


def _dry_run(plan: Plan, folder: RunFolder, planning: float) -> tuple[Estimate, float, Prediction]:
    training, watch = plan.training, _Stopwatch()
    examples = len(plan.train) + (len(plan.lesson.inputs.rows) if plan.lesson else 0)
    steps = total_steps(training, examples)
    settings, train = training | UNEVALUATED | {"disable_tqdm": True, "minutes": None}, copy.copy(plan.train)
    train.recipe = replace(plan.recipe, training=settings)
    # The base costs as much to learn from as the dense model will.
    teacher = plan.teacher or (TeacherModel(plan.task) if plan.prunes_dense else None)
    if plan.teacher_reads_once:
        train = train.with_reference(np.zeros((len(train), plan.spec.config.num_labels)))
    run_clock().expected = 0  # A rehearsal's end is not announced.
    job = Job(with_any_reference(train), plan.splits.validation, settings, teacher=teacher)
    train_and_export(job, folder, None, callbacks=[watch])
    exporting = time.perf_counter() - watch.ended
    began = time.perf_counter()
    model = plan.load(plan.task_of(folder.model))
    loading, cost = time.perf_counter() - began, judging_cost(model, plan.scored, plan.splits.validation)
    by_token = cost.a_token

    epochs = steps / math.ceil(examples / global_batch(training))
    stepping = watch.seconds(steps, epochs * plan.train.stats.tokens * examples / len(plan.train))
    evaluations, saves = (_times(training, kind, steps, epochs) for kind in ("eval", "save"))
    if plan.recipe.training.get("save_strategy") != "no":
        saves = max(saves, math.ceil(stepping / SAVE_EVERY_SECONDS))
    if "eval_strategy" not in plan.recipe.training:
        evaluations = evaluations or min(4, math.ceil(epochs) - 1)
    exported = sum(path.stat().st_size for path in folder.path.rglob("*") if path.is_file())
    weights = watch.trained_bytes if plan.recipe.lora else exported
    checkpoint = weights + 2 * watch.trained_bytes
    with_moments = saves if keeps_moments(training.get("lr_scheduler_type", "linear")) else max(0, saves - 1)
    evaluating = evaluations * by_token * plan.splits.validation.stats.tokens
    during = stepping + evaluating + saving_seconds(saves * weights + with_moments * 2 * watch.trained_bytes)
    if plan.prunes_dense and not plan.base_is_teacher:
        during, exported = during * (1 + DENSE_COST), 2 * exported
    if plan.splits.sampled is not None:  # All folds but one are in each of their models.
        during *= FOLDS
    if plan.task.needs_reference:
        during += by_token * (plan.train.stats.tokens + bool(evaluations) * plan.splits.validation.stats.tokens)
    baselines = by_token * (plan.train.stats.tokens + plan.scored.stats.tokens) if plan.task.evaluator.has_labels else 0
    judging = 2 * loading + cost.of_rows + cost.fixed + baselines
    besides = planning + watch.set_up + exporting + judging
    if besides + during > (budget := 60 * (training.get("minutes") or math.inf)):
        steps, during = math.ceil(steps * max(0, budget - besides) / during), max(0, budget - besides)
    half = precision_name(training) != "fp32"
    least = least_memory(skeleton(plan.task.auto_class, plan.spec), plan.train.stats.longest, half=half)
    estimate = Estimate(
        steps=steps,
        seconds=round(besides + during),
        training_seconds=round(during),
        memory_mb=peak_memory_mb(plan.device),
        device_mb=total_memory(plan.device) // 2**20,
        least_mb={way: size // 2**20 for way, size in least.items()},
        # The newest checkpoint is written before an old one goes.
        disk_mb=math.ceil((exported + min(saves, (training["save_total_limit"] or saves) + 1) * checkpoint) / 2**20),
    )
    return estimate, cost.measured.metrics["loss"], cost.sample


def _dry_run_without_tuning(plan: Plan, folder: RunFolder, planning: float) -> tuple[Estimate, float, Prediction]:
    """All its stages, with only a few of the unlabelled rows. Reading the others is what takes the time."""
    began, few = time.perf_counter(), plan.unlabelled and limit_rows(plan.unlabelled, TRIED_ROWS, 0, whole_groups=False)
    run_stages(replace(plan, unlabelled=few), folder)
    task, rows = plan.task_of(folder.model), list(preview_rows(few or plan.train.table, plan.recipe, 0))[:TRIED_ROWS]
    engine, loaded = TorchEngine(plan.load(task, announce=True), task.spec), time.perf_counter()
    sample = predict_batch(task, engine, rows, GenerationOptions())[0][0]
    to_read = len(plan.train) + min(len(plan.unlabelled.rows) if plan.unlabelled else 0, MOST_TEXTS)
    seconds = loaded - began + (time.perf_counter() - loaded) / len(rows) * to_read
    estimate = Estimate(
        steps=0,
        seconds=round(planning + seconds),
        training_seconds=round(seconds),
        memory_mb=peak_memory_mb(plan.device),
        device_mb=total_memory(plan.device) // 2**20,
        least_mb={},
        disk_mb=math.ceil(sum(path.stat().st_size for path in folder.model.iterdir()) / 2**20),
    )
    return estimate, math.nan, sample


def _times(training: Settings, kind: str, steps: int, epochs: float) -> int:
    """How often the run evaluates, or saves."""
    if training[f"{kind}_strategy"] == "steps":
        interval = training.get(f"{kind}_steps") or (training["logging_steps"] if kind == "eval" else 500)
        return math.ceil(steps / interval if interval >= 1 else 1 / interval)
    return math.ceil(epochs) if training[f"{kind}_strategy"] != "no" else 0
