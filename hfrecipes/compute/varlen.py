"""Causal attention over one packed row with no mask, which is what lets a GPU use its flash kernel."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hfrecipes.compute.batch import send


class PackedRow(Tensor):
    """Goes to a model in place of its 4D mask, and takes over each call of torch's attention that it reaches.

    It is an argument of every layer, so it is also there when the backward pass recomputes one.
    """

    lengths: Sequence[int]
    borders: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "PackedRow":
        row = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device).as_subclass(cls)
        row.lengths = lengths
        row.borders = send(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), device)
        return row

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            return _attend(*args, **kwargs or {})
        return super().__torch_function__(func, types, args, kwargs)


def half_precision(values: Tensor) -> torch.dtype | None:
    """The one that attention on these would be computed in, if any."""
    device = values.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else values.dtype
    return dtype if dtype in (torch.bfloat16, torch.float16) else None


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: PackedRow,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Each is (1, heads, tokens, width)."""
    lengths, borders = list(attn_mask.lengths), attn_mask.borders
    if query.is_cuda and (dtype := half_precision(query)) and not (dropout_p or enable_gqa):
        from torch.nn.attention.varlen import varlen_attn

        query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
        found: Any = varlen_attn(
            query, key, value, borders, borders, max(lengths), max(lengths), scale=scale, window_size=(-1, 0)
        )
        return found.transpose(0, 1)[None]
    examples = zip(*(each.split(lengths, 2) for each in (query, key, value)), strict=True)
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return torch.cat(
        [functional.scaled_dot_product_attention(*each, **options).transpose(1, 2) for each in examples], 1
    ).transpose(1, 2)
