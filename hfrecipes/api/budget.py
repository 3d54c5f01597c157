"""Chooses how many rows a run can train on and score within its minutes, and how often."""

import math
from dataclasses import replace

from hfrecipes.api.division import Division
from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.clock import run_clock
from hfrecipes.data.split import limit_rows, size_of
from hfrecipes.data.table import Table
from hfrecipes.errors import UserError
from hfrecipes.evaluate.cost import judging_cost
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe
from hfrecipes.stages.graph import MOST_TEXTS
from hfrecipes.tasks.base import Task, load_for_use
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import MOST_EPOCHS, Suggestion, objective_of, open_task
from hfrecipes.train.arguments import global_batch
from hfrecipes.train.pace import FEWEST_STEPS, finishing_seconds

TRIED_ROWS = 64
FEWEST_SCORED, FEWEST_PASSAGES = 30, 10
"""A passage of running text has hundreds of tokens to score."""
JUDGING_SHARE = 0.25
_PASSES_A_STEP = 2
_MARGIN = 1.1
"""The next timing will differ."""
_LOADS_TO_COME = 3
"""The model is loaded again to be scored, to have a head fitted, and to be trained."""
_TIMES_THE_EPOCHS = 3


def row_limits(resolved: ResolvedRecipe, rows: Division, task: Task, given: Settings) -> Settings:
    """The `data.limit` and `data.eval_limit` that the minutes call for, where the user gave none."""
    recipe, minutes, tunes = resolved.recipe, resolved.recipe.training["minutes"], objective_of(resolved.recipe).tunes
    if not len(rows.train.rows):  # Only the labels' names and the unlabelled rows are read.
        return {}
    tried = rows.scored if tunes else rows.train
    if task.writes_text and not tried.running_text:  # An input's rows stay together, since it is answered once.
        tried = limit_rows(tried, TRIED_ROWS, resolved.seed, whole_groups=True)
    tried = limit_rows(tried, TRIED_ROWS, resolved.seed, whole_groups=False)
    examples = Examples(tried, recipe, task, seed=resolved.seed, scoring=True)
    examples.task = task = open_task(replace(recipe, objective=examples.fitted_objective()), task.spec)
    began = run_clock().spent
    model = load_for_use(task, resolved.device, announce=False, lean=recipe.is_quantized)
    loading = run_clock().spent - began
    cost = judging_cost(model, examples)
    a_pass, a_score = cost.a_token * examples.stats.tokens / _count(tried), cost.of_rows / _count(tried)
    seconds, train, scored = 60 * minutes, _count(rows.train), _count(rows.scored)

    finishing = finishing_seconds(model, recipe.training.get("lr_scheduler_type", "linear"))
    needed = run_clock().spent + cost.fixed + _LOADS_TO_COME * loading + finishing
    if task.fits_head and rows.unlabelled:
        needed += a_pass * min(len(rows.unlabelled.rows), MOST_TEXTS)
    fewest_train, fewest_scored = train, scored
    if tunes:
        stepped = FEWEST_STEPS * global_batch(recipe.training) * _count(tried) / len(examples)
        needed += _PASSES_A_STEP * a_pass * stepped
        if "data.limit" not in given:
            fewest_train = min(train, stepped)
        if not given.keys() & {"data.eval_limit", "data.eval_size"}:
            fewest_scored = min(scored, _fewest_scored(examples))
    # Linear baselines, a fitted head and a reference each read every training row before the first step.
    if task.evaluator.has_labels or task.needs_reference:
        needed += a_pass * fewest_train
    if (least := needed + a_score * fewest_scored) > seconds:
        raise UserError(
            f"--minutes {minutes:g} is too little to train {task.spec.name} and judge it on this machine. "
            f"Give at least {math.ceil(least * _MARGIN / 6) / 10:g}, or choose a smaller --model."
        )

    limits: Settings = {}
    affordable = max(fewest_scored, min(JUDGING_SHARE * seconds, (seconds - needed) / 2) / a_score)
    if affordable < scored:
        limits["data.eval_limit"] = scored = math.ceil(affordable)
    # More rows could not be trained on once, and reading them would leave tuning too little.
    passes = 1 + _PASSES_A_STEP if task.needs_reference else 1.5
    affordable = fewest_train + max(0, seconds - needed - a_score * scored) / (passes * a_pass)
    if affordable < train and not (rows.train.running_text or recipe.data.streaming):
        limits["data.limit"] = math.ceil(affordable)
    return limits


def _fewest_scored(tried: Examples) -> float:
    """In rows. A long document counts for its passages, and an input with many references counts once."""
    table, evaluator = tried.table, tried.task.evaluator
    if table.running_text:
        return FEWEST_PASSAGES * min(1, _count(table) / size_of(table))
    inputs = evaluator.cases(tried.mapped_rows()) if evaluator.needs_outputs else tried.stats.kept
    return FEWEST_SCORED * max(1, len(tried.stats.kept) / len(inputs))


def more_epochs(recipe: Recipe, task: Task) -> Suggestion | None:
    """As many as `Pace` may use. A writer would overfit. These only grow too sure, which calibration undoes."""
    own = recipe.training.get("num_train_epochs", 3)
    if not (task.gives_confidence and objective_of(recipe).tunes) or "max_steps" in recipe.training:
        return None
    epochs = min(MOST_EPOCHS, _TIMES_THE_EPOCHS * own)
    return Suggestion({"num_train_epochs": epochs}, "The minutes may allow a longer schedule") if epochs > own else None


def _count(table: Table) -> float:
    """What the limits count: rows, or a lone document's passages."""
    return size_of(table) if len(table.rows) == 1 else len(table.rows)
