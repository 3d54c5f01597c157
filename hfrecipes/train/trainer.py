"""The one Trainer: it adds sums over micro-batches and ranks, and divides once."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch, send, take_rows, to_device
from hfrecipes.compute.gpu import fused_norms, without_cudnn_attention
from hfrecipes.compute.shapes import never_skip_positions
from hfrecipes.errors import RunFailed, UserError
from hfrecipes.evaluate.scores import Measurement
from hfrecipes.losses.base import Loss, Sums, in_batch_order
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.compat import replaced
from hfrecipes.modeling.hardware import takes_gpu_path
from hfrecipes.modeling.loading import bare_model
from hfrecipes.modeling.memory import token_budget
from hfrecipes.modeling.weights import can_restore, restore_weights
from hfrecipes.tasks.objective import Objective
from hfrecipes.train import compat
from hfrecipes.train.sharding import keep_tied_weights_together

logger = logging.getLogger("hfrecipes")

LOWEST_LOSS_SCALE = 2**-4


@dataclass
class MetricAccumulator:
    reduce: Callable[[Tensor], Tensor]
    """Sums a tensor over the processes."""
    sums: dict[str, Any] = field(default_factory=dict)
    """This process's metrics. They are replaced and never changed, so that a step can be taken back."""
    losses: list[tuple[int, Tensor]] = field(default_factory=list)
    """Those that have not been checked, each with its step."""

    def add(self, examples: Mapping[str, Tensor]) -> None:
        self.sums = self.sums | {name: self.sums.get(name, 0.0) + values.sum() for name, values in examples.items()}

    def own_sums(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.sums.items()}

    def take_totals(self, device: torch.device) -> dict[str, float]:
        """Of all processes."""
        own, self.sums = self.own_sums(), {}
        return dict(zip(own, self.reduce(torch.tensor(list(own.values()), device=device)).tolist(), strict=True))

    def first_diverged(self) -> int | None:
        """The step of the first unchecked loss that is not finite, in any process."""
        checked, self.losses = self.losses, []
        finite = self.reduce(torch.stack([loss for _, loss in checked])).isfinite().tolist() if checked else []
        return next((step for (step, _), is_finite in zip(checked, finite, strict=True) if not is_finite), None)


class RecipeTrainer(compat.HookedTrainer):
    """A drop-in for `transformers.Trainer` that logs and evaluates loss, perplexity and accuracy.

    It takes the Trainer's arguments. Without an `objective`, it infers the loss from the model's class.
    """

    def __init__(
        self,
        model: PreTrainedModel = None,
        args: Any = None,
        *rest: Any,
        objective: Objective | None = None,
        **kwargs: Any,
    ) -> None:
        if args is not None and args.n_gpu > 1:
            logger.warning("Using one GPU, since nn.DataParallel would multiply the batch. torchrun uses them all.")
            compat.use_one_gpu(args)
        use_cache = getattr(getattr(model, "config", None), "use_cache", True)
        super().__init__(model, args, *rest, **kwargs)
        self._refuse_unsupported()
        self._objective = objective
        self._budget_cap: int | None = None
        self._sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        self._evaluated: list[Sums] = []
        if self.is_fsdp_enabled:
            keep_tied_weights_together(self.accelerator, self.model)
        if not objective:
            infer_loss(self.model)  # It refuses a model of an unknown kind.
        self._built_loss: Loss | None = None
        # The Trainer has just switched the cache off, which would be saved and make generation slow.
        self.model.config.use_cache = use_cache
        self._accumulator = MetricAccumulator(partial(self.accelerator.reduce, reduction="sum"))
        self._uncounted_tokens: Tensor | int = 0
        self._step_so_far: list[Batch] = []

    def _refuse_unsupported(self) -> None:
        args = self.args
        if type(self).compute_loss is not RecipeTrainer.compute_loss:
            raise UserError("RecipeTrainer cannot honour an overridden compute_loss. Pass it as compute_loss_func.")
        unsupported = {
            "label_names": args.label_names not in (None, ["labels"]),
            "use_liger_kernel": args.use_liger_kernel,
            "torch_compile": args.torch_compile,
            "parallelism_config": args.parallelism_config,
            "predict_with_generate": getattr(args, "predict_with_generate", False),
            "average_tokens_across_devices=False": args.world_size > 1 and not args.average_tokens_across_devices,
        }
        for name, used in unsupported.items():
            if used:
                raise UserError(f"RecipeTrainer computes the loss itself and cannot honour {name}. Leave it out.")

    def _new_loss(self) -> Loss:
        if self._objective:
            return self._objective.training_loss(self.model, sharded=self._sharded)
        return infer_loss(self.model, sharded=self._sharded)()

    @property
    def _model_loss(self) -> Loss:
        if self._built_loss is None:
            self._built_loss = self._new_loss()
            self._token_budget = token_budget(self.model, self.args.device, half=self.args.bf16 or self.args.fp16)
        return self._built_loss

    @property
    def _budget(self) -> int:
        return min(self._token_budget, self._budget_cap or self._token_budget)

    def _passes(self, batch: Batch) -> list[list[int]]:
        if "labels" not in batch:
            raise UserError("The batch has no `labels`. Add that column, or use a collator that makes it.")
        # Sharded, every rank must run the same number of passes. A user's function may compare a batch's rows.
        if self._sharded or (self.compute_loss_func and self.model.training):
            return [list(range(len(batch["labels"])))]
        if self.args.neftune_noise_alpha and self.model.training:  # Its noise is scaled by the length of the row.
            return self._model_loss.passes(batch, 1)
        return self._model_loss.passes(batch, self._budget)

    def _halve_budget(self, batches: list[Batch]) -> bool:
        """False where that cannot help: no pass can be split further, or other ranks are waiting for this one."""
        before = [self._passes(batch) for batch in batches]
        while self.args.world_size == 1 and (cap := self._budget_cap or self._token_budget) > 1:
            self._budget_cap = cap // 2
            if [self._passes(batch) for batch in batches] != before:
                logger.warning(f"Out of memory. Going on with the same examples, {cap // 2:,} tokens at a time.")
                return True
        return False

    def _sums(self, model: nn.Module, batch: Batch) -> Sums:
        """Score a batch inside the wrapped module's `forward`, the only place where DDP's reducer is armed."""
        own_loss, module = self._model_loss, self.accelerator.unwrap_model(model)
        own_forward = module.forward
        found = []

        def forward(**inputs: Tensor) -> Tensor:
            # Only training is autocast: a score must not depend on the hardware.
            precision = self.accelerator.autocast() if module.training else nullcontext()
            with replaced(module, forward=own_forward), precision:
                found.append(own_loss.sums(batch, self.args.label_smoothing_factor))
            return found[0].loss

        with replaced(module, forward=forward):  # DDP and FSDP run nothing else.
            loss = model(**batch)
        return replace(found[0], loss=loss)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self.model_wrapped is self.model and not self._sharded:
            self.forget_preparation()
        if self.args.debug:
            never_skip_positions(bare_model(self.model))
        with without_cudnn_attention(), fused_norms(self.model) if takes_gpu_path(self.args.device) else nullcontext():
            result = super().train(*args, **kwargs)
        self._catch_up()
        return result

    def get_train_dataloader(self) -> Any:
        self._built_loss = None  # `model_init` makes a new model for each call of `train`.
        self._accumulator.sums = {}
        loader = super().get_train_dataloader()
        if takes_gpu_path(self.args.device):
            compat.keep_on_host(loader)
        return loader

    def move_inputs(self, inputs: Batch) -> Batch:
        plans_on_host = self.model.training and takes_gpu_path(self.args.device) and not self.compute_loss_func
        return inputs if plans_on_host and self._model_loss.takes_host_batches else super().move_inputs(inputs)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        batches = []
        for _, batch in zip(range(num_batches), epoch_iterator, strict=False):
            self._passes(batch)
            batches.append(self._without_repeats(dict(batch)))
        count = send(sum(map(self._model_loss.count, batches), torch.tensor(0)), device)
        if batches and not self._model_loss.takes_host_batches:
            batches, smoothing = [to_device(each, device) for each in batches], self.args.label_smoothing_factor
            with self.accelerator.autocast():
                batches = self._model_loss.whole_step(batches, self._budget, smoothing)
        self._step_so_far, self._logged_before_step = [], self._accumulator.sums
        return batches, self.accelerator.reduce(count, "sum").clamp(min=1)

    def _without_repeats(self, batch: Batch) -> Batch:
        """accelerate fills an epoch's last batch with repeated rows, to keep ranks in step. Unlabel them."""
        state = self.accelerator.gradient_state
        if self.args.world_size > 1 and state.end_of_dataloader and state.remainder > 0:
            first = max(0, state.remainder - self.args.process_index * len(batch["labels"]))
            return self._model_loss.without_rows_from(batch, first)
        return batch

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if not self.model.training:  # The passes depend on it.
            model.train()
        batches = [inputs]
        self._step_so_far.append(inputs)
        while True:
            try:
                loss = [self._accumulate(model, batch, num_items_in_batch) for batch in batches][-1]
                if not self._lower_loss_scale():
                    break
            except torch.OutOfMemoryError:
                if not self._halve_budget(self._step_so_far):
                    raise
            # The gradient so far is partial or infinite, so the whole step starts again.
            model.zero_grad()
            batches, self._accumulator.sums = self._step_so_far, self._logged_before_step
            torch.cuda.empty_cache()
        self._accumulator.losses.append((self.state.global_step + 1, loss))
        if not takes_gpu_path(self.args.device):
            self._catch_up()
        return loss

    def _lower_loss_scale(self) -> bool:
        """Whether a finished step's gradient overflowed in fp16. The scaler would skip that step, and lose its rows."""
        scaler = self.accelerator.scaler
        if scaler is None or not self.accelerator.sync_gradients:
            return False
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        largest = nn.utils.get_total_norm(gradients, math.inf)
        if (largest.full_tensor() if isinstance(largest, DTensor) else largest).isfinite():
            return False
        if scaler.get_scale() <= LOWEST_LOSS_SCALE:
            raise RunFailed(self._diverged(f"The gradient is not finite at step {self.state.global_step + 1}"))
        scaler.update(scaler.get_scale() / 2)
        return True

    def _catch_up(self) -> None:
        """Reads what the steps have left on the device. On a GPU, that waits for a log line or a checkpoint."""
        if step := self._accumulator.first_diverged():
            raise RunFailed(self._diverged(f"The loss is not finite at step {step}"))
        if self.args.world_size > 1 and isinstance(self._uncounted_tokens, Tensor):
            self.state.num_input_tokens_seen += int(
                self._accumulator.reduce(self._uncounted_tokens.to(self.args.device))
            )
            self._uncounted_tokens = 0

    def _accumulate(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any) -> Tensor:
        *early, last = self._passes(inputs)
        loss = torch.zeros((), device=self.args.device)
        for rows in early:
            with self.accelerator.no_sync(model):
                loss += super().training_step(model, take_rows(inputs, rows), num_items_in_batch)
        return loss + super().training_step(model, take_rows(inputs, last), num_items_in_batch)

    def _diverged(self, what: str) -> str:
        fix = "Lower it, or set fp16=false," if self.args.fp16 else "Lower it"
        return f"{what}, with learning_rate={self.args.learning_rate:g}. {fix} and run again."

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if return_outputs or self.compute_loss_func:  # They need the logits, which only the model's `forward` keeps.
            return super().compute_loss(model, dict(inputs), return_outputs, num_items_in_batch)
        sums = self._sums(model, inputs)
        if model.training:
            self._accumulator.add(sums.examples)
        if num_items_in_batch is None:
            return (sums.loss / self._model_loss.count(inputs).clamp(min=1)).sum()
        # DDP averages the ranks' gradients, and the count is already that of all ranks.
        return (sums.loss * self.args.world_size / num_items_in_batch).sum()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._accumulator.sums:
            self._catch_up()
            logs |= self._model_loss.metrics(self._accumulator.take_totals(self.args.device), {})
        super().log(logs, start_time)

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Any, Any, Any]:
        if "labels" in inputs:
            batch = self.move_inputs(dict(inputs))
            while True:
                try:
                    passes = self._passes(batch)
                    with torch.no_grad():
                        parts = [self._sums(model, take_rows(batch, rows)) for rows in passes]
                    break
                except torch.OutOfMemoryError:
                    if not self._halve_budget([batch]):
                        raise
            self._evaluated.append(self._from_all_ranks(in_batch_order(passes, parts)))
        if prediction_loss_only and not self.compute_loss_func:
            return None, None, None
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def _from_all_ranks(self, sums: Sums) -> Sums:
        """Less the rows that accelerate repeats to fill the last batch."""

        def gather(values: Tensor) -> Tensor:
            values = self.accelerator.pad_across_processes(values.to(self.args.device), dim=1, pad_index=math.nan)
            return self.accelerator.gather_for_metrics(values).cpu()

        if self.args.world_size == 1:
            return sums
        examples = {name: gather(values) for name, values in sums.examples.items()}
        return Sums(sums.loss, examples, {name: gather(values) for name, values in sums.details.items()})

    @without_cudnn_attention()
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._evaluated = []
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        for name, value in self._evaluated_metrics().items():
            # What `compute_metrics` and `compute_loss_func` gave wins.
            if f"{metric_key_prefix}_{name}" not in output.metrics or (name == "loss" and not self.compute_loss_func):
                output.metrics[f"{metric_key_prefix}_{name}"] = value
        return output

    def _evaluated_metrics(self) -> dict[str, float]:
        return Measurement.of(self._evaluated, self._model_loss).metrics

    def count_tokens(self, inputs: Batch) -> None:
        """Count the real tokens, a decoder's included, unless the user asked the Trainer for a count of its own."""
        if self.args.include_num_input_tokens_seen != "no" or "input_ids" not in inputs:
            super().count_tokens(inputs)
            return
        mask = inputs.get("attention_mask")
        tokens = (
            mask
            if mask is not None and mask.shape == inputs["input_ids"].shape
            else torch.ones_like(inputs["input_ids"])
        ).sum()
        if self.model.config.is_encoder_decoder and inputs["labels"].ndim == 2:
            tokens = tokens + self._model_loss.count(inputs)
        if self.args.world_size == 1:
            self.state.num_input_tokens_seen += int(tokens)
        else:
            self._uncounted_tokens = self._uncounted_tokens + tokens
            if not takes_gpu_path(self.args.device):
                self._catch_up()

    def write_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._check_before_saving()
        super().write_checkpoint(model, trial)

    def _check_before_saving(self) -> None:
        """Saving would also rotate the last good checkpoint away."""
        self._catch_up()
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        if not self._sharded and not all(torch.isfinite(weight).all() for weight in trained):
            raise RunFailed(self._diverged(f"The weights are not finite after step {self.state.global_step}"))

    def restore_from(self, checkpoint: str) -> bool:
        if self._sharded or not can_restore(self.model, Path(checkpoint)):
            return False
        restore_weights(self.model, Path(checkpoint))
        return True
