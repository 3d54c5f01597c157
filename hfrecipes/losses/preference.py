"""Direct preference optimisation (Rafailov, Sharma, Mitchell, Ermon, Manning and Finn, NeurIPS 2023)."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from hfrecipes.compute.batch import UNSCORED, Batch, take_rows
from hfrecipes.compute.packing import plan_passes
from hfrecipes.compute.tokens import TokenModel
from hfrecipes.errors import UserError
from hfrecipes.losses.base import Loss, Sums, divide, safe_exp, sum_by_example


class PreferenceLoss(Loss):
    """A batch is (pairs, 2, tokens): the chosen reply and the rejected one, each after the prompt.

    Its `reference` has the two replies' log-probabilities under the starting model. Only that model itself is
    scored without one.
    """

    def __init__(self, tokens: TokenModel, beta: float) -> None:
        self.tokens, self.beta = tokens, beta

    def count(self, batch: Batch) -> Tensor:
        return (batch["labels"] != UNSCORED).flatten(1).any(1).sum()

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        return plan_passes(batch["attention_mask"].sum((1, 2)).tolist(), token_budget, None)

    def remarks(self) -> list[str]:
        return self.tokens.remarks()

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        """`label_smoothing` is the share of pairs taken to be the wrong way round."""
        if self.tokens.model.training and "reference" not in batch:
            raise UserError("Prefer trains against the starting model's `reference`. Use `hfrecipes run prefer`.")
        replies = {name: batch[name].flatten(0, 1) for name in ("input_ids", "attention_mask", "labels")}
        logprobs = torch.zeros(len(replies["labels"]), device=replies["labels"].device)
        # Some models cannot share a forward pass. The two replies still go into one backward pass.
        for rows in self.tokens.passes(replies, replies["labels"].numel()):
            found = self.tokens.token_logprobs(take_rows(replies, rows))
            logprobs = logprobs.index_add(0, found.row.new_tensor(rows)[found.row], found.logprobs)
        logprobs, lengths = logprobs.view(-1, 2), (batch["labels"] != UNSCORED).sum(2)
        rewards = self.beta * (logprobs - batch.get("reference", logprobs.detach()))
        margin = rewards[:, 0] - rewards[:, 1]
        loss = -(1 - label_smoothing) * functional.logsigmoid(margin) - label_smoothing * functional.logsigmoid(-margin)
        metrics = {
            "loss": loss,
            "reward_accuracy": _wins(margin),
            "reward_margin": margin,
            "chosen_nll": -logprobs[:, 0],
            "chosen_tokens": lengths[:, 0],
        }
        if not self.tokens.model.training:
            metrics["baseline_reward_accuracy"] = _wins(lengths[:, 0] - lengths[:, 1])
        real = lengths.any(1)  # A pair with no label is a repeat that fills a batch.
        sums = sum_by_example({name: each[real] for name, each in metrics.items()}, real.nonzero()[:, 0], len(real))
        return Sums(loss[real].sum(), sums, {"reference": logprobs})

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        """`perplexity` is that of the chosen replies, which this loss is free to make worse."""
        means = divide(totals)
        if means:
            means["perplexity"] = safe_exp(means.pop("chosen_nll") / means.pop("chosen_tokens"))
        return means


def _wins(difference: Tensor) -> Tensor:
    """A tie is half a win, so the starting model is at 50%."""
    return (difference.sign() + 1) / 2
