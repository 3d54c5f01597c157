"""ELECTRA's loss: a generator fills the masks, and a discriminator looks for what it changed."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch
from hfrecipes.compute.encoders import encoder_passes, packed_body
from hfrecipes.compute.head import position_metrics
from hfrecipes.losses.base import Loss, Sums, safe_exp, sum_by_example
from hfrecipes.metrics.statistics import auc

NOISE_STEPS = 2**24
"""A batch's `noise` is a whole number below this for each token. Others are UNSCORED, and so is padding."""


class ReplacedTokenLoss(Loss):
    """The loss has two terms: the generator's over the masked tokens, and the discriminator's over all real ones."""

    def __init__(self, pair: PreTrainedModel, weights: tuple[float, float], temperature: float) -> None:
        self.pair, self.weights, self.temperature = pair, weights, temperature

    def _scored(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The masked tokens, and the real ones. A row with no label is a repeat that fills a batch."""
        masked = batch["labels"] != UNSCORED
        return masked, (batch["noise"] != UNSCORED) & batch["attention_mask"].bool() & masked.any(1, keepdim=True)

    def count(self, batch: Batch) -> Tensor:
        return torch.stack([scored.sum() for scored in self._scored(batch)])

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        return encoder_passes(self.pair.base_model, batch["attention_mask"].sum(1).tolist(), token_budget)

    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        generator, discriminator = self.pair.generator, self.pair.discriminator
        (masked, real), mask = self._scored(batch), batch["attention_mask"]
        originals = batch["labels"][masked]
        with packed_body(generator.electra):
            states = generator.electra(batch["input_ids"], attention_mask=mask).last_hidden_state[masked]
        logits = generator.generator_lm_head(generator.generator_predictions(states)).float()
        filling = position_metrics(logits.log_softmax(1), originals, label_smoothing, top_k=None)

        fills = self._sample(logits.detach(), batch["noise"][masked])
        replaced = masked.masked_scatter(masked, fills != originals)
        with packed_body(discriminator.electra):
            states = discriminator.electra(batch["input_ids"].masked_scatter(masked, fills), attention_mask=mask)[0]
        scores, truth = discriminator.discriminator_predictions(states[real]).float(), replaced[real]
        loss = functional.binary_cross_entropy_with_logits(scores, truth.float(), reduction="none")
        said = scores > 0
        detecting = {"discriminator_loss": loss, "discriminator_accuracy": said == truth, "said": said}
        detecting |= {"replaced": truth, "baseline_discriminator_accuracy": ~truth}  # Always answering "original".

        size = len(mask)
        filled = sum_by_example(filling, torch.nonzero(masked)[:, 0], size)
        examples = sum_by_example(detecting | {"caught": said & truth}, torch.nonzero(real)[:, 0], size)
        examples |= {f"generator_{name}": values for name, values in filled.items()}
        blank = torch.full(real.shape, torch.nan, device=real.device)
        details = {
            "score": blank.masked_scatter(real, scores.detach()),
            "truth": blank.masked_scatter(real, truth.float()),
        }
        terms = torch.stack([self.weights[0] * filling["loss"].sum(), self.weights[1] * loss.sum()])
        return Sums(terms, examples, details)

    def _sample(self, logits: Tensor, noise: Tensor) -> Tensor:
        """By the inverse of the cumulative distribution, so that one number from the example decides each token."""
        if not self.temperature:
            return logits.argmax(1)
        cumulative = (logits / self.temperature).softmax(1).cumsum(1)
        point = (noise[:, None] + 0.5) / NOISE_STEPS * cumulative[:, -1:]
        return torch.searchsorted(cumulative, point)[:, 0].clamp(max=logits.shape[1] - 1)

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        def share(part: str, whole: str) -> float:
            return totals[part] / totals[whole] if totals[whole] else 0.0

        losses = share("generator_loss", "generator_count"), share("discriminator_loss", "count")
        metrics = {
            "loss": self.weights[0] * losses[0] + self.weights[1] * losses[1],
            "perplexity": safe_exp(share("generator_nll", "generator_count")),
            "accuracy": share("discriminator_accuracy", "count"),
            "generator_loss": losses[0],
            "generator_accuracy": share("generator_accuracy", "generator_count"),
            "discriminator_loss": losses[1],
            "discriminator_accuracy": share("discriminator_accuracy", "count"),
            "discriminator_precision": share("caught", "said"),
            "discriminator_recall": share("caught", "replaced"),
            "baseline_discriminator_accuracy": share("baseline_discriminator_accuracy", "count"),
        }
        if details and len(details["score"]) == len(details["truth"]):
            metrics["discriminator_auc"] = auc(details["score"].numpy(), details["truth"].numpy() > 0)
        return metrics
