"""Refuses a setting that the other settings would leave without effect."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler

from hfrecipes.errors import UserError

_NEEDS = {
    "fsdp_config": "fsdp",
    "activation_checkpointing_kwargs": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "gradient_checkpointing",
    "dataloader_multiprocessing_context": "dataloader_num_workers",
}
_OF_THE_OPTIMIZER = ("optim_args", "adam_beta1", "adam_beta2", "adam_epsilon")


def refuse_idle(given: Collection[str], training: Mapping[str, Any], arguments: TrainingArguments) -> None:
    """`given` names what the user set. A preset may hold more than their settings use."""
    for name in sorted(given):
        if training.get(name) not in (None, {}) and (need := _lacking(name, training, arguments)):
            raise UserError(f"{name} has no effect without {need}. Add that, or leave {name} out.")
    if "fp16" in given and training["fp16"] and not arguments.fp16:
        raise UserError("fp16 needs a GPU, and would do nothing on the CPU. Leave it out, or use bf16=true.")
    if training.get("skip_memory_metrics") is False:
        raise UserError("skip_memory_metrics=false cannot be set. A run's metrics.json always has its peak memory.")
    if "local_rank" in given:
        raise UserError("local_rank cannot be set. The launcher sets it.")
    if training.get("dataloader_in_order") is False:
        raise UserError("dataloader_in_order=false cannot be set. A step must be the same examples on every run.")
    if training.get("lr_scheduler_kwargs"):
        _check_scheduler(training, arguments)


def _lacking(name: str, training: Mapping[str, Any], arguments: TrainingArguments) -> str | None:
    if name in _NEEDS and not training.get(_NEEDS[name]):
        return _NEEDS[name]
    if name in ("eval_steps", "save_steps", "logging_steps"):
        strategy = name.replace("steps", "strategy")
        return None if getattr(arguments, strategy) == "steps" else f"{strategy}=steps"
    if name == "greater_is_better" and not (training.get("metric_for_best_model") or arguments.load_best_model_at_end):
        return "load_best_model_at_end=true"
    if name == "metric_for_best_model" and arguments.eval_strategy == "no":
        return "load_best_model_at_end=true"
    if name == "warmup_steps" and training[name] and arguments.lr_scheduler_type == "constant":
        return "lr_scheduler_type=constant_with_warmup"
    if name.startswith("trackio_") and "trackio" not in arguments.report_to:
        return "report_to=trackio"
    if name == "optim_target_modules" and not arguments.optim.value.startswith(("galore", "apollo")):
        return "a GaLore or APOLLO optim"
    if name in _OF_THE_OPTIMIZER and not _optimizer_reads(name, arguments):
        return f"an optim that reads it, which {arguments.optim.value} does not"
    return None


def _optimizer_reads(name: str, arguments: TrainingArguments) -> bool:
    """Found by changing it, and seeing whether the optimizer would be built in another way."""
    changed = copy.copy(arguments)
    setattr(changed, name, None if name == "optim_args" else getattr(arguments, name) / 2 + 0.1)
    try:
        return bool(Trainer.get_optimizer_cls_and_kwargs(changed) != Trainer.get_optimizer_cls_and_kwargs(arguments))
    except (ImportError, ValueError):  # It needs a package or the model, which training will see to.
        return True


def _check_scheduler(training: Mapping[str, Any], arguments: TrainingArguments) -> None:
    """Some schedules pass over arguments that they do not have, and the others raise once training starts."""
    kind = training.get("lr_scheduler_type", "linear")

    def failure(options: Mapping[str, Any]) -> Exception | None:
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=arguments.learning_rate or 1.0)
        try:
            get_scheduler(arguments.lr_scheduler_type, optimizer, 1, 10**9, dict(options))
        except (TypeError, ValueError) as error:
            return error
        return None

    if kind == "noam" or not failure({**arguments.lr_scheduler_kwargs, "no_such_argument": 0}):
        raise UserError(f"lr_scheduler_type={kind} takes no lr_scheduler_kwargs. Leave them out, or choose another.")
    if error := failure(arguments.lr_scheduler_kwargs):
        raise UserError(f"lr_scheduler_kwargs do not suit lr_scheduler_type={kind}: {error}")
