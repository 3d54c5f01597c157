"""Scores a mixture of experts, whose own loss has a term that keeps its experts evenly used."""

from typing import Any

import torch

from hfrecipes.scoring.head import position_figures
from hfrecipes.scoring.probes import holds, is_mixture, probe_batch
from hfrecipes.scoring.sums import UNSCORED, Batch, Sums, sum_by_example
from hfrecipes.scoring.tokens import TokenScorer
from hfrecipes.training.compat import without_autocast


def has_router_loss(model: Any) -> bool:
    def probe() -> bool:
        forward, batch = without_autocast(model), probe_batch(model, [6])
        added, plain = (forward(**batch, output_router_logits=asked, use_cache=False).loss for asked in (True, False))
        return bool(added > plain)

    return is_mixture(model) and holds(model, probe)


class RoutedScorer(TokenScorer):
    """In training, each example has a pass to itself, and is weighted by its labels as any other is.

    The router's loss is no sum over tokens: taken over a pass, it would depend on how the batch was divided.
    The figures that are logged leave it out.
    """

    def remarks(self) -> list[str]:
        return ["its router's loss is added for each example, so each has a forward pass to itself"]

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        if self.model.training:
            return [[at] for at in range(len(batch["labels"]))]
        return super().passes(batch, token_budget)

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        if not self.model.training or not self.count(batch):
            return super().sums(batch, label_smoothing)
        arranged = self.shape.padded(batch)
        labels = batch["labels"][:, : arranged.targets.shape[1]].contiguous()
        output = without_autocast(self.model)(**arranged.inputs, labels=labels, output_router_logits=True)
        scored = arranged.targets != UNSCORED
        with torch.set_grad_enabled(torch.is_grad_enabled() and bool(label_smoothing)):
            logits = output.logits[:, -scored.shape[1] :][scored]
            figures = position_figures(logits.float().log_softmax(1), arranged.targets[scored], label_smoothing, None)
        loss = output.loss * scored.sum() + (figures["loss"] - figures["nll"]).sum()
        return Sums(loss, sum_by_example(figures, arranged.example[scored], len(labels)))
