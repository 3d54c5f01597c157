"""Cross-entropy on the labelled tokens."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch, send
from hfrecipes.compute.head import SoftTargets, position_metrics
from hfrecipes.compute.probes import holds, is_mixture, probe_batch
from hfrecipes.compute.tokens import TokenModel, in_packed_order
from hfrecipes.errors import UserError
from hfrecipes.losses.base import Loss, OwnLoss, Sums, sum_by_example
from hfrecipes.modeling.compat import without_autocast


class Likelihood(Loss):
    def __init__(self, tokens: TokenModel, *, top_k: int | None = None, copy_weight: float = 1.0) -> None:
        self.tokens, self.top_k, self.copy_weight = tokens, top_k, copy_weight

    @property
    def takes_host_batches(self) -> bool:
        return self.tokens.takes_host_batches

    def train_with(self, own: OwnLoss) -> None:
        self.tokens.use_loss(own)

    def count(self, batch: Batch) -> Tensor:
        return (self.tokens.shape.targets(batch) != UNSCORED).sum()

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        return self.tokens.passes(batch, token_budget)

    def remarks(self) -> list[str]:
        return self.tokens.remarks()

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        return self._sums(batch, label_smoothing, None)

    def _sums(self, batch: Batch, smoothing: float, soft: SoftTargets | None) -> Sums:
        training = self.tokens.model.training
        top_k, weighted = None if training else self.top_k, training and self.copy_weight != 1
        found = self.tokens.token_logprobs(batch, summed=not weighted, smoothing=smoothing, top_k=top_k, soft=soft)
        loss = -found.logprobs
        if weighted:
            copies = _first_copies(batch, self.tokens.shape.model.config.is_encoder_decoder)
            weights = send(torch.where(copies, self.copy_weight, 1.0), loss.device)
            loss = (loss * in_packed_order(weights, found.row)).sum()
        return Sums(loss, sum_by_example(found.metrics, found.row, len(batch["labels"])))


def _first_copies(batch: Batch, is_encoder_decoder: bool) -> Tensor:
    """For each label, whether it is the target's first use of a token of the prompt, other than the end token."""
    copies = []
    for ids, mask, labels in zip(
        *(batch[name].tolist() for name in ("input_ids", "attention_mask", "labels")), strict=True
    ):
        target = [label for label in labels if label != UNSCORED]
        unused = set(ids[: sum(mask) - (0 if is_encoder_decoder else len(target))]) - set(target[-1:])
        for token in target:
            copies.append(token in unused)
            unused.discard(token)
    return torch.tensor(copies, dtype=torch.bool)


def has_router_loss(model: PreTrainedModel) -> bool:
    def probe() -> bool:
        forward, batch = without_autocast(model), probe_batch(model, [6])
        added, plain = (forward(**batch, output_router_logits=asked, use_cache=False).loss for asked in (True, False))
        return bool(added > plain)

    return is_mixture(model) and holds(model, probe)


class RoutedLikelihood(Likelihood):
    """For a mixture of experts. In training each example has a pass to itself, and is weighted by its labels.

    The router's loss is no sum over tokens: taken over a pass, it would depend on how the batch was divided.
    The metrics that are logged leave it out.
    """

    @property
    def takes_host_batches(self) -> bool:
        return False

    def train_with(self, own: OwnLoss) -> None:
        raise UserError("objective.loss does not go with a mixture's router loss. Leave it out, or add --lora.")

    def remarks(self) -> list[str]:
        return ["its router's loss is added for each example, so each has a forward pass to itself"]

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        if self.tokens.model.training:
            return [[at] for at in range(len(batch["labels"]))]
        return super().passes(batch, token_budget)

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        if not self.tokens.model.training or not self.count(batch):
            return super().sums(batch, label_smoothing)
        arranged = self.tokens.shape.padded(batch)
        labels = batch["labels"][:, : arranged.targets.shape[1]].contiguous()
        output = without_autocast(self.tokens.model)(**arranged.inputs, labels=labels, output_router_logits=True)
        scored = arranged.targets != UNSCORED
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(label_smoothing)):
            logits = output.logits[:, -scored.shape[1] :][scored]
            metrics = position_metrics(logits.float().log_softmax(1), arranged.targets[scored], label_smoothing, None)
        loss = output.loss * scored.sum() + (metrics["loss"] - metrics["nll"]).sum()
        return Sums(loss, sum_by_example(metrics, arranged.example[scored], len(labels)))
