"""A batch: tensors by the name of the model's argument, with one example in each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

Batch = dict[str, Tensor]

UNSCORED = -100
"""The label of a position that is not scored, as in transformers."""


def pad(sequences: Sequence[Sequence[int]], value: int, *, left: bool = False) -> Tensor:
    tensors = [torch.tensor(ids, dtype=torch.long) for ids in sequences]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, "left" if left else "right")


def right_padded_lengths(mask: Tensor | None) -> list[int] | None:
    """Each row's real tokens, or None unless the mask shows only padding on the right."""
    if mask is None or mask.ndim != 2 or not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
        return None
    return list(mask.sum(1).tolist())


def take_rows(batch: Batch, rows: list[int]) -> Batch:
    if rows == list(range(len(next(iter(batch.values()))))):
        return batch
    return {name: values[rows] for name, values in batch.items()}


def to_device(batch: Batch, device: torch.device) -> Batch:
    return {name: send(values, device) if isinstance(values, Tensor) else values for name, values in batch.items()}


def send(values: Tensor, device: torch.device) -> Tensor:
    """Without waiting for what a GPU has yet to compute."""
    return values.to(device, non_blocking=torch.device(device).type == "cuda")
