"""A batch: tensors by the name of the model's argument, with one example in each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

Batch = dict[str, Tensor]

UNSCORED = -100
"""The label of a position that is not scored, as in transformers."""
_BLOCK = 128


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


def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, which is slow over a row as long as a vocabulary. The best lie in the blocks with the highest maxima."""
    rows, size = scores.shape
    if size < 4 * count * _BLOCK:
        return scores.topk(min(count, size), dim=1)
    whole = size - size % _BLOCK
    blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(count, dim=1).indices
    inside = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=scores.device)).flatten(1)
    columns = torch.cat([inside, torch.arange(whole, size, device=scores.device).expand(rows, -1)], dim=1)
    values, places = scores.gather(1, columns).topk(count, dim=1)
    return values, columns.gather(1, places)
