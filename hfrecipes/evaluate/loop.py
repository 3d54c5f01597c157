"""Adds a loss up over examples, with no gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes import ranks
from hfrecipes.compute.batch import Batch, take_rows
from hfrecipes.errors import UserError
from hfrecipes.losses.base import Loss, Sums, in_batch_order
from hfrecipes.modeling.memory import token_budget
from hfrecipes.progress import progress_bar
from hfrecipes.tasks.dataset import Examples

_TOKENS_A_BATCH = 4096

SCORING_SETTINGS = ("per_device_eval_batch_size", "label_smoothing_factor", "seed", "use_cpu", "disable_tqdm")
DEFAULT_BATCH_SIZE = 32


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]
    sums: dict[str, Tensor]
    """Each example's sums, in the dataset's order."""
    details: dict[str, Tensor]

    @classmethod
    def of(cls, batches: Sequence[Sums], loss: Loss) -> "Measurement":
        if not batches:
            return cls({}, {}, {})
        sums = {name: torch.cat([each.examples[name] for each in batches]) for name in batches[0].examples}
        padded = {name: torch.cat([each.details[name].flatten() for each in batches]) for name in batches[0].details}
        details = {name: values[~values.isnan()] for name, values in padded.items()}
        return cls(loss.metrics({name: float(values.sum()) for name, values in sums.items()}, details), sums, details)


def batch_size(examples: Examples) -> int:
    return int(examples.recipe.training.get("per_device_eval_batch_size", DEFAULT_BATCH_SIZE))


def measure(model: PreTrainedModel, examples: Examples, label: str, *, only: int | None = None) -> Measurement:
    """Of all examples, or of the first few. Without a label, there is no progress bar."""
    training, count = examples.recipe.training, only or len(examples)
    loss, budget = examples.task.loss(model.eval()), token_budget(model, model.device)
    size = batch_size(examples)
    if not loss.compares_examples:
        # Long windows go a few at a time, so that the progress bar moves.
        size = min(size, max(1, _TOKENS_A_BATCH // examples.stats.longest))

    def one_batch(first: int) -> Sums:
        batch = examples.batch(range(first, min(first + size, count)), model.device)
        sums = _sums(loss, batch, budget, training.get("label_smoothing_factor", 0.0))
        bar.update(min(size * ranks.world_size(), count - bar.n))
        return sums

    with progress_bar(label, count, hidden=bool(training.get("disable_tqdm")) or not label) as bar:
        return Measurement.of(ranks.in_turns(range(0, count, size), one_batch), loss)


def with_reference(model: PreTrainedModel, examples: Examples) -> Examples:
    """The examples, with what their loss has to know of the model that a run starts from."""
    values = measure(model, examples, "Reference").details["reference"]
    if len(values) % len(examples) or not values.isfinite().all():
        raise UserError(f"{examples.spec.name} gives some of the texts no finite probability. Choose another --model.")
    return examples.with_reference(values.numpy())


@torch.no_grad()
def _sums(loss: Loss, batch: Batch, budget: int, smoothing: float) -> Sums:
    while True:
        passes = loss.passes(batch, budget)
        try:
            return in_batch_order(passes, [loss.sums(take_rows(batch, rows), smoothing) for rows in passes])
        except torch.OutOfMemoryError:
            if budget == 1 or len(passes) == len(batch["labels"]):
                raise
            budget //= 2
