"""Refuses settings that cannot work together."""

from hfrecipes.errors import UserError
from hfrecipes.modeling.quantizing import check_installed
from hfrecipes.recipe.settings import Settings
from hfrecipes.recipe.spec import Recipe, Scratch
from hfrecipes.tasks.objective import objective_of
from hfrecipes.train.arguments import (
    is_sharded,
)


def check_combination(recipe: Recipe, training: Settings, given: Settings) -> None:
    if recipe.lora and (reason := objective_of(recipe).without_lora):
        raise UserError(f"--lora does not suit this recipe: {reason}. Leave it out.")
    if recipe.is_quantized:
        check_installed()
        if is_sharded(training):
            raise UserError(
                "--qlora keeps the whole base on each device, and is not sharded. Use --lora with sharding."
            )
    if training.get("freeze") is not None and (recipe.lora or recipe.pruning or isinstance(recipe.model, Scratch)):
        raise UserError("freeze is for tuning a pretrained model, with no LoRA and no pruning. Leave it out.")
    if recipe.lora and recipe.pruning:
        raise UserError("Merging LoRA adapters would fill the pruned zeros in. Leave out --lora, or the pruning.")
    if recipe.pruning and is_sharded(training):
        raise UserError("Pruning needs whole weights, which fsdp and deepspeed split. Leave one of them out.")
    if recipe.rejection_sampling and (recipe.pruning or recipe.data.streaming):
        raise UserError("Rejection sampling does not go with pruning or data.streaming. Leave one of them out.")
    if training.get("minutes") and (recipe.pruning or recipe.rejection_sampling):
        raise UserError("--minutes cannot plan pruning or rejection sampling. Leave one out.")
    if recipe.pruning and recipe.pruning.speedup:
        if recipe.data.streaming:
            raise UserError("pruning.speedup trains twice on the same rows. Use data.limit in place of data.streaming.")
        if zeros := given.keys() & {"pruning.sparsity", "pruning.start", "pruning.end"}:
            raise UserError(f"pruning.speedup removes whole parts, and {min(zeros)} is about zeros. Give one of them.")
    if recipe.data.streaming:
        if training.get("max_steps", -1) < 1:
            raise UserError("A stream has no known length, so data.streaming needs one, as in max_steps=10000.")
        for name in ("dataloader_num_workers", "train_sampling_strategy", "accelerator_config"):
            if training.get(name):
                raise UserError(f"{name} does not go with data.streaming, which reads in an order of its own.")
