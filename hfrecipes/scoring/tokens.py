"""Scores models that predict tokens, by the tuned path wherever it gives the model's own logits."""

import logging
from typing import Any

import torch
from torch import Tensor

from hfrecipes.scoring.head import Head, position_figures
from hfrecipes.scoring.kernels import cpu_kernels
from hfrecipes.scoring.packing import padding_allowance, plan_passes
from hfrecipes.scoring.redirect import replaced_forward, without_autocast
from hfrecipes.scoring.shapes import Arranged, Shape
from hfrecipes.scoring.sums import UNSCORED, Batch, Scorer, Sums, sum_by_example

logger = logging.getLogger("hfrecipes")


class TokenScorer(Scorer):
    """Cross-entropy on the labelled positions.

    Two shortcuts are each tried on a few tokens, and kept if they match the model's own `forward`: the
    chunked head, and packing. Sharded weights cannot be read directly, so `sharded` turns both off.
    """

    def __init__(self, model: Any, shape: type[Shape], *, top_k: int | None = None, sharded: bool = False) -> None:
        self.model, self.top_k = model, top_k
        self.shape = shape(bare_model(model))
        self.head: Head | None = None
        self.packs = False
        if not sharded and not is_prompt_tuned(model):
            self._try_shortcuts()

    def count(self, batch: Batch) -> Tensor:
        return (self.shape.targets(batch) != UNSCORED).sum()

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        lengths = self.shape.lengths(batch)
        if lengths is None:
            return super().passes(batch, token_budget)
        allowance = None if self.packs else padding_allowance(batch["labels"].device)
        return plan_passes([sum(sides) for sides in zip(*lengths, strict=True)], token_budget, allowance)

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        lengths = self.shape.lengths(batch) if self.packs else None
        tied = self.head.linear.weight if self.head else None
        with cpu_kernels(self.shape.model, tied):  # Packing runs an encoder-decoder's encoder.
            arranged = self.shape.packed(batch, lengths) if lengths else self.shape.padded(batch)
        scored = arranged.targets != UNSCORED
        with cpu_kernels(self.shape.model, tied, scored if self.head else None):
            output = self._hidden(arranged, self.head) if self.head else self._logits(arranged)
        targets = arranged.targets[scored]
        top_k = None if self.model.training else self.top_k
        if self.head:
            loss, figures = self.head.cross_entropy(output[scored], targets, label_smoothing, top_k)
        else:
            log_probs = output[scored].float().log_softmax(1)
            figures = position_figures(log_probs, targets, label_smoothing, top_k)
            loss = figures["loss"].sum()
        return Sums(loss, sum_by_example(figures, arranged.example[scored], len(batch["labels"])))

    def _logits(self, arranged: Arranged) -> Tensor:
        # Prompt tuning puts virtual tokens in front.
        return without_autocast(self.model)(**arranged.inputs).logits[:, -arranged.targets.shape[1] :]

    def _hidden(self, arranged: Arranged, head: Head) -> Tensor:
        """The head's input, from the model's own `forward` with a head that computes nothing."""
        seen = []

        def capture(hidden: Tensor) -> Tensor:
            seen.append(hidden)
            return hidden.new_empty(len(hidden), 0, head.linear.out_features)

        with replaced_forward(head.linear, capture):
            without_autocast(self.model)(**arranged.inputs)
        (hidden,) = seen
        return hidden

    def _try_shortcuts(self) -> None:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                batch = _probe_batch(self.shape.model)
                padded = self.shape.padded(batch)
                expected = _in_order(padded, self._logits(padded))
                head = Head.of(self.shape.model)
                self.head = head if head and self._head_matches(head, padded, expected) else None
                self.packs = self.shape.may_pack() and self._packing_matches(batch, expected)
        finally:
            for module, mode in modes.items():
                module.training = mode
        if not self.head:
            logger.info("This model's output head cannot be run in chunks, so it needs more memory than usual.")

    def _head_matches(self, head: Head, padded: Arranged, expected: Tensor) -> bool:
        try:
            logits = head.finish(head.linear(_in_order(padded, self._hidden(padded, head))))
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False
        return logits_agree(logits, expected, self.shape.model.dtype)

    def _packing_matches(self, batch: Batch, expected: Tensor) -> bool:
        try:
            packed = self.shape.packed(batch, self.shape.lengths(batch) or [], rows=[[0, 1], [2]])
            logits = _in_order(packed, self._logits(packed))
        except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):
            return False
        return logits_agree(logits, expected, self.shape.model.dtype)


def bare_model(model: Any) -> Any:
    """The transformers model inside a `PeftModel`, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_prompt_tuned(model: Any) -> bool:
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def logits_agree(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Whether two sets of logits differ by no more than rounding in `dtype` explains."""
    if actual.shape != expected.shape:
        return False
    tf32 = actual.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = 5e-2 if torch.finfo(dtype).bits < 32 else 5e-3 if tf32 else 1e-4
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _in_order(arranged: Arranged, values: Tensor) -> Tensor:
    scored = arranged.targets != UNSCORED
    return values[scored][arranged.example[scored].argsort(stable=True)]


def _probe_batch(model: Any) -> Batch:
    # Ids from the middle of the vocabulary, since special tokens sit at its ends.
    size = model.config.get_text_config().vocab_size
    ids = torch.randint(size // 4, size // 2 + 1, (3, 6), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(6) < torch.tensor([[4], [5], [6]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, UNSCORED)}
    return {name: values.to(model.device) for name, values in batch.items()}
