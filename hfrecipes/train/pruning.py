"""Gradual magnitude pruning, as a callback that any recipe can take."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback

from hfrecipes.modeling.sparsity import prunable_weights
from hfrecipes.recipe.spec import Pruning

MOST_ROUNDS = 40
"""Each round ranks every weight, which on a CPU costs about as much as a step."""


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
