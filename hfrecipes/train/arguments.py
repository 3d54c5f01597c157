"""Builds `TrainingArguments` from a recipe's preset: every field is honoured or refused."""

import copy
import dataclasses
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import SchedulerType, Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations

from hfrecipes.errors import UserError
from hfrecipes.evaluate.scores import DEFAULT_BATCH_SIZE
from hfrecipes.metrics.terms import describe
from hfrecipes.modeling.hardware import bf16_is_faster, takes_gpu_path
from hfrecipes.ranks import world_size
from hfrecipes.recipe.settings import Settings

TRAINING_TYPES: Settings = {each.name: each.type for each in dataclasses.fields(TrainingArguments) if each.init}
TRAINING_TYPES |= {"lr_scheduler_type": SchedulerType | Literal["noam"], "noam_factor": float}
TRAINING_TYPES |= {"early_stopping_patience": int | None, "fsdp": bool | str | None, "minutes": float | None}
TRAINING_TYPES |= {"freeze": float | None, "dropout": bool, "fewest_steps": int | None}
_OUR_OWN = ("noam_factor", "early_stopping_patience", "minutes", "freeze", "dropout", "fewest_steps", "torch_compile")

_NO_LOGITS = "Logits are never gathered, so there is nothing for it to do."
_REFUSED = {
    "output_dir": "Use --output DIR.",
    "resume_from_checkpoint": "Use --resume.",
    "push_to_hub": "Use --push REPO.",
    "hub_token": "Run `hf auth login` or set HF_TOKEN, and use --push REPO.",
    "hub_private_repo": "Use --push REPO, with --public if it is not to be private.",
    **dict.fromkeys(["hub_model_id", "hub_strategy", "hub_always_push", "hub_revision"], "Use --push REPO."),
    **dict.fromkeys(["do_train", "do_eval", "do_predict"], "Use the commands run, eval and generate."),
    **dict.fromkeys(["remove_unused_columns", "label_names", "length_column_name"], "The objective makes the batches."),
    **dict.fromkeys(
        ["prediction_loss_only", "eval_accumulation_steps", "eval_do_concat_batches", "eval_use_gather_object"],
        _NO_LOGITS,
    ),
    **dict.fromkeys(["include_for_metrics", "batch_eval_metrics"], _NO_LOGITS),
    **dict.fromkeys(["bf16_full_eval", "fp16_full_eval"], "Scores are computed in fp32 wherever the model fits."),
    **dict.fromkeys(
        ["use_liger_kernel", "liger_kernel_config", "torch_compile_backend", "torch_compile_mode"],
        "The Trainer computes the loss with its own chunked head.",
    ),
    "parallelism_config": "A run splits examples over processes, and no more. Use fsdp or deepspeed to shard weights.",
    **dict.fromkeys(
        ["save_only_model", "ignore_data_skip", "restore_callback_states_from_checkpoint", "enable_jit_checkpoint"],
        "A run's checkpoints always resume exactly, and a signal always saves one.",
    ),
    "save_on_each_node": "The machines of a run share its folder.",
    "use_cache": "The cache is off in training and on in the export.",
    "logging_nan_inf_filter": "A loss that is not finite always stops the run.",
    "auto_find_batch_size": "A step that is too large for memory is already split, with the same result.",
    "dataloader_persistent_workers": "Workers that outlive an epoch would repeat its masks.",
}

UNEVALUATED: Settings = {"save_strategy": "no", "eval_strategy": "no", "eval_on_start": False, "report_to": "none"}
UNEVALUATED |= {"load_best_model_at_end": False, "early_stopping_patience": None}
"""For a short training of which only the end matters."""

# Presets suit models up to about this size.
LARGE_MODEL = 400_000_000

_NEEDS = {
    "fsdp_config": "fsdp",
    "activation_checkpointing_kwargs": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "gradient_checkpointing",
    "dataloader_multiprocessing_context": "dataloader_num_workers",
}
_OF_THE_OPTIMIZER = ("optim_args", "adam_beta1", "adam_beta2", "adam_epsilon")


def refuse_owned(settings: Mapping[str, Any]) -> None:
    for key in settings:
        if reason := _REFUSED.get(key.partition(".")[0]):
            raise UserError(f"{key} cannot be set. {reason}")


def suited_rate(preset: float, parameters: int, *, lora: bool, new_head: bool = False) -> float:
    """The preset's learning rate, moved for adapters, which need a higher one, or for a large model."""
    if lora:
        least = 5e-4 if new_head else 2e-4
        return 2e-4 if parameters > LARGE_MODEL else float(f"{min(max(5 * preset, least), 1e-3):.1g}")
    if parameters > LARGE_MODEL:
        return min(preset, float(f"{1e-4 * math.sqrt(LARGE_MODEL / parameters):.1g}"))
    return preset


def check_ranges(given: Mapping[str, Any]) -> None:
    for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
        if given.get(name, 1) < 1:
            raise UserError(f"{name} must be at least 1, not {given[name]}.")
    for name in ("learning_rate", "weight_decay", "label_smoothing_factor"):
        if given.get(name, 0) < 0:
            raise UserError(f"{name} cannot be negative.")
    if given.get("max_steps", -1) == 0 or given.get("num_train_epochs", 1) <= 0:
        raise UserError("That leaves no step to train. To score a model as it is, use `hfrecipes eval`.")
    if given.get("fewest_steps") is not None and given["fewest_steps"] < 1:
        raise UserError("fewest_steps must be at least 1, or none.")
    if given.get("minutes") is not None and given["minutes"] <= 0:
        raise UserError("--minutes must be above 0.")
    if not 0 <= (given.get("freeze") or 0) < 1:
        raise UserError("freeze is the share of the layers that stay as they are, from 0 to below 1, or none.")
    if not 0 <= given.get("seed", 0) < 2**32:
        raise UserError("seed must be from 0 to 4294967295.")


def resolve_training(given: Mapping[str, Any], device: torch.device) -> Settings:
    """The preset and settings, with the defaults that follow from them and from the hardware."""
    check_ranges(given)
    if (patience := given.get("early_stopping_patience")) is not None:
        if patience < 1:
            raise UserError("early_stopping_patience counts evaluations with no new best, and must be at least 1.")
        given = {**given, "load_best_model_at_end": True}
    _check_sharding(given, device)
    if given.get("torch_compile") and not takes_gpu_path(device):
        raise UserError("torch_compile is for a CUDA GPU. Elsewhere it would switch faster kernels off. Leave it out.")
    if given.get("ddp_backend") and "RANK" not in os.environ:
        raise UserError("ddp_backend needs torchrun or accelerate launch. Leave it out.")
    defaults: Settings = {
        "use_cpu": device.type == "cpu",
        "bf16": bf16_is_faster(device) and not given.get("fp16"),
        "logging_steps": 10,
        "per_device_eval_batch_size": DEFAULT_BATCH_SIZE,
        "save_total_limit": 2,
        "dataloader_pin_memory": device.type == "cuda",
    }
    if takes_gpu_path(device) and not (bf16_is_faster(device) or "bf16" in given):
        defaults["fp16"] = True  # The Trainer scales the loss.
    resolved = defaults | dict(given) | _schedules(given)
    if device.type == "cpu":
        resolved["use_cpu"] = True
        if given.get("fp16") and not takes_gpu_path(device):
            resolved["fp16"] = False
    return resolved


def is_sharded(training: Mapping[str, Any]) -> bool:
    return bool(training.get("fsdp") or training.get("deepspeed"))


def _check_sharding(given: Mapping[str, Any], device: torch.device) -> None:
    """Each of these would run as DDP, or in one process, and say nothing."""
    for name in ("fsdp", "deepspeed"):
        if given.get(name) and world_size() < 2:
            raise UserError(
                f"{name} shards over the processes of torchrun or accelerate launch, and there is only one."
            )
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}") == "true" and not given.get(name) and device.type == "cpu":
            raise UserError(f"accelerate's own {name} does nothing on a CPU. Leave it out there, and set fsdp=true.")
    if isinstance(own := given.get("fsdp_config"), Mapping) and "cpu_ram_efficient_loading" in own:
        raise UserError("fsdp_config.cpu_ram_efficient_loading cannot be set. A run loads in that way wherever it can.")
    if _is_zero3(given.get("deepspeed") or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")):
        raise UserError("DeepSpeed's stage 3 cannot be scored or exported here. Use fsdp=true, which shards as much.")
    if given.get("deepspeed") and device.type != "cuda":
        raise UserError("deepspeed needs CUDA GPUs, and would do nothing here. On a CPU, use fsdp=true.")
    if given.get("fsdp") and device.type == "mps":
        raise UserError("fsdp does nothing on an Apple GPU. Leave it out, or add use_cpu=true.")


def _is_zero3(config: str | dict[str, Any] | None) -> bool:
    """Under it, every `from_pretrained` waits for all processes, and only the first loads the model to export it."""
    if config in (None, "none"):  # accelerate's word for no file.
        return os.environ.get("ACCELERATE_DEEPSPEED_ZERO_STAGE") == "3"
    try:
        return bool(HfDeepSpeedConfig(config).is_zero3())
    except ValueError as error:
        raise UserError(f"deepspeed={config} is not a JSON file of DeepSpeed's settings. Check the path.") from error


def best_model_settings(given: Mapping[str, Any], names: Mapping[str, bool]) -> Settings:
    """Which metric picks the best checkpoint. `names` has those that could, and whether higher is better."""
    named, first = given.get("metric_for_best_model"), next(iter(names))
    if not (named or given.get("load_best_model_at_end") or given.get("early_stopping_patience")):
        return {}
    best = str(named or describe(first).ranked_as or first).removeprefix("eval_")
    if best not in names:
        raise UserError(f"metric_for_best_model={best} is not computed in training. Use one of {', '.join(names)}.")
    return {
        "metric_for_best_model": best,
        "greater_is_better": given.get("greater_is_better", names[best]),
    }


def _schedules(given: Mapping[str, Any]) -> Settings:
    """When to evaluate and save. An interval implies its strategy, and keeping the best model implies both."""
    chosen = {
        kind: given.get(f"{kind}_strategy", "steps" if f"{kind}_steps" in given else None) for kind in ("eval", "save")
    }
    extra = {}
    if chosen["save"] == "best":
        raise UserError("save_strategy=best cannot be set. Use load_best_model_at_end=true, which keeps the best.")
    if given.get("load_best_model_at_end"):
        if chosen["save"] == "no":
            raise UserError("save_strategy=no leaves no best model to keep. Add load_best_model_at_end=false.")
        if chosen["eval"] == "no":
            raise UserError("eval_strategy=no leaves no best model to keep. Add load_best_model_at_end=false.")
        shared = chosen["eval"] or chosen["save"] or "epoch"
        chosen = {kind: strategy or shared for kind, strategy in chosen.items()}
        if shared == "steps":
            interval = given.get("eval_steps") or given.get("save_steps") or 500
            extra = {name: given.get(name) or interval for name in ("eval_steps", "save_steps")}
    return {f"{kind}_strategy": strategy or "no" for kind, strategy in chosen.items()} | extra


def build_arguments(training: Mapping[str, Any], output: Path) -> TrainingArguments:
    owned = {"output_dir": str(output), "remove_unused_columns": False, "logging_nan_inf_filter": False}
    fields = {name: value for name, value in training.items() if name not in _OUR_OWN}
    if fields.get("lr_scheduler_type") == "noam":  # The runner hands the Trainer the exact schedule.
        fields["lr_scheduler_type"] = "inverse_sqrt"
    _check_trackers(fields.get("report_to") or [])
    # `EvalSaveCallback` saves each new best, so the intervals need not fit each other as the Trainer demands.
    keeps_best = fields.pop("load_best_model_at_end", False)
    try:
        arguments = TrainingArguments(**fields, **owned)
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise UserError(f"These training settings do not work: {' '.join(str(error).split())}") from error
    arguments.load_best_model_at_end = keeps_best
    return arguments


def _check_trackers(names: str | list[str]) -> None:
    """The Trainer would find this out only after the base model has been scored."""
    for name in [names] if isinstance(names, str) else names:
        if name not in ("none", "all") and name not in get_available_reporting_integrations():
            raise UserError(f"report_to={name} is not an installed tracker. Check the name, or: pip install {name}")


def refuse_idle(given: Collection[str], training: Mapping[str, Any], arguments: TrainingArguments) -> None:
    """`given` names what the user set. A preset may hold more than their settings use."""
    for name in sorted(given):
        if training.get(name) not in (None, {}) and (need := _lacking(name, training, arguments)):
            raise UserError(f"{name} has no effect without {need}. Add that, or leave {name} out.")
    if "fp16" in given and training["fp16"] and not arguments.fp16:
        raise UserError("fp16 needs a GPU, and would do nothing on the CPU. Leave it out, or use bf16=true.")
    fixed = {"max_steps", "per_device_train_batch_size"}.intersection(given)
    if fixed and "fewest_steps" in given and training["fewest_steps"]:
        raise UserError(f"fewest_steps chooses the batch, and has no effect beside {min(fixed)}. Give one of them.")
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


def global_batch(training: Mapping[str, Any]) -> int:
    """The examples in a step."""
    per_process = training.get("per_device_train_batch_size", 8) * training.get("gradient_accumulation_steps", 1)
    return int(per_process * world_size())


def total_steps(training: Mapping[str, Any], examples: int) -> int:
    if training.get("max_steps", -1) > 0:
        return int(training["max_steps"])
    return math.ceil(math.ceil(examples / global_batch(training)) * float(training.get("num_train_epochs", 3)))


def smaller_batch(training: Mapping[str, Any], examples: int) -> int | None:
    """The batch on a device that gives the run its `fewest_steps`, where its own would not."""
    fewest, own = training.get("fewest_steps"), training.get("per_device_train_batch_size", 8)
    if not fewest or training.get("max_steps", -1) > 0:
        return None
    passes_a_step = global_batch(training) // own
    batch = max(1, int(examples * training.get("num_train_epochs", 3) / (fewest * passes_a_step)))
    return batch if batch < own else None


def warmup_count(training: Mapping[str, Any], examples: int) -> int:
    """`warmup_steps` as a count of at least 1. Below 1, it is a share of all steps."""
    warmup = training.get("warmup_steps", 0)
    return max(1, int(warmup) if warmup >= 1 else math.ceil(warmup * total_steps(training, examples)))


def noam_peak(factor: float, width: int, warmup: int) -> float:
    return factor / math.sqrt(width * warmup)


def noam_schedule(optimizer: Optimizer, warmup: int) -> LambdaLR:
    """The optimizer's own rate is the peak. transformers' `inverse_sqrt` differs: it counts from 0."""
    return LambdaLR(optimizer, lambda done: min((done + 1) / warmup, math.sqrt(warmup / (done + 1))))
