"""Another loss, mixed in training with the distance from a teacher. Scores and logged metrics are the labels' alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch
from hfrecipes.compute.encoders import Classifier
from hfrecipes.compute.head import SoftTargets
from hfrecipes.compute.tokens import TokenModel
from hfrecipes.errors import UserError
from hfrecipes.losses.base import Loss, Sums
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.losses.likelihood import Likelihood

STATES_WEIGHT = 8


@dataclass(frozen=True)
class DistillationConfig:
    teacher: PreTrainedModel
    weight: float
    temperature: float
    layers: Sequence[int] = ()
    """Where a classifier was cut from its teacher: for each of its layers, the teacher's whose output it learns."""

    def added_to(self, own: Loss) -> Loss:
        if isinstance(own, ClassLoss):
            return ClassDistillation(own, self)
        if type(own) is Likelihood:
            return TokenDistillation(own, self)
        raise UserError(
            f"A teacher cannot be added to this model's loss, {type(own).__name__}. "
            "Leave out --teacher, and for pruning set pruning.from_dense=false."
        )


class TokenDistillation(Likelihood):
    def __init__(self, own: Likelihood, distillation: DistillationConfig) -> None:
        super().__init__(own.tokens, top_k=own.top_k, copy_weight=own.copy_weight)
        self.distillation, self.teacher = distillation, TokenModel(distillation.teacher, type(own.tokens.shape))

    @property
    def takes_host_batches(self) -> bool:
        return self.tokens.takes_host_batches and self.teacher.takes_host_batches

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        """The teacher may be the one that cannot take padding."""
        return max((each.passes(batch, token_budget) for each in (self.tokens, self.teacher)), key=len)

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        if not self.tokens.model.training:
            return super().sums(batch, label_smoothing)
        soft = self.teacher.soft_targets(batch, self.distillation.weight, self.distillation.temperature)
        return self._sums(batch, label_smoothing, soft)


class ClassDistillation(ClassLoss):
    def __init__(self, labelled: ClassLoss, distillation: DistillationConfig) -> None:
        self.model, self.config, self.classifier = labelled.model, labelled.config, labelled.classifier
        self.labelled, self.distillation, self.teacher = labelled, distillation, Classifier(distillation.teacher)

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        return self.labelled.metrics(totals, details)

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        """Where the batch has the teacher's logits as its `reference`, the teacher need not run."""
        if not self.model.training:
            return self.labelled.sums(batch, label_smoothing)
        labels, weight = batch["labels"], self.distillation.weight
        logits, states = self._run(self.classifier, batch)
        with torch.no_grad():
            taught, taught_states = (batch["reference"], []) if "reference" in batch else self._run(self.teacher, batch)
        sums, scored = self.labelled.of_logits(logits, labels, label_smoothing), self.scored(labels)
        loss = (1 - weight) * sums.loss + weight * self._distance(logits, taught, labels)[scored].sum()
        if states:
            wanted = [taught_states[at] for at in self.distillation.layers]
            errors = _relative_errors(states, wanted, batch["attention_mask"])
            loss = loss + weight * STATES_WEIGHT * (errors * scored.reshape(len(labels), -1).sum(1)).sum()
        return replace(sums, loss=loss)

    def _run(self, classifier: Classifier, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        if self.distillation.layers and self.classifier.batching.pads and self.teacher.batching.pads:
            return classifier.logits_and_states(batch)
        return classifier.logits(batch), []

    def _distance(self, logits: Tensor, taught: Tensor, labels: Tensor) -> Tensor:
        """For each label. One of several is a choice between two classes."""
        if self.is_regression:
            return (logits - taught).square().reshape(labels.shape)
        if labels.is_floating_point():
            logits, taught = (functional.pad(each[..., None], (0, 1)) for each in (logits, taught))
        soft = SoftTargets(taught.flatten(0, -2), None, 1.0, self.distillation.temperature)
        return soft.loss(logits.new_zeros(()), logits.flatten(0, -2)).reshape(labels.shape)


def _relative_errors(states: Sequence[Tensor], wanted: Sequence[Tensor], mask: Tensor) -> Tensor:
    """Each example's squared error over the teacher's squared length, as a mean over its tokens and the layers."""
    pairs = zip(states, wanted, strict=True)
    errors = torch.stack([(own - its).square().sum(1) / its.square().sum(1).clamp(min=1e-6) for own, its in pairs])
    return errors.new_zeros(len(mask)).index_add(0, mask.nonzero()[:, 0], errors.mean(0)) / mask.sum(1)
