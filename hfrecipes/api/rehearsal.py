"""Takes a planned run through all its stages on a few examples, and scales their cost up to the whole."""

import copy
import logging
import math
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from transformers import TrainerCallback

from hfrecipes.api.folders import choose_folder
from hfrecipes.api.inspection import inspect_data
from hfrecipes.api.plan import Plan, make_plan
from hfrecipes.api.request import RunRequest
from hfrecipes.api.scores import measure
from hfrecipes.api.subject import load_for_use
from hfrecipes.data.spec import Row
from hfrecipes.generation.batches import predict_in_batches
from hfrecipes.models.hardware import peak_memory_mb
from hfrecipes.models.opening import open_model
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives.base import Evaluation, Prediction
from hfrecipes.objectives.options import GenerationOptions
from hfrecipes.recipe.spec import Pretrained
from hfrecipes.runfolder import RunFolder
from hfrecipes.training.runner import Job, train_and_export
from hfrecipes.training.schedule import global_batch, total_steps
from hfrecipes.training.timetable import SAVE_EVERY_SECONDS

logger = logging.getLogger("hfrecipes")

TRAINING_SECONDS = 8.0
SCORED_TOKENS = 1500
WRITTEN_TOKENS = 6
CONSTRAINED_COST = 1.6
"""Writing under a constraint, in units of free writing. The searches' benchmarks give 1.1 to 2.5."""


@dataclass(frozen=True)
class Estimate:
    steps: int
    seconds: int
    training_seconds: int
    memory_mb: int
    disk_mb: int


class _Stopwatch(TrainerCallback):
    """Stops after a few steps. The passes cost by the token, and the optimizer by the step."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, float, float]] = []
        self.seen = 0
        self.ended = time.perf_counter()
        self.set_up = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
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


class _Timer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - began


def check(request: RunRequest) -> dict[str, Any]:
    """What `hfrecipes check --json` prints."""
    target = choose_folder(request.output, request.file.name, resume=False).path
    plan = make_plan(request.subject(), request.data, request.eval_data, request.test_data)
    planning = time.time() - psutil.Process().create_time()
    found = asdict(inspect_data(plan))
    with tempfile.TemporaryDirectory(prefix="hfrecipes-", ignore_cleanup_errors=True) as folder:
        estimate, loss, sample = _rehearse(plan, RunFolder(Path(folder)), min(planning, 600))
    free = shutil.disk_usage(next(path for path in target.absolute().parents if path.exists())).free / 2**20
    if estimate.disk_mb > free:
        logger.warning(f"The disk of {target} has only {free:,.0f} MB free. Make room, or choose another --output.")
    return found | {"rehearsal": {"loss": loss, **asdict(sample)}, "estimate": asdict(estimate)}


def _rehearse(plan: Plan, folder: RunFolder, planning: float) -> tuple[Estimate, float, Prediction]:
    training, watch, timed = plan.training, _Stopwatch(), _Timer()
    steps = total_steps(training, len(plan.train))
    quiet = {"save_strategy": "no", "eval_strategy": "no", "load_best_model_at_end": False, "eval_on_start": False}
    quiet |= {"early_stopping_patience": None}
    settings, train = training | quiet | {"report_to": "none", "disable_tqdm": True}, copy.copy(plan.train)
    train.recipe = replace(plan.recipe, training=settings)
    train_and_export(Job(train, plan.validation, settings), folder, None, callbacks=[watch])
    exporting = time.perf_counter() - watch.ended
    with timed("load"):
        spec = open_model(Pretrained(str(folder.model), trust_remote_code=plan.spec.trust_remote_code))
        model = load_for_use(plan.recipe, spec, plan.device, announce=False)
    few = _first_few(plan)
    with timed("score"):
        measured = measure(model, plan.scored, "", only=few)
    by_token = timed.seconds["score"] / sum(plan.scored.tally.lengths[:few])
    totals = {name: float(values.sum()) for name, values in measured.sums.items()}
    writing, sample = _writing_seconds(plan, model, spec, totals)

    epochs = steps / math.ceil(len(plan.train) / global_batch(training))
    stepping = watch.seconds(steps, epochs * plan.train.tally.tokens)
    evaluations, saves = (_times(training, kind, steps, epochs) for kind in ("eval", "save"))
    if plan.recipe.training.get("save_strategy") != "no":
        saves = max(saves, math.ceil(stepping / SAVE_EVERY_SECONDS))
    if "eval_strategy" not in plan.recipe.training:
        evaluations = evaluations or min(4, math.ceil(epochs) - 1)
    exported = sum(path.stat().st_size for path in folder.path.rglob("*") if path.is_file())
    checkpoint = 2 * watch.trained_bytes + (watch.trained_bytes if plan.recipe.lora else exported)
    during = stepping + evaluations * by_token * plan.validation.tally.tokens + saves * checkpoint / 5e8
    scoring = timed.seconds["load"] + by_token * plan.scored.tally.tokens
    estimate = Estimate(
        steps=steps,
        seconds=round(planning + watch.set_up + during + exporting + 2 * scoring + writing),
        training_seconds=round(during),
        memory_mb=peak_memory_mb(plan.device),
        # The newest checkpoint is written before an old one goes.
        disk_mb=math.ceil((exported + min(saves, (training["save_total_limit"] or saves) + 1) * checkpoint) / 2**20),
    )
    return estimate, measured.metrics["loss"], sample


def _first_few(plan: Plan) -> int:
    tokens = 0
    for count, length in enumerate(plan.scored.tally.lengths, 1):
        if (tokens := tokens + length) >= SCORED_TOKENS:
            return count
    return len(plan.scored)


def _times(training: dict[str, Any], kind: str, steps: int, epochs: float) -> int:
    """How often the run evaluates, or saves."""
    if training[f"{kind}_strategy"] == "steps":
        interval = training.get(f"{kind}_steps") or (training["logging_steps"] if kind == "eval" else 500)
        return math.ceil(steps / interval if interval >= 1 else 1 / interval)
    return math.ceil(epochs) if training[f"{kind}_strategy"] != "no" else 0


def _writing_seconds(plan: Plan, model: Any, spec: ModelSpec, totals: dict[str, float]) -> tuple[float, Prediction]:
    """The time that both models' metrics and the samples take to write, from a few tokens of one batch."""
    objective, size = plan.recipe.objective, plan.training["per_device_eval_batch_size"]
    asked: list[tuple[Sequence[Row], bool]] = []

    def note(rows: Sequence[Row], free: bool) -> list[Prediction]:
        asked.append((rows, free))
        return [Prediction("")] * len(rows)

    began = time.perf_counter()
    objective.measure(Evaluation(plan.scored.mapped_rows, totals, note))
    measuring = time.perf_counter() - began
    rows = asked[0][0][:size] if asked else [objective.sample_input(next(plan.scored.mapped_rows()))]

    def write(**options: Any) -> tuple[float, Prediction]:
        began = time.perf_counter()
        (batch,) = predict_in_batches(
            objective, model, spec, rows, GenerationOptions(seed=0, batch_size=size, **options)
        )
        return time.perf_counter() - began, batch[0][0]

    if not model.can_generate():
        seconds, sample = write()
        return measuring + seconds, sample
    prompting, _ = write(max_new_tokens=1, free=True)
    seconds, sample = write(max_new_tokens=1 + WRITTEN_TOKENS, free=True)
    a_token = max(seconds - prompting, 0) / WRITTEN_TOKENS
    if not asked:
        return measuring + 2 * (prompting + a_token * model.generation_config.max_new_tokens), sample
    a_batch = prompting + a_token * plan.scored.tally.longest_label
    batches = sum(len(each) / len(rows) * (1 if free or len(asked) == 1 else CONSTRAINED_COST) for each, free in asked)
    return measuring + 2 * batches * a_batch, sample
