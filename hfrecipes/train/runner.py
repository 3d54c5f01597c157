"""Trains a recipe's model with the Trainer, and exports it."""

import logging
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from hfrecipes import ranks
from hfrecipes.compute.gpu import compiled, without_cudnn_attention
from hfrecipes.compute.probes import probing
from hfrecipes.errors import RunFailed, UserError
from hfrecipes.evaluate.scores import output_score, with_reference
from hfrecipes.losses.base import Loss
from hfrecipes.modeling.export import export_model
from hfrecipes.modeling.freezing import freeze_lowest
from hfrecipes.modeling.hardware import best_device, peak_memory_mb, precision_name, release_memory, training_dtype
from hfrecipes.modeling.loading import stored_dtype, without_dropout
from hfrecipes.modeling.lora import add_adapters, checkpoint_config, lora_config, merge_adapters, save_adapter
from hfrecipes.modeling.quantizing import quantize
from hfrecipes.modeling.weights import restore_weights
from hfrecipes.recipe.settings import Settings
from hfrecipes.runs.checkpoints import Checkpoint, Checkpoints
from hfrecipes.runs.folder import RunFolder
from hfrecipes.runs.writing import Json, aside_of, folder_written_aside
from hfrecipes.tasks.dataset import Examples
from hfrecipes.tasks.linear import Linear
from hfrecipes.tasks.objective import objective_of
from hfrecipes.train import sharding
from hfrecipes.train.arguments import build_arguments, global_batch, noam_schedule, warmup_count
from hfrecipes.train.callbacks import EvalSaveCallback, Interruption, LogFile, ProgressBar, StepSeeds
from hfrecipes.train.distillation import TeacherModel
from hfrecipes.train.pace import Pace
from hfrecipes.train.pruning import Pruner
from hfrecipes.train.streaming import StreamedExamples
from hfrecipes.train.trainer import RecipeTrainer
from hfrecipes.train.workers import Collator

logger = logging.getLogger("hfrecipes")

EXAMPLES = 8
TIMES_CHANCE = 10
"""A token that is due, and gets less than this many times an even share of the probability, counts as unlearned."""

_USE_FSDP = "ACCELERATE_USE_FSDP"


def unlearned_tokens(model: PreTrainedModel, examples: Examples) -> list[int]:
    spec = examples.spec
    if not examples.task.writes_text or spec.is_encoder_decoder:
        return []
    markers = {*spec.tokenizer.added_tokens_decoder, spec.end_id} - {spec.tokenizer.unk_token_id, *spec.new_token_ids}
    log_probs: dict[int, list[float]] = {}
    for at in _short_examples(examples):
        example = examples[at].sequences[0]
        due = [(place, label) for place, label in enumerate((example.labels or [])[1:]) if label in markers]
        if not due:
            continue
        with probing(model):
            logits = model(input_ids=torch.tensor([example.input_ids]), use_cache=False).logits[0]
        for place, token in due:
            log_probs.setdefault(token, []).append(float(logits[place].float().log_softmax(0)[token]))
    least = math.log(TIMES_CHANCE / len(spec.tokenizer))
    found = sorted(token for token, values in log_probs.items() if sum(values) / len(values) < least)
    if found:
        spelled = ", ".join(spec.spell([token]) for token in found)
        logger.info(f"{spec.name} has not learned to write {spelled}, so those embeddings are trained too.")
    return found


def _short_examples(examples: Examples) -> list[int]:
    """Spread over the shorter half: these are quick to run, and not cut before their end."""
    lengths = examples.stats.lengths
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)[: len(lengths) // 2 + 1]
    return by_length[:: math.ceil(len(by_length) / EXAMPLES)]


@dataclass(frozen=True)
class Job:
    """What to train on, and how."""

    train: Examples
    validation: Examples
    """Evaluated during training, and picks the best checkpoint."""
    training: Settings
    stream: StreamedExamples | None = None
    """Trained on in place of `train`, which is then its first block."""
    teacher: TeacherModel | None = None
    head: Linear | None = None
    """What a classifier's last layer starts as."""
    refit: Callable[[PreTrainedModel], Linear] | None = None
    """What it ends as, given the tuned model."""
    adapter: Path | None = None
    """What LoRA's weights start as."""
    later_training: float = 0.0
    """That of the stages to come, as a multiple of this one's."""
    is_aside: bool = False
    """Whether only its export is kept, so that it needs no curve and no checkpoint of its last step."""


@dataclass(frozen=True)
class TrainingStats:
    steps: int
    best_step: int | None
    """The checkpoint that was exported, if one was chosen."""
    tokens: int
    seconds: float
    peak_memory_mb: int
    precision: str
    processes: int


class RunTrainer(RecipeTrainer):
    """Adds what a run has: a teacher, metrics of outputs, and checkpoints that are whole and resume exactly."""

    def __init__(self, model: PreTrainedModel, arguments: TrainingArguments, job: Job, progress: Json) -> None:
        """`progress` is what the checkpoint that is resumed has kept, or empty."""
        super().__init__(
            model,
            arguments,
            data_collator=Collator(job.validation),
            train_dataset=job.stream or job.train,
            eval_dataset=job.validation,
            objective=objective_of(job.validation.recipe),
        )
        self._job, self._resumed = job, progress
        self._checkpoints = Checkpoints(Path(arguments.output_dir))
        self._distillation = job.teacher.distillation_config(job.train, arguments) if job.teacher else None
        self._budget_cap = progress.get("token_budget")
        if job.stream and progress:
            job.stream.go_to(progress["stream"])

    def remarks(self) -> list[str]:
        return self._model_loss.remarks()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._began = time.perf_counter() - self._resumed.get("seconds", 0.0)
        return super().train(*args, **kwargs)

    @property
    def seconds(self) -> float:
        """Of training, before any resume too."""
        return time.perf_counter() - self._began

    def _new_loss(self) -> Loss:
        loss = super()._new_loss()
        return self._distillation.added_to(loss) if self._distillation else loss

    def _evaluated_metrics(self) -> dict[str, float]:
        metrics = super()._evaluated_metrics()
        if self._job.training.get("metric_for_best_model") in (None, *self._job.train.task.evaluator.names):
            return metrics
        return metrics | output_score(self.model, self._job.validation)

    def on_state_ready(self) -> None:
        # Each rank takes its own sums back. With another number of ranks, only the log's next line is affected.
        logged = self._resumed.get("since_log", [])
        if len(logged) == self.args.world_size:
            self._accumulator.sums = logged[self.args.process_index]
        if step := self.state.best_global_step:  # The run may have been moved.
            best = self._checkpoints.at(step)
            self.state.best_model_checkpoint = str(best.path)
            if damage := best.damage():
                logger.warning(f"The best checkpoint so far, {best.path}, is lost: {damage}. The search starts anew.")
                self.state.best_metric = self.state.best_global_step = self.state.best_model_checkpoint = None

    def _has_wound_down(self) -> bool:
        """Adam's moments are twice the size of the weights. A longer schedule is a new one, and does without."""
        is_last = self.state.global_step >= self.state.max_steps
        return is_last and not self._sharded and not any(group["lr"] for group in self.optimizer.param_groups)

    def write_checkpoint(self, model: PreTrainedModel, trial: Any) -> None:
        """The Trainer's layout, less its random state: `StepSeeds` makes that a function of the step."""
        self._check_before_saving()
        checkpoints, step, best = self._checkpoints, self.state.global_step, self.state.best_global_step
        since_log = ranks.from_all(self._accumulator.own_sums())
        progress: Json = {"token_budget": self._budget_cap, "since_log": since_log, "seconds": self.seconds}
        if self._job.training.get("minutes"):
            progress["last_step"] = self.state.max_steps
        if self._job.stream:
            progress["stream"] = self._job.stream.place(step * global_batch(self._job.training))
        if best and (best == step or checkpoints.at(best).path.is_dir()):
            self.state.best_model_checkpoint = str(checkpoints.at(best).path)
        self.store_flos()
        with checkpoints.writing(step, progress) if ranks.is_main() else nullcontext():
            aside = aside_of(checkpoints.at(step).path)
            ranks.wait_for_all()
            if self._job.train.recipe.lora and not self._sharded:
                # Left to itself, peft asks the Hub at every save whether the base's vocabulary has another size.
                ranks.on_main(lambda: self.model.save_pretrained(aside, save_embedding_layers=False))
            else:
                self.write_weights(str(aside))
            if self._has_wound_down():
                self.optimizer.state.clear()
            self.write_optimizer(str(aside))
            ranks.wait_for_all()
            if ranks.is_main():
                self.state.save_to_json(str(aside / "trainer_state.json"))
        ranks.on_main(lambda: checkpoints.rotate(self.args.save_total_limit, step, best))


@contextmanager
def build_trainer(
    model: PreTrainedModel, arguments: TrainingArguments, job: Job, checkpoint: Checkpoint | None = None
) -> Iterator[RunTrainer]:
    """The Trainer with our progress bar in place of its own output."""
    was_sharding = _USE_FSDP in os.environ
    trainer = RunTrainer(model, arguments, job, checkpoint.progress() if checkpoint else {})
    for callback in list(trainer.callback_handler.callbacks):
        if isinstance(callback, PrinterCallback | ProgressCallback) or "Notebook" in type(callback).__name__:
            trainer.remove_callback(callback)
    last_step = checkpoint.progress().get("last_step") if checkpoint else None
    trainer.add_callback(Pace(job.training.get("minutes"), last_step, job.later_training))
    progress = ProgressBar(hidden=bool(job.training.get("disable_tqdm")))
    trainer.add_callback(progress)
    try:
        yield trainer
    finally:
        progress.bar.close()
        if not was_sharding:  # accelerate has set it, and the process's next run would be taken for a sharded one.
            os.environ.pop(_USE_FSDP, None)


def load_for_training(
    examples: Examples, precision: torch.dtype, *, checkpoint: Checkpoint | None = None, shapes_only: bool = False
) -> PreTrainedModel:
    """Trained weights are always fp32. Under LoRA the frozen ones are in the `precision` of training.

    With `shapes_only` the file is mapped and not cast, which takes no memory of its own.
    """
    recipe, spec = examples.recipe, examples.spec
    dtype = precision if recipe.lora else torch.float32
    model, config = examples.task.load(stored_dtype(spec) if recipe.is_quantized or shapes_only else dtype), None
    if recipe.lora and checkpoint:
        config = checkpoint_config(checkpoint.path)
    elif recipe.lora:
        config = lora_config(model, spec, recipe.lora, unlearned_tokens(model, examples))
    elif (share := recipe.training.get("freeze")) is not None:
        freeze_lowest(model, share, trains_vocabulary=bool(spec.new_token_ids or unlearned_tokens(model, examples)))
    if not recipe.training.get("dropout", True):
        without_dropout(model)
    if recipe.is_quantized:
        quantize(model, spec.name, dtype, best_device(bool(recipe.training.get("use_cpu"))))
        release_memory()
    set_seed(examples.seed)
    return add_adapters(model, config).cpu() if config else model


def train_and_export(
    job: Job, folder: RunFolder, checkpoint: Checkpoint | None, *, callbacks: Sequence[TrainerCallback] = ()
) -> TrainingStats:
    release_memory()
    models, stats = _train(job, folder, checkpoint, callbacks)
    ranks.on_main(partial(export, models, job.train, folder))
    release_memory()
    return stats


def train_aside(job: Job, folder: RunFolder) -> None:
    """In a stage's own folder, from any checkpoint there. Once the model is exported, its checkpoints go."""
    checkpoint = ranks.on_main(lambda: next(folder.checkpoints.whole(), None))
    ranks.on_main(partial(folder.cut_log, checkpoint.step if checkpoint else 0))
    train_and_export(replace(job, is_aside=True), folder, checkpoint)
    ranks.on_main(partial(shutil.rmtree, folder.checkpoints.path, ignore_errors=True))


def export(models: list[Any], train: Examples, folder: RunFolder) -> None:
    """The model comes in a list so that it can be let go of before its base is loaded again."""
    recipe, spec, model = train.recipe, train.spec, models.pop()
    if recipe.lora:
        with folder_written_aside(folder.adapter) as aside:
            save_adapter(model, spec, aside)
        del model
        release_memory()
        # Into the weights as they were published, which training may have rounded to bf16.
        model = merge_adapters(train.task.load(stored_dtype(spec)), folder.adapter)
    # `model/` marks a run as usable, so it comes last.
    for name, part in sorted(train.task.exports(model).items(), key=lambda item: item[0] == folder.model.name):
        with folder_written_aside(folder.path / name) as aside:
            export_model(part, spec, stored_dtype(spec), aside)
            train.task.write_beside(aside)
    folder.note_export()


def _train(
    job: Job, folder: RunFolder, checkpoint: Checkpoint | None, callbacks: Sequence[TrainerCallback]
) -> tuple[list[Any], TrainingStats]:
    arguments = build_arguments(job.training, folder.checkpoints.path)
    # Every process helps to run a reference, or to fit a head.
    is_sent = sharding.is_sent_from_main(arguments) and not (job.train.task.needs_reference or job.train.spec.new_head)
    shapes_only = is_sent and not ranks.is_main()
    model = load_for_training(job.train, training_dtype(job.training), checkpoint=checkpoint, shapes_only=shapes_only)
    if job.train.task.needs_reference and not job.train[0].reference:
        job = _with_reference(job, model, arguments, may_be_asked=bool(callbacks))
    train, training = job.train, job.training
    if not checkpoint:
        train.task.start(model, train.shuffled())
        if job.head:
            job.head.softened(model).put_into(model)
        if job.adapter:
            restore_weights(model, job.adapter)
    with build_trainer(model, arguments, job, checkpoint) as trainer, ExitStack() as stack:
        if is_sent:
            sharding.send_from_main(trainer)
        of_compiling = stack.enter_context(compiled(model)) if training.get("torch_compile") else []
        for remark in (*of_compiling, *trainer.remarks()):
            logger.info(f"{train.spec.name}: {remark}.")
        if training.get("lr_scheduler_type") == "noam":
            trainer.lr_scheduler = noam_schedule(trainer.create_optimizer(), warmup_count(training, len(train)))
        interruption = Interruption()
        for callback in (*_callbacks(job, model, folder), *callbacks, interruption):
            trainer.add_callback(callback)
        try:
            with interruption.listening():
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint.path))
        except ImportError as error:  # An optimizer from another package.
            raise UserError(" ".join(str(error).split())) from error
        state = trainer.state
        keeps_best = arguments.load_best_model_at_end and state.best_model_checkpoint
        stats = TrainingStats(
            steps=state.global_step,
            best_step=state.best_global_step if keeps_best else None,
            tokens=state.num_input_tokens_seen,
            seconds=round(trainer.seconds, 1),
            peak_memory_mb=peak_memory_mb(arguments.device),
            precision=precision_name(training),
            processes=arguments.world_size,
        )
        model = _whole_model(trainer, train)
        trainer.accelerator.free_memory()
    ranks.on_main(partial(_check_last_step, model, train))
    if job.refit:
        job.refit(model).put_into(model)
    return [model], stats


def _with_reference(job: Job, model: PreTrainedModel, arguments: TrainingArguments, *, may_be_asked: bool) -> Job:
    """The model has not been trained or restored yet. Each set is run in the precision that it will be run in later."""
    if not (arguments.fsdp or arguments.deepspeed):
        model.to(arguments.device)
    dtype = training_dtype(job.training)
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        train = with_reference(model, job.train)
    has_curve = arguments.max_steps > 0 or arguments.num_train_epochs > 1
    evaluates = may_be_asked or has_curve or arguments.eval_on_start or arguments.eval_strategy != "no"
    return replace(job, train=train, validation=with_reference(model, job.validation) if evaluates else job.validation)


def with_any_reference(train: Examples) -> Examples:
    """For a trial step, which takes as long and fails as readily with made-up values."""
    return train.with_reference([(0.0, 0.0)] * len(train)) if train.task.needs_reference else train


def _callbacks(job: Job, model: PreTrainedModel, folder: RunFolder) -> list[TrainerCallback]:
    recipe = job.train.recipe
    eval_save = EvalSaveCallback(
        recovery=recipe.training.get("save_strategy") != "no",
        saves_last=not job.is_aside,
        for_curve=not job.is_aside and "eval_strategy" not in recipe.training and job.training["eval_strategy"] == "no",
        patience=job.training.get("early_stopping_patience"),
    )
    pruner = [Pruner(model, recipe.pruning)] if recipe.pruning and not recipe.pruning.speedup else []
    log = LogFile(folder, None if job.stream else len(job.train), global_batch(job.training))
    return [StepSeeds(job.train), *pruner, log, eval_save]


def _whole_model(trainer: RecipeTrainer, train: Examples) -> Any:
    """Sharded weights are gathered into a fresh copy on the first process's CPU. The others get None."""
    if not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)  # Every process must ask for them.
    if not ranks.is_main():
        return None
    model = load_for_training(train, torch.float32)
    model.load_state_dict(weights)
    return model


@without_cudnn_attention()
def _check_last_step(model: PreTrainedModel, train: Examples) -> None:
    """No loss has yet been computed with the weights that the last step left."""
    with torch.no_grad():
        loss = train.task.loss(model.eval()).sums(train.batch([0], model.device)).loss
    if not torch.isfinite(loss).all():
        raise RunFailed("The loss is not finite after the last step. Lower learning_rate and run again.")
