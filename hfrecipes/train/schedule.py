"""The Noam learning rate: factor · width^-0.5 · min(step^-0.5, step · warmup^-1.5), with steps counted from 1."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from hfrecipes.ranks import world_size


def global_batch(training: Mapping[str, Any]) -> int:
    """The examples in a step."""
    per_process = training.get("per_device_train_batch_size", 8) * training.get("gradient_accumulation_steps", 1)
    return int(per_process * world_size())


def total_steps(training: Mapping[str, Any], examples: int) -> int:
    if training.get("max_steps", -1) > 0:
        return int(training["max_steps"])
    return math.ceil(math.ceil(examples / global_batch(training)) * float(training.get("num_train_epochs", 3)))


def warmup_count(training: Mapping[str, Any], examples: int) -> int:
    """`warmup_steps` as a count of at least 1. Below 1, it is a share of all steps."""
    warmup = training.get("warmup_steps", 0)
    return max(1, int(warmup) if warmup >= 1 else math.ceil(warmup * total_steps(training, examples)))


def noam_peak(factor: float, width: int, warmup: int) -> float:
    return factor / math.sqrt(width * warmup)


def noam_schedule(optimizer: Optimizer, warmup: int) -> LambdaLR:
    """The optimizer's own rate is the peak. transformers' `inverse_sqrt` differs: it counts from 0."""
    return LambdaLR(optimizer, partial(_share_of_peak, warmup))


def _share_of_peak(warmup: int, done: int) -> float:
    return min((done + 1) / warmup, math.sqrt(warmup / (done + 1)))
