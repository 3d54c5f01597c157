"""What every loss and metric is made of: a sum and a count for each example."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from hfrecipes.compute.batch import UNSCORED, Batch, send
from hfrecipes.errors import UserError, users_function
from hfrecipes.recipe.spec import name_of


@dataclass(frozen=True)
class Sums:
    """One batch, added up but not yet divided."""

    loss: Tensor
    """The batch's summed loss, with its gradient. A loss of several terms, each with its own count, is a vector."""
    examples: Mapping[str, Tensor]
    """(batch,) sums: `count`, and `loss`, `accuracy`, `nll` or any other metric that is divided by it."""
    details: Mapping[str, Tensor] = field(default_factory=dict)
    """(batch, any) values for a metric that is no mean, such as a rank correlation. NaN is padding."""


@dataclass(frozen=True)
class OwnLoss:
    """A user's function from logits and labels to one loss for each label."""

    function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        name = f"loss {name_of(self.function)}"
        with users_function(name, f"on logits {tuple(logits.shape)} and labels {tuple(labels.shape)}"):
            losses = self.function(logits, labels)
        if not isinstance(losses, Tensor) or losses.shape != labels.shape:
            raise UserError(f'The recipe\'s {name} must give a value for each label. Use reduction="none".')
        return losses


class Loss(ABC):
    """One model's loss, as sums."""

    compares_examples: ClassVar[bool] = False
    """Whether an example's loss depends on the others of its batch."""

    @property
    def takes_host_batches(self) -> bool:
        """Whether it plans a pass from a batch on the CPU, and so never waits for a GPU."""
        return False

    def train_with(self, own: OwnLoss) -> None:
        raise UserError("objective.loss is for recipes that predict tokens, labels or numbers. Leave it out.")

    def count(self, batch: Batch) -> Tensor:
        """The number of things that the batch's loss adds up, for each of its terms."""
        return (batch["labels"] != UNSCORED).sum()

    def without_rows_from(self, batch: Batch, first: int) -> Batch:
        """The batch with those rows left in, and unscored."""
        labels = batch["labels"].clone()
        labels[first:] = UNSCORED
        return batch | {"labels": labels}

    def whole_step(self, batches: list[Batch], token_budget: int, label_smoothing: float) -> list[Batch]:
        """This process's batches of a step, with whatever each must know of the step's other examples."""
        return batches

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        """The batch's rows, grouped into forward passes."""
        return [list(range(len(batch["labels"])))]

    @abstractmethod
    def sums(self, batch: Batch, label_smoothing: float = 0.0) -> Sums:
        """Run the model on the batch."""

    def remarks(self) -> list[str]:
        """Where the model cannot take the fast path, and why."""
        return []

    def metrics(self, totals: Mapping[str, float], details: Mapping[str, Tensor]) -> dict[str, float]:
        """The metrics of all examples together. In training there are no `details`."""
        return divide(totals)


def in_batch_order(passes: Sequence[list[int]], parts: Sequence[Sums]) -> Sums:
    """The sums of a batch's passes as those of the batch, on the CPU and with no gradient."""
    order = torch.tensor([row for rows in passes for row in rows]).argsort()
    examples = {name: torch.cat([part.examples[name].cpu() for part in parts])[order] for name in parts[0].examples}
    details = {}
    for name in parts[0].details:
        rows = [row for part in parts for row in part.details[name].detach().cpu().double()]
        details[name] = torch.nn.utils.rnn.pad_sequence(rows, True, math.nan)[order]
    return Sums(torch.stack([part.loss.detach().cpu() for part in parts]).sum(0), examples, details)


def sum_by_example(values: Mapping[str, Tensor], example: Tensor, size: int) -> dict[str, Tensor]:
    """Add per-position `values` up by `example`, where they are. An Apple GPU has no float64."""
    device = next(iter(values.values())).device
    device = torch.device("cpu") if device.type == "mps" else device
    example, values = send(example, device), {**values, "count": torch.ones(len(example), device=device)}
    zeros = torch.zeros(size, dtype=torch.float64, device=device)
    return {name: zeros.index_add(0, example, send(each.detach(), device).double()) for name, each in values.items()}


def divide(totals: Mapping[str, float]) -> dict[str, float]:
    """Each total over the count."""
    count = totals.get("count", 0)
    if not count:
        return {}
    means = {name: total / count for name, total in totals.items() if name != "count"}
    metrics = {"loss": means.pop("loss")}
    if "nll" in means:
        metrics["perplexity"] = safe_exp(means["nll"])
    return metrics | means


def safe_exp(value: float) -> float:
    try:
        return math.exp(value)
    except OverflowError:
        return math.inf
