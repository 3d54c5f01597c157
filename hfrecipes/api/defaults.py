"""The training defaults that follow from the model and its examples."""

import logging
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel, TrainingArguments

from hfrecipes.api.division import MOST_TO_PICK
from hfrecipes.api.request import ResolvedRecipe
from hfrecipes.data.versions import Since
from hfrecipes.errors import UserError
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.objective import is_english, objective_of
from hfrecipes.train.arguments import (
    noam_peak,
    suited_rate,
    warmup_count,
)

logger = logging.getLogger("hfrecipes")

SHORT_RUN_TOKENS = 300_000
SMALL_MODEL = 50_000_000


def is_short_run(train: Examples, model: PreTrainedModel) -> bool:
    """A new language or vocabulary needs every layer, and so does a long run. A small model is quick as it is."""
    recipe, spec = train.recipe, train.spec
    if recipe.lora or recipe.pruning or recipe.teacher or recipe.data.streaming or "freeze" in recipe.training:
        return False
    if spec.has_own_vocabulary or spec.new_token_ids or model.num_parameters() < SMALL_MODEL:
        return False
    texts = ({"text": objective_of(recipe).corpus_text(row)} for row in train.mapped_rows())
    return train.stats.tokens <= SHORT_RUN_TOKENS and is_english(texts)


def metric_to_pick_by(training: Mapping[str, Any], validation: Examples, of_outputs: str | None) -> str | None:
    """None leaves it to the task's first. From a fitted head, accuracy moves by less than few rows can measure."""
    keeps_best = training.get("load_best_model_at_end") or training.get("early_stopping_patience")
    if not keeps_best or "metric_for_best_model" in training:
        return None
    evaluator = validation.task.evaluator
    if evaluator.primary or (of_outputs and evaluator.picks_checkpoint(len(validation))):
        return of_outputs
    is_unsteady = evaluator.has_classes and validation.task.fits_head and len(validation) < MOST_TO_PICK
    return "loss" if is_unsteady and "greater_is_better" not in training else None


def learning_rate(resolved: ResolvedRecipe, model: PreTrainedModel, train: Examples) -> float:
    """The user's rate, or Noam's peak, or the preset's as it suits this model."""
    recipe, preset = resolved.recipe, resolved.file.recipe
    rate = recipe.training.get("learning_rate")
    if "learning_rate" in resolved.settings:
        if "noam_factor" in resolved.settings:
            raise UserError("learning_rate and noam_factor both set the peak rate. Give one of them.")
        return float(recipe.training["learning_rate"])
    if "noam_factor" in recipe.training or (rate is None and recipe.training.get("lr_scheduler_type") == "noam"):
        width = model.config.get_text_config().hidden_size
        return noam_peak(recipe.training.get("noam_factor", 1.0), width, warmup_count(recipe.training, len(train)))
    rate = TrainingArguments.learning_rate if rate is None else rate
    if preset.lora or (not recipe.lora and recipe.model == preset.model):
        return rate
    new_head = train.spec.new_head and resolved.reading >= Since.NEW_HEAD_RATE
    suited = suited_rate(rate, model.num_parameters(), lora=bool(recipe.lora), new_head=new_head)
    if suited != rate:
        reason = "LoRA" if recipe.lora else f"{model.num_parameters() / 1e9:.1f}B parameters"
        logger.info(f"Using learning_rate={suited:g} for {reason}, in place of the recipe's {rate:g}.")
    return suited
