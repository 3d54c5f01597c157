"""Scores models that predict a label or a number, for a text or for each of its tokens."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hfrecipes.scoring.encoders import encoder_passes, packed_body, right_padded_lengths
from hfrecipes.scoring.head import position_figures
from hfrecipes.scoring.redirect import without_autocast
from hfrecipes.scoring.statistics import class_metrics, correlations
from hfrecipes.scoring.sums import UNSCORED, Batch, Scorer, Sums, divide, sum_by_example
from hfrecipes.scoring.tokens import bare_model, is_prompt_tuned

_ALONG_TOKENS = frozenset({"input_ids", "attention_mask", "token_type_ids"})


class LabelScorer(Scorer):
    """The losses that transformers' classification heads use, as sums."""

    def __init__(self, model: Any, *, sharded: bool = False) -> None:
        self.model, self.config = model, model.config
        self.body = None if sharded or is_prompt_tuned(model) else bare_model(model).base_model
        kind = type(bare_model(model))  # A user's subclass may pool in its own way.
        self._reads_first = kind.__module__.startswith("transformers.") and "Sequence" in kind.__name__

    @property
    def _is_regression(self) -> bool:
        return self.config.num_labels == 1 or self.config.problem_type == "regression"

    def _lengths(self, batch: Batch) -> list[int] | None:
        plain = self.body is not None and batch.keys() - {"labels"} <= _ALONG_TOKENS
        return right_padded_lengths(batch.get("attention_mask")) if plain else None

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        lengths = self._lengths(batch)
        return encoder_passes(self.body, lengths, token_budget) if lengths else super().passes(batch, token_budget)

    def logits(self, batch: Batch) -> Tensor:
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        lengths = self._lengths(batch)
        if lengths and batch.get("labels", torch.empty(0)).ndim == 1:
            inputs = {name: values[:, : max(lengths)].contiguous() for name, values in inputs.items()}
        with packed_body(self.body, first_only=self._reads_first) if lengths else nullcontext():
            return without_autocast(self.model)(**inputs).logits.float()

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
