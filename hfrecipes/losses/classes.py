"""The loss of a model that predicts a label or a number, for a text or for each of its tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch
from hfrecipes.compute.encoders import Classifier
from hfrecipes.compute.head import position_metrics
from hfrecipes.losses.base import Loss, OwnLoss, Sums, divide, sum_by_example
from hfrecipes.metrics.classification import Calibration, class_metrics, correlations


class ClassLoss(Loss):
    """The losses that transformers' classification heads use, as sums."""

    def __init__(self, model: PreTrainedModel, *, sharded: bool = False) -> None:
        self.model, self.config = model, model.config
        self.classifier = Classifier(model, sharded=sharded)
        self.own: OwnLoss | None = None
        self.class_weights: list[float] | None = None

    def train_with(self, own: OwnLoss) -> None:
        self.own = own

    @property
    def is_regression(self) -> bool:
        return self.config.num_labels == 1 or self.config.problem_type == "regression"

    def scored(self, labels: Tensor) -> Tensor:
        """In regression -100 is a number like any other."""
        return ~labels.isnan() if self.is_regression else labels != UNSCORED

    def count(self, batch: Batch) -> Tensor:
        return self.scored(batch["labels"]).sum()

    def without_rows_from(self, batch: Batch, first: int) -> Batch:
        if not self.is_regression:
            return super().without_rows_from(batch, first)
        labels = batch["labels"].to(torch.float32, copy=True)
        labels[first:] = torch.nan
        return batch | {"labels": labels}

    def whole_step(self, batches: list[Batch], token_budget: int, label_smoothing: float) -> list[Batch]:
        return [self.classifier.with_strongest_pieces(batch) for batch in batches]

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        return self.classifier.passes(batch, token_budget)

    def remarks(self) -> list[str]:
        return self.classifier.remarks()

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        return self.of_logits(self.classifier.logits(batch), batch["labels"], label_smoothing)

    def of_logits(self, logits: Tensor, labels: Tensor, label_smoothing: float) -> Sums:
        scored = self.scored(labels).reshape(len(labels), -1)
        targets = labels.reshape(scored.shape)[scored]
        predicted, confidence = None, {}
        has_several = labels.is_floating_point() and not self.is_regression
        if self.is_regression:
            predicted = logits.reshape(scored.shape)
            logits = predicted[scored]
            metrics = {"loss": (logits - targets).square()}
        elif has_several:
            logits = logits.reshape(scored.shape)[scored]
            loss = functional.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none")
            metrics = {"loss": loss, "accuracy": (logits > 0) == (targets > 0.5)}
        else:
            logits = logits.reshape(*scored.shape, -1)
            predicted = logits.argmax(-1)
            if calibration := Calibration.of(vars(self.config)):
                confidence = {"confidence": (logits.detach() / calibration.temperature).softmax(-1).amax(-1)}
            logits = logits[scored]
            metrics = position_metrics(logits.log_softmax(1), targets.long(), label_smoothing, top_k=None)
            del metrics["nll"]  # Perplexity is for tokens.
        if not self.model.training and (usual := getattr(self.config, "usual_label", None)) is not None:
            baseline = {"loss": (targets - usual).square()} if self.is_regression else {"accuracy": targets == usual}
            metrics |= {f"baseline_{name}": values for name, values in baseline.items()}
        details = {}
        if predicted is not None and scored.shape[1] == 1:
            pairs = {"predicted": predicted, "label": labels.reshape(scored.shape), **confidence}
            details = {name: values.float().masked_fill(~scored, torch.nan) for name, values in pairs.items()}
        losses = metrics["loss"]
        if self.model.training and self.own and has_several:  # They keep their columns.
            losses = self.own(logits.reshape(-1, labels.shape[1]), labels[scored.all(1)])
        elif self.model.training and self.own:
            losses = self.own(logits, targets)
        if self.model.training and self.class_weights:
            losses = losses * losses.new_tensor(self.class_weights)[targets]
        return Sums(losses.sum(), sum_by_example(metrics, torch.nonzero(scored)[:, 0], len(labels)), details)

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        if not details or not 0 < len(details["predicted"]) == len(details["label"]):  # A NaN is no prediction.
            return divide(totals)
        pairs = details["predicted"].numpy(), details["label"].numpy()
        return divide(totals) | (
            correlations(*pairs) if self.is_regression else class_metrics(*pairs, self.config.num_labels)
        )
