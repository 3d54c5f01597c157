"""Scores models that predict a label or a number, for a text or for each of its tokens."""

from typing import Any

import torch
from torch.nn import functional

from hfrecipes.scoring.head import position_figures
from hfrecipes.scoring.redirect import without_autocast
from hfrecipes.scoring.sums import UNSCORED, Batch, Scorer, Sums, sum_by_example


class LabelScorer(Scorer):
    """The losses that transformers' classification heads use, as sums."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        labels, config = batch["labels"], self.model.config
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        logits = without_autocast(self.model)(**inputs).logits.float()
        scored = (labels != UNSCORED).reshape(len(labels), -1)
        targets = labels.reshape(scored.shape)[scored]
        if config.num_labels == 1 or config.problem_type == "regression":
            figures = {"loss": (logits.reshape(scored.shape)[scored] - targets).square()}
        elif labels.is_floating_point():
            logits = logits.reshape(scored.shape)[scored]
            loss = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
            figures = {"loss": loss, "accuracy": (logits > 0) == (targets > 0.5)}
        else:
            log_probs = logits.reshape(*scored.shape, -1)[scored].log_softmax(1)
            figures = position_figures(log_probs, targets.long(), label_smoothing, top_k=None)
            del figures["nll"]  # Perplexity is for tokens.
        example = torch.nonzero(scored)[:, 0]
        return Sums(figures["loss"].sum(), sum_by_example(figures, example, len(labels)))
