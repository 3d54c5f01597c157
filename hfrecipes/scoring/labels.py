"""Scores models that predict a label or a number, for a text or for each of its tokens."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hfrecipes.scoring.batching import Batching, Rows
from hfrecipes.scoring.encoders import body_batching, packed_body, right_padded_lengths
from hfrecipes.scoring.head import position_figures
from hfrecipes.scoring.kernels import may_skip_positions
from hfrecipes.scoring.packing import padding_allowance, plan_passes
from hfrecipes.scoring.probes import found_once, logits_agree, probe_batch
from hfrecipes.scoring.shapes import Shape
from hfrecipes.scoring.statistics import class_metrics, correlations
from hfrecipes.scoring.sums import UNSCORED, Batch, Scorer, Sums, divide, sum_by_example, take_rows
from hfrecipes.scoring.tokens import bare_model, is_prompt_tuned
from hfrecipes.training.compat import without_autocast

_ALONG_TOKENS = frozenset({"input_ids", "attention_mask", "token_type_ids"})


class LabelScorer(Scorer):
    """The losses that transformers' classification heads use, as sums."""

    def __init__(self, model: Any, *, sharded: bool = False) -> None:
        self.model, self.config = model, model.config
        self.body = None if sharded or is_prompt_tuned(model) else bare_model(model).base_model
        self._bare = bare_model(model)

    @property
    def batching(self) -> Batching:
        """Of the whole classifier. Only its body is packed."""
        return Batching(Shape(self._bare), self._each_example, finds_end_by_padding=True)

    @property
    def packs(self) -> bool:
        return self.body is not None and found_once(self._bare, "packed body", self._packed_body_matches)

    def remarks(self) -> list[str]:
        return [] if self.body is None or self.packs else self.batching.remarks()

    def _each_example(self, batch: Batch, rows: Rows | None = None) -> list[Tensor]:
        if rows:
            raise NotImplementedError
        mask = batch["attention_mask"]
        logits = without_autocast(self.model)(input_ids=batch["input_ids"], attention_mask=mask).logits
        return [each if each.ndim == 1 else each[real.bool()] for each, real in zip(logits, mask, strict=True)]

    def _packed_body_matches(self) -> bool:
        """The head must not read the padding, where a packed body leaves zeros."""
        if not (self.batching.pads and body_batching(self.body).packs):
            return False
        batch = probe_batch(self._bare)
        with packed_body(self.body):
            found = torch.cat(self._each_example(batch))
        return logits_agree(found, torch.cat(self._each_example(batch)), self._bare.dtype)

    def _reads_first_only(self) -> bool:
        batch = probe_batch(self._bare)
        first = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"]) == 0
        return may_skip_positions(self._bare, first, lambda: torch.cat(self._each_example(batch)))

    @property
    def _is_regression(self) -> bool:
        return self.config.num_labels == 1 or self.config.problem_type == "regression"

    def _lengths(self, batch: Batch) -> list[int] | None:
        plain = self.body is not None and batch.keys() - {"labels"} <= _ALONG_TOKENS
        return right_padded_lengths(batch.get("attention_mask")) if plain else None

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        lengths = self._lengths(batch)
        if not lengths:
            return super().passes(batch, token_budget)
        if self.packs:
            return body_batching(self.body).passes([lengths], token_budget)
        if not self.batching.pads:
            return [[at] for at in range(len(lengths))]
        return plan_passes(lengths, token_budget, padding_allowance(self._bare.device))

    def logits(self, batch: Batch) -> Tensor:
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        lengths = self._lengths(batch)
        if not lengths:
            return without_autocast(self.model)(**inputs).logits.float()
        if len(lengths) > 1 and not self.batching.pads:
            return torch.cat([self.logits(take_rows(batch, [at])) for at in range(len(lengths))])
        padding = batch["attention_mask"].shape[1] - max(lengths)
        inputs = {name: values[:, : max(lengths)].contiguous() for name, values in inputs.items()}
        first_only = self.packs and found_once(self._bare, "first only", self._reads_first_only)
        with packed_body(self.body, first_only=first_only) if self.packs else nullcontext():
            logits = without_autocast(self.model)(**inputs).logits.float()
        return functional.pad(logits, (0, 0, 0, padding)) if logits.ndim == 3 else logits

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        labels, logits = batch["labels"], self.logits(batch)
        scored = (labels != UNSCORED).reshape(len(labels), -1)
        targets = labels.reshape(scored.shape)[scored]
        predicted = None
        if self._is_regression:
            predicted = logits.reshape(scored.shape)
            figures = {"loss": (predicted[scored] - targets).square()}
        elif labels.is_floating_point():
            logits = logits.reshape(scored.shape)[scored]
            loss = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
            figures = {"loss": loss, "accuracy": (logits > 0) == (targets > 0.5)}
        else:
            logits = logits.reshape(*scored.shape, -1)
            predicted = logits.argmax(-1)
            figures = position_figures(logits[scored].log_softmax(1), targets.long(), label_smoothing, top_k=None)
            del figures["nll"]  # Perplexity is for tokens.
        if not self.model.training and (usual := getattr(self.config, "usual_label", None)) is not None:
            baseline = {"loss": (targets - usual).square()} if self._is_regression else {"accuracy": targets == usual}
            figures |= {f"baseline_{name}": values for name, values in baseline.items()}
        details = {}
        if predicted is not None and scored.shape[1] == 1:
            pairs = {"predicted": predicted, "label": labels.reshape(scored.shape)}
            details = {name: values.float().masked_fill(~scored, torch.nan) for name, values in pairs.items()}
        return Sums(figures["loss"].sum(), sum_by_example(figures, torch.nonzero(scored)[:, 0], len(labels)), details)

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        if not details or not 0 < len(details["predicted"]) == len(details["label"]):  # A NaN is no prediction.
            return divide(totals)
        pairs = details["predicted"].numpy(), details["label"].numpy()
        return divide(totals) | (
            correlations(*pairs) if self._is_regression else class_metrics(*pairs, self.config.num_labels)
        )
