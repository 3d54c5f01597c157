"""How much faster one model is than another, in plain transformers on the run's own rows."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch
from hfrecipes.tasks.dataset import Examples

_ROWS = 16
_MOST_TOKENS = 1024
_ROUNDS = 7


@dataclass(frozen=True)
class Speedup:
    alone: float
    """With one row in each forward pass."""
    batched: float


def a_few(examples: Examples, most_rows: int, most_tokens: int) -> list[int]:
    return examples.spread(min(most_rows, len(examples), max(1, most_tokens * len(examples) // examples.stats.tokens)))


def speedup(model: PreTrainedModel, other: PreTrainedModel, examples: Examples) -> Speedup:
    """They take turns, and each one's fastest round counts, so that other work on the machine matters little."""
    rows = a_few(examples, _ROWS, _MOST_TOKENS)

    def ratio(groups: list[list[int]]) -> float:
        batches = [examples.batch(group, model.device) for group in groups]
        own, its = np.min([[_seconds(each, batches) for each in (model, other)] for _ in range(_ROUNDS)], axis=0)
        return float(its / own)

    return Speedup(ratio([[at] for at in rows[::2]]), ratio([rows]))


@torch.no_grad()
def _seconds(model: PreTrainedModel, batches: list[Batch]) -> float:
    began = time.perf_counter()
    for batch in batches:
        inputs = {name: values for name, values in batch.items() if name != "labels" or model.config.is_encoder_decoder}
        float(model(**inputs).logits.flatten()[0])  # Waits for a GPU.
    return time.perf_counter() - began
