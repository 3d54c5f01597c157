"""The part of the Trainer that scores batches: the model's loss, passes that fit in memory, and evaluation."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hfrecipes.compute.batch import Batch, take_rows
from hfrecipes.compute.kernels import replaced_forward
from hfrecipes.errors import UserError
from hfrecipes.evaluate.scores import Measurement
from hfrecipes.losses.base import Loss, Sums, in_batch_order
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.memory import token_budget
from hfrecipes.tasks.objective import Objective
from hfrecipes.train import compat

logger = logging.getLogger("hfrecipes")


class ScoringTrainer(compat.HookedTrainer):
    """The base of `RecipeTrainer`, which calls `_choose_loss` once the model is ready."""

    def __init__(self, *args: Any, objective: Objective | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._objective = objective
        self._extend_loss: Callable[[Loss], Loss] = lambda loss: loss
        self._more_metrics: Callable[[], dict[str, float]] = dict
        self._budget_cap: int | None = None
        self._sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        self._evaluated: list[Sums] = []

    def _choose_loss(self) -> None:
        self._build_loss: Callable[[], Loss] = (
            partial(self._objective.training_loss, self.model, sharded=self._sharded)
            if self._objective
            else infer_loss(self.model, sharded=self._sharded)
        )
        self._built_loss: Loss | None = None

    @property
    def _model_loss(self) -> Loss:
        if self._built_loss is None:
            self._built_loss = self._extend_loss(self._build_loss())
            self._token_budget = token_budget(self.model, self.args.device)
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
            with replaced_forward(module, own_forward), precision:
                found.append(own_loss.sums(batch, self.args.label_smoothing_factor))
            return found[0].loss

        with replaced_forward(module, forward):
            loss = model(**batch)
        return replace(found[0], loss=loss)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        with self._keeping_last_batch():
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        with self._keeping_last_batch():
            return super().get_test_dataloader(test_dataset)

    @contextmanager
    def _keeping_last_batch(self) -> Iterator[None]:
        """`dataloader_drop_last` is for training. A score is of all rows."""
        asked, self.args.dataloader_drop_last = self.args.dataloader_drop_last, False
        try:
            yield
        finally:
            self.args.dataloader_drop_last = asked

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
        for name, value in (Measurement.of(self._evaluated, self._model_loss).metrics | self._more_metrics()).items():
            # What `compute_metrics` and `compute_loss_func` gave wins.
            if f"{metric_key_prefix}_{name}" not in output.metrics or (name == "loss" and not self.compute_loss_func):
                output.metrics[f"{metric_key_prefix}_{name}"] = value
        return output
