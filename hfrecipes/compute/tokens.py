"""The log-probability of each labelled token, by the fast path wherever that gives the model's own logits."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hfrecipes.compute.attention import PackedRow, half_precision
from hfrecipes.compute.batch import UNSCORED, Batch, send
from hfrecipes.compute.head import Head, SoftTargets, position_metrics
from hfrecipes.compute.kernels import Kernels, Tied, applies
from hfrecipes.compute.packing import padding_allowance, plan_passes
from hfrecipes.compute.probes import findings, found_once, logits_agree, probe_batch, probing, reach
from hfrecipes.compute.shapes import Arranged, Batching, CausalShape, Rows, Shape
from hfrecipes.errors import UserError, own_failure
from hfrecipes.modeling.compat import without_autocast
from hfrecipes.modeling.hardware import has_flash_kernel
from hfrecipes.modeling.loading import bare_model

logger = logging.getLogger("hfrecipes")


@dataclass(frozen=True)
class TokenLogprobs:
    logprobs: Tensor
    """One for each labelled position, or their sum. It has the gradient."""
    metrics: dict[str, Tensor]
    """`loss`, `nll` and `accuracy` at each labelled position."""
    row: Tensor
    """The batch row of each labelled position."""


def in_packed_order(values: Tensor, row: Tensor) -> Tensor:
    """One value for each label, from the batch's order to that of `TokenLogprobs`, whose `row` this is."""
    return values[send(row.argsort(stable=True).argsort(), values.device)]


class _ReachedHead(Exception):
    """Ends a model's `forward` before any logits are computed, and carries the head's input."""


def _stop_at_head(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    raise _ReachedHead(inputs[0])


class TokenModel:
    """A model that predicts tokens.

    Each shortcut is tried on a few tokens, and kept if it matches the model's own `forward`: the chunked head,
    packing, and the CPU's kernels. Sharded weights cannot be read directly, so `sharded` turns them all off.
    """

    def __init__(self, model: PreTrainedModel, shape: type[Shape], *, sharded: bool = False) -> None:
        self.model = model
        self.shape = shape(bare_model(model))
        self.head: Head | None = None
        self._own_loss: Callable[[Tensor, Tensor], Tensor] | None = None
        self._plain = sharded or is_prompt_tuned(model)
        if not self._plain:
            if "own forward" not in findings(model):
                self._check_own_forward()
                findings(model)["own forward"] = True
            head = Head.of(self.shape.model)
            self.head = head if head and found_once(model, "head", lambda: self._head_matches(head)) else None

    def use_loss(self, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        """In training, in place of the cross-entropy. It takes the logits, which the chunked head never keeps."""
        self._own_loss, self.head = loss, None

    @property
    def batching(self) -> Batching:
        return Batching(self.shape, self._each_example)

    @property
    def packs(self) -> bool:
        return not self._plain and self.batching.packs

    def remarks(self) -> list[str]:
        if self._plain:
            return []
        remarks = self.batching.remarks()
        if not (self.head or self._own_loss):
            remarks.append("its output head cannot be run in chunks, which takes more memory")
        return remarks

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        lengths = self.shape.lengths(batch)
        if lengths is None:
            return [list(range(len(batch["labels"])))]
        if passes := self.shape.passes(lengths, token_budget):
            return passes
        if not self._plain:
            return self.batching.passes(lengths, token_budget)
        sizes = [sum(sides) for sides in zip(*lengths, strict=True)]
        return plan_passes(sizes, token_budget, padding_allowance(batch["labels"].device))

    def token_logprobs(
        self,
        batch: Batch,
        *,
        summed: bool = False,
        smoothing: float = 0.0,
        top_k: int | None = None,
        soft: SoftTargets | None = None,
    ) -> TokenLogprobs:
        """`summed` saves the backward pass a second run of the head, where that is trained."""
        tied = self._tied()
        output, targets, row = self._at_labels(batch, tied)
        if soft:
            soft = replace(soft, output=in_packed_order(soft.output, row))
        if self.head:
            loss, metrics = self.head.cross_entropy(
                output, targets, smoothing, top_k, summed=summed, weight=tied.for_head if tied else None, soft=soft
            )
        else:
            metrics = position_metrics(output.float().log_softmax(1), targets, smoothing, top_k)
            loss = (
                self._own_loss(output.float(), targets) if self._own_loss and self.model.training else metrics["loss"]
            )
            loss = soft.loss(loss, output) if soft else loss
            loss = loss.sum() if summed else loss
        return TokenLogprobs(-loss, metrics, row)

    @torch.no_grad()
    def soft_targets(self, batch: Batch, weight: float, temperature: float) -> SoftTargets:
        """In the batch's order, since a student may pack its rows in another."""
        output, _, row = self._at_labels(batch)
        return SoftTargets(output[send(row.argsort(stable=True), output.device)], self.head, weight, temperature)

    def _at_labels(self, batch: Batch, tied: Tied | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The `_output` at each labelled position, its label, and its row of the batch."""
        lengths = None if self._plain else self.shape.lengths(batch)
        by_length = bool(lengths and self._attends_by_length(max(lengths[0])))
        rows = self.batching.rows(lengths, in_one=by_length) if lengths else None
        with self._kernels(tied):  # Packing runs an encoder-decoder's encoder.
            arranged = self._arranged(batch, rows, by_length=by_length)
        scored = arranged.targets != UNSCORED
        with self._kernels(tied, scored):
            output = self._output(arranged)
        # By their places, since the device would have to be asked how many a mask picks.
        output = output.flatten(0, 1).index_select(0, send(scored.flatten().nonzero()[:, 0], output.device))
        return output, send(arranged.targets[scored], output.device), arranged.example[scored]

    @property
    def takes_host_batches(self) -> bool:
        return self.shape.is_probed and not self._plain

    def _arranged(self, batch: Batch, rows: Rows | None, *, by_length: bool = False) -> Arranged:
        if not rows:
            return self.shape.padded(batch)
        lengths = self.shape.lengths(batch) or []
        arranged = self.shape.packed(batch, lengths, rows)
        if by_length:
            arranged.inputs["attention_mask"] = PackedRow.of(lengths[0], self.shape.model.device)
        return arranged

    def _attends_by_length(self, longest: int) -> bool:
        """The flash kernel takes half precision and no dropout. Without it, a mask costs less than a call each."""
        model, config = self.shape.model, self.shape.model.config.get_text_config()
        if not (has_flash_kernel(model.device) and isinstance(self.shape, CausalShape) and self.packs):
            return False
        dtype = half_precision(model.get_input_embeddings().weight)
        drops = model.training and any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
        if longest > reach(model) or drops or (model.device.type == "cuda" and not dtype):
            return False

        def probe() -> bool:
            batch = probe_batch(model)
            with torch.autocast(model.device.type, dtype, enabled=bool(dtype)):
                packed = self._arranged(batch, [list(range(len(batch["labels"])))], by_length=True)
                found, expected = self._output(packed)[packed.targets != UNSCORED], self._each_example(batch, None)
            return logits_agree(found, torch.cat(expected), dtype or model.dtype)

        is_new, works = ("by length", dtype) not in findings(model), found_once(model, ("by length", dtype), probe)
        if is_new and not works:
            logger.info("This model's attention needs a mask over packed rows here, which is slower.")
        return works

    def _tied(self) -> Tied | None:
        if not (self.head and self.head.linear is self.head.plain and applies(self.shape.model)):
            return None
        weight = self.shape.model.get_input_embeddings().weight
        return Tied(weight) if weight is self.head.linear.weight and weight.requires_grad else None

    def _kernels(self, tied: Tied | None, needed: Tensor | None = None) -> AbstractContextManager[Any]:
        if self._plain:
            return Kernels(self.shape.model) if applies(self.shape.model) else nullcontext()
        skips = self.head and self.batching.may_skip_positions(lambda batch: self.shape.targets(batch) != UNSCORED)
        return self.batching.kernels(needed if skips else None, tied)

    def _logits(self, arranged: Arranged) -> Tensor:
        # Prompt tuning puts virtual tokens in front.
        return without_autocast(self.model)(**arranged.inputs).logits[:, -arranged.targets.shape[1] :]

    def _output(self, arranged: Arranged) -> Tensor:
        """The logits, or where the head is chunked, its input."""
        try:
            with self.head.linear.register_forward_pre_hook(_stop_at_head) if self.head else nullcontext():
                return self._logits(arranged)
        except _ReachedHead as reached:
            return reached.args[0]

    def _each_example(self, batch: Batch, rows: Rows | None) -> list[Tensor]:
        arranged = self._arranged(batch, rows)
        output, scored = self._output(arranged), arranged.targets != UNSCORED
        return [output[scored & (arranged.example == at)] for at in range(len(batch["labels"]))]

    def _check_own_forward(self) -> None:
        model, name = self.shape.model, type(self.shape.model).__name__
        batch, changed = probe_batch(model, [6]), probe_batch(model, [6], seed=1)
        changed["input_ids"][:, :3] = batch["input_ids"][:, :3]
        with probing(self.model), own_failure(model):
            logits = self._logits(self.shape.padded(batch))
            if isinstance(self.shape, CausalShape) and self.shape.is_probed and logits.isfinite().all():
                earlier = self._logits(self.shape.padded(changed))[:, :3]
                if not logits_agree(earlier, logits[:, :3], model.dtype):
                    raise UserError(
                        f"{name} sees the tokens that it is to predict, so its loss would mean nothing. "
                        "Choose a model that reads from left to right."
                    )

    def _head_matches(self, head: Head) -> bool:
        """With logits far larger than the model's own, on which any cap or scale shows."""
        padded, raw = self.shape.padded(probe_batch(self.shape.model)), []

        def add_noise(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
            noise = torch.randn(head.plain.out_features, generator=torch.Generator().manual_seed(0))
            raw.append(output + 30 * noise.to(output))
            return raw[-1].clone()

        with head.linear.register_forward_hook(add_noise):
            expected = self._logits(padded)
        if len(raw) != 1 or not logits_agree(head.finish(raw[0]), expected, self.shape.model.dtype):
            return False
        self.head = head
        return self._output(padded).shape[:2] == padded.targets.shape


def is_prompt_tuned(model: PreTrainedModel) -> bool:
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
