"""Makes a tuned model smaller: by zeroing its least weights, or by removing the parts that it needs least."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback

from hfrecipes.compute.batch import take_rows
from hfrecipes.compute.probes import holds, logits_agree, probe_batch
from hfrecipes.errors import UserError
from hfrecipes.evaluate.speed import a_few, speedup
from hfrecipes.modeling.memory import token_budget
from hfrecipes.modeling.parts import Kept, Parts, Width, prunable_weights
from hfrecipes.recipe.spec import Pruning
from hfrecipes.tasks.dataset import Examples

MOST_ROUNDS = 40
"""Each round ranks every weight, which on a CPU costs about as much as a step."""

logger = logging.getLogger("hfrecipes")

MARGIN = 1.04
"""Timings vary by about this much, and the speed that was asked for should hold at the next one too."""
_ROWS, _TOKENS, _ROWS_A_GRADIENT = 256, 8192, 4
_LAYERS = "layers"

Sizes = dict[str, int]
"""How many layers are kept, and how many of each width."""


def schedule(pruning: Pruning, steps: int) -> dict[int, float]:
    """The steps after which to prune, and the sparsity that each reaches on the cubic of Zhu and Gupta (2017)."""
    last = max(1, round(pruning.end * steps))
    first = min(round(pruning.start * steps), last - 1)
    rounds = min(MOST_ROUNDS, last - first)
    after = (first + round((last - first) * number / rounds) for number in range(1, rounds + 1))
    return {step: pruning.sparsity * (1 - (1 - (step - first) / (last - first)) ** 3) for step in after}


class Pruner(TrainerCallback):
    """The mask is wherever the weights are zero, so a checkpoint holds it without a file of its own."""

    def __init__(self, model: PreTrainedModel, pruning: Pruning) -> None:
        self.weights, self.pruning = prunable_weights(model), pruning
        self.masks: list[Tensor] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.rounds = schedule(self.pruning, state.max_steps)
        self.masks = [weight == 0 for weight in self.weights]

    @torch.no_grad()
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        for weight, mask in zip(self.weights, self.masks, strict=True):
            weight.masked_fill_(mask, 0)
        if state.global_step in self.rounds:
            for weight in self.weights:
                _zero_smallest(weight, math.ceil(self.rounds[state.global_step] * weight.numel()))
            self.masks = [weight == 0 for weight in self.weights]
        if state.global_step <= max(self.rounds):  # A denser checkpoint must not be kept as the best.
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None


def _zero_smallest(weight: Tensor, count: int) -> None:
    if not weight.is_cpu:
        weight.view(-1)[weight.detach().abs().flatten().topk(count, largest=False, sorted=False).indices] = 0
        return
    # Faster than `topk`. The zeros are left out first, since so many equal values slow the partition down.
    values = weight.detach().view(-1).numpy()
    left = np.flatnonzero(values)
    if (more := count - (len(values) - len(left))) > 0:
        values[left[np.argpartition(np.abs(values[left]), more - 1)[:more]]] = 0


@dataclass(frozen=True)
class _Ranking:
    """The most needed first."""

    layers: list[int]
    within: dict[str, Tensor]

    def kept(self, sizes: Sizes) -> Kept:
        within = {name: order[:, : sizes[name]].sort().values for name, order in self.within.items()}
        return Kept(sorted(self.layers[: sizes[_LAYERS]]), within)


def check_reachable(model: PreTrainedModel, train: Examples, wanted: float) -> None:
    """Speed follows from the shape alone, so this needs no training."""
    parts = _parts(model, train.spec.name)
    fewest = Kept([0], {each.name: torch.arange(each.step)[None] for each in parts.widths if each.name != "heads"})
    found = speedup(parts.keeping(fewest), parts.keeping(Kept(range(parts.depth), {})), train)
    if (most := min(found.alone, found.batched) / MARGIN) < wanted:
        raise UserError(
            f"pruning.speedup={wanted:g} is out of reach: cut to one narrow layer, {train.spec.name} is "
            f"{most:.1f} times as fast on this machine. Ask for less."
        )


def shrink(model: PreTrainedModel, train: Examples, wanted: float) -> tuple[PreTrainedModel, list[int]]:
    """The smaller model, and the layers that it has kept.

    Each cut is the one that adds the least loss for each weight that it saves, on a few training rows.
    """
    parts, rows = _parts(model, train.spec.name), a_few(train, _ROWS, _TOKENS)
    sizes = {_LAYERS: parts.depth} | {each.name: each.count for each in parts.widths}
    logger.info("Measuring which parts the model needs least.")
    ranking = _Ranking(_layers_by_need(parts, train, rows), _widths_by_need(parts, train, rows))
    whole = smaller = parts.keeping(ranking.kept(sizes))
    loss = _loss(whole, train, rows)
    while not _is_fast_enough(smaller, whole, train, wanted):
        cuts = [(each, parts.keeping(ranking.kept(each))) for each in _next_sizes(sizes, parts)]
        if not cuts:
            break
        losses = [_loss(cut, train, rows) for _, cut in cuts]
        saved = [smaller.num_parameters() - cut.num_parameters() for _, cut in cuts]
        best = min(range(len(cuts)), key=lambda at: (losses[at] - loss) / saved[at])
        (sizes, smaller), loss = cuts[best], losses[best]
    for width in (each for each in parts.widths if each.name != "heads"):  # The last cut may have been a whole layer.
        for size in range(sizes[width.name] + width.step, width.count + 1, width.step):
            wider = parts.keeping(ranking.kept(sizes | {width.name: size}))
            if not _is_fast_enough(wider, whole, train, wanted):
                break
            sizes[width.name], smaller = size, wider
    told = ", ".join(f"{sizes[each.name]:,} of {each.count:,} {each.name}" for each in parts.widths)
    logger.info(f"Keeping {sizes[_LAYERS]} of {parts.depth} layers{', each with ' + told if told else ''}.")
    return smaller, list(ranking.kept(sizes).layers)


def _parts(model: PreTrainedModel, name: str) -> Parts:
    parts = Parts(model)
    if not parts.stack:
        raise UserError(
            f"pruning.speedup takes a model with one stack of layers, as BERT and Llama have. {name} has not."
        )
    parts.widths = [each for each in parts.widths if _is_separable(parts, each)]
    return parts


def _is_separable(parts: Parts, width: Width) -> bool:
    def probe() -> bool:
        kept = Kept(range(parts.depth), {width.name: torch.arange(1, width.count).expand(parts.depth, -1)})
        ids = probe_batch(parts.model, [6])["input_ids"]
        return logits_agree(parts.keeping(kept)(ids).logits, parts.silenced(kept)(ids).logits, parts.model.dtype)

    return holds(parts.model, probe)


def _next_sizes(sizes: Sizes, parts: Parts) -> Iterator[Sizes]:
    if sizes[_LAYERS] > 1:
        yield sizes | {_LAYERS: sizes[_LAYERS] - 1}
    for width in parts.widths:
        for size in range(sizes[width.name] - width.step, 0, -width.step):
            if (
                width.name != "heads"
                or parts.model.config.hidden_size % (size * width.fields["num_attention_heads"]) == 0
            ):
                yield sizes | {width.name: size}  # Llama's config takes no other number of heads.
                break


def _is_fast_enough(model: PreTrainedModel, whole: PreTrainedModel, train: Examples, wanted: float) -> bool:
    """It is not timed while its weights alone rule that speed out."""
    own, its = (each.num_parameters(exclude_embeddings=True) for each in (model, whole))
    if its / own < wanted * 0.9:
        return False
    found = speedup(model, whole, train)
    return min(found.alone, found.batched) >= wanted * MARGIN


def _layers_by_need(parts: Parts, train: Examples, rows: list[int]) -> list[int]:
    """By the loss without each. The first always stays: in some families it is built differently."""

    def without(layer: int) -> float:
        return _loss(parts.keeping(Kept([at for at in range(parts.depth) if at != layer], {})), train, rows)

    return [0, *sorted(range(1, parts.depth), key=without, reverse=True)]


def _widths_by_need(parts: Parts, train: Examples, rows: list[int]) -> dict[str, Tensor]:
    """By the loss's first-order change without each (Molchanov and others, 2019). Every few rows count alike."""
    model, loss = parts.model, train.task.loss(parts.model.eval())
    needs = {each.name: torch.zeros(parts.depth, each.count) for each in parts.widths}
    for first in range(0, len(rows) if needs else 0, _ROWS_A_GRADIENT):
        batch = train.batch(rows[first : first + _ROWS_A_GRADIENT], model.device)
        for group in loss.passes(batch, token_budget(model, model.device)):
            loss.sums(take_rows(batch, group)).loss.sum().backward()
        for width in parts.widths:
            change = torch.zeros_like(needs[width.name])
            for key, weight in model.named_parameters():
                layer, name = parts.split(key)
                if name in width.axes and weight.grad is not None:
                    change[layer] += width.totals(weight.detach() * weight.grad, width.axes[name]).cpu()
            needs[width.name] += torch.nn.functional.normalize(change, dim=1).square()
        model.zero_grad()
    return {name: need.argsort(dim=1, descending=True, stable=True) for name, need in needs.items()}


@torch.no_grad()
def _loss(model: PreTrainedModel, train: Examples, rows: list[int]) -> float:
    loss, batch = train.task.loss(model), train.batch(rows, model.device)
    passes = loss.passes(batch, token_budget(model, model.device))
    return sum(float(loss.sums(take_rows(batch, group)).loss.sum()) for group in passes)
