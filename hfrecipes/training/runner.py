"""Trains a recipe's model with the Trainer, and exports it."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainingArguments, set_seed

from hfrecipes.errors import RunFailed, UserError
from hfrecipes.models.export import export_model
from hfrecipes.models.hardware import peak_memory_mb
from hfrecipes.models.loading import stored_dtype
from hfrecipes.models.lora import add_adapters, checkpoint_config, lora_config, merge_adapters, save_adapter
from hfrecipes.runfolder import RunFolder, folder_written_aside
from hfrecipes.runfolder.checkpoints import Checkpoint
from hfrecipes.training import ranks
from hfrecipes.training.arguments import build_arguments
from hfrecipes.training.callbacks import EpochSetter, LogFile, Progress
from hfrecipes.training.examples import Examples
from hfrecipes.training.interruption import Interruption
from hfrecipes.training.pruning import Pruner
from hfrecipes.training.saving import save_checkpoint
from hfrecipes.training.schedule import global_batch, noam_schedule, warmup_count
from hfrecipes.training.streaming import StreamedExamples
from hfrecipes.training.timetable import StepSeeds, Timetable
from hfrecipes.training.trainer import RecipeTrainer
from hfrecipes.training.unlearned import unlearned_tokens

logger = logging.getLogger("hfrecipes")


@dataclass(frozen=True)
class Job:
    """What to train on, and how."""

    train: Examples
    validation: Examples
    """Evaluated during training, and picks the best checkpoint."""
    training: dict[str, Any]
    stream: StreamedExamples | None = None
    """Trained on in place of `train`, which is then its first block."""


@dataclass(frozen=True)
class Effort:
    steps: int
    best_step: int | None
    """The checkpoint that was exported, if one was chosen."""
    tokens: int
    seconds: float
    peak_memory_mb: int
    precision: str
    processes: int


@contextmanager
def build_trainer(
    model: Any, arguments: TrainingArguments, train: Any, scored: Examples, label: str, *, hidden: bool
) -> Iterator[RecipeTrainer]:
    """The Trainer with our progress bar in place of its own output."""
    trainer = RecipeTrainer(
        model,
        arguments,
        data_collator=scored.collate,
        train_dataset=train,
        eval_dataset=scored,
        objective=scored.recipe.objective,
    )
    for callback in list(trainer.callback_handler.callbacks):
        if isinstance(callback, PrinterCallback | ProgressCallback) or "Notebook" in type(callback).__name__:
            trainer.remove_callback(callback)
    progress = Progress(label, hidden)
    trainer.add_callback(progress)
    try:
        yield trainer
    finally:
        progress.close()


def load_for_training(examples: Examples, *, bf16: bool, checkpoint: Checkpoint | None = None) -> Any:
    """Trained weights are always fp32. Under LoRA the frozen ones are bf16 where training is."""
    recipe, spec = examples.recipe, examples.spec
    dtype = torch.bfloat16 if recipe.lora and bf16 else torch.float32
    model = recipe.objective.load(spec, dtype)
    recipe.objective.configure(model, spec)
    if not recipe.lora:
        set_seed(examples.seed)
        return model
    if checkpoint:
        config = checkpoint_config(checkpoint.path)
    else:
        config = lora_config(model, spec, recipe.lora, unlearned_tokens(model, examples))
    set_seed(examples.seed)
    return add_adapters(model, config)


def working_device(examples: Examples, device: torch.device) -> torch.device:
    """The device, or the CPU if it is an Apple GPU that lacks something which a step needs."""
    if device.type != "mps":
        return device
    model = load_for_training(examples, bf16=False)
    try:
        model.to(device).train()
        batch = {name: values.to(device) for name, values in examples.collate([examples[0]]).items()}
        examples.recipe.objective.scorer(model).sums(batch).loss.sum().backward()
        torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True).step()
    except (RuntimeError, NotImplementedError, TypeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        logger.warning(f"A first step failed on the Apple GPU ({reason}), so the run goes on with the CPU.")
        return torch.device("cpu")
    return device


def train_and_export(
    job: Job, folder: RunFolder, checkpoint: Checkpoint | None, *, callbacks: Sequence[TrainerCallback] = ()
) -> Effort:
    models, effort = _train(job, folder, checkpoint, callbacks)
    ranks.on_main(partial(_export, models, job.train, folder))
    return effort


def _export(models: list[Any], train: Examples, folder: RunFolder) -> None:
    """The model comes in a list so that it can be let go of before its base is loaded again."""
    recipe, spec, model = train.recipe, train.spec, models.pop()
    if recipe.lora:
        with folder_written_aside(folder.adapter) as aside:
            save_adapter(model, spec, aside)
        del model
        # Into the weights as they were published, which training may have rounded to bf16.
        model = merge_adapters(recipe.objective.load(spec, stored_dtype(spec)), folder.adapter)
        recipe.objective.configure(model, spec)
    # `model/` marks a run as usable, so it comes last.
    for name, part in sorted(recipe.objective.parts(model).items(), key=lambda item: item[0] == folder.model.name):
        with folder_written_aside(folder.path / name) as aside:
            export_model(part, spec, stored_dtype(spec), aside)


def _train(
    job: Job, folder: RunFolder, checkpoint: Checkpoint | None, callbacks: Sequence[TrainerCallback]
) -> tuple[list[Any], Effort]:
    train, training = job.train, job.training
    arguments = build_arguments(training, folder.checkpoints.path)
    model = load_for_training(train, bf16=arguments.bf16, checkpoint=checkpoint)
    kept: dict[str, Any] = checkpoint.progress() if checkpoint else {"seconds": 0.0}
    if job.stream and checkpoint:
        job.stream.go_to(kept["stream"])
    hidden = bool(training.get("disable_tqdm"))
    with build_trainer(model, arguments, job.stream or train, job.validation, "Training", hidden=hidden) as trainer:
        for remark in train.recipe.objective.scorer(model, sharded=trainer._sharded).remarks():
            logger.info(f"{train.spec.name}: {remark}.")
        if training.get("lr_scheduler_type") == "noam":
            trainer.lr_scheduler = noam_schedule(trainer.create_optimizer(), warmup_count(training, len(train)))
        interruption, began = Interruption(), time.perf_counter() - kept["seconds"]
        for callback in (*_callbacks(job, model, folder), *callbacks, interruption):
            trainer.add_callback(callback)

        def save() -> None:
            progress = trainer._progress() | {"seconds": time.perf_counter() - began}
            if job.stream:
                progress["stream"] = job.stream.place(trainer.state.global_step * global_batch(training))
            save_checkpoint(trainer, folder.checkpoints, progress)

        trainer._hand_over(save, kept, folder.checkpoints)
        try:
            with interruption.listening():
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint.path))
        except ImportError as error:  # An optimizer from another package.
            raise UserError(" ".join(str(error).split())) from error
        state = trainer.state
        effort = Effort(
            steps=state.global_step,
            best_step=state.best_global_step
            if arguments.load_best_model_at_end and state.best_model_checkpoint
            else None,
            tokens=state.num_input_tokens_seen,
            seconds=round(time.perf_counter() - began, 1),
            peak_memory_mb=peak_memory_mb(arguments.device),
            precision="bf16" if arguments.bf16 else "fp16" if arguments.fp16 else "fp32",
            processes=arguments.world_size,
        )
        model = _whole_model(trainer, train)
        trainer.accelerator.free_memory()
    _check_last_step(model, train)
    return [model], effort


def _callbacks(job: Job, model: Any, folder: RunFolder) -> list[TrainerCallback]:
    recipe = job.train.recipe
    timetable = Timetable(
        recovery=recipe.training.get("save_strategy") != "no",
        watch="eval_strategy" not in recipe.training and job.training["eval_strategy"] == "no",
        patience=job.training.get("early_stopping_patience"),
    )
    pruner = [Pruner(model, recipe.pruning)] if recipe.pruning else []
    log = LogFile(folder, None if job.stream else len(job.train), global_batch(job.training))
    return [StepSeeds(), EpochSetter(job.train), *pruner, log, timetable]


def _whole_model(trainer: RecipeTrainer, train: Examples) -> Any:
    """Sharded weights are gathered into a fresh copy on the CPU."""
    if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    model = load_for_training(train, bf16=False)
    if ranks.is_main():
        model.load_state_dict(weights)
    return model


def _check_last_step(model: Any, train: Examples) -> None:
    """No loss has yet been computed with the weights that the last step left."""
    batch = {name: values.to(model.device) for name, values in train.collate([train[0]]).items()}
    with torch.no_grad():
        loss = train.recipe.objective.scorer(model.eval()).sums(batch).loss
    if not torch.isfinite(loss).all():
        raise RunFailed("The loss is not finite after the last step. Lower learning_rate and run again.")
