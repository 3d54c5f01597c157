"""Widens the default window of a recipe that would cut rows, as far as they need and the model and memory allow."""

from dataclasses import replace
from functools import cache

from transformers import PreTrainedModel

from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.data.clipping import characters, clipped
from hfrecipes.data.table import Table
from hfrecipes.modeling.hardware import total_memory
from hfrecipes.modeling.memory import training_bytes, way_of
from hfrecipes.tasks.base import Task
from hfrecipes.tasks.dataset import preview_rows
from hfrecipes.tasks.objective import open_task

WIDEST = 16_384


def wider_window(
    resolved: ResolvedRecipe, task: Task, table: Table, model: PreTrainedModel, most: int | None
) -> int | None:
    """None where the window was set, or stays as it is. `model` needs no weights, and `most` is a teacher's limit."""
    recipe, window, memory = resolved.recipe, task.window, total_memory(resolved.device)
    if recipe.objective.max_length or not task.cuts_rows:
        return None
    widest = min(task.spec.positions or window, most or WIDEST, WIDEST)
    while widest > window and training_bytes(model, way_of(recipe.lora), widest, half=False) > memory:
        widest //= 2

    @cache
    def encoder(size: int) -> Task:
        return open_task(replace(recipe, objective=replace(recipe.objective, max_length=size)), task.spec)

    for row in preview_rows(table, recipe, resolved.seed):
        if window >= widest:
            break
        is_long = characters(list(row.values())) > window / 4  # A character is at most four tokens.
        while is_long and window < widest and encoder(window).encode(clipped(row, window), scoring=False).truncated:
            window = min(2 * window, widest)
    return window if window > task.window else None
