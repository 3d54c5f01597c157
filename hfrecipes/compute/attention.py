"""Attention over packed rows: in tiles and with quick dropout on a CPU, and by the flash kernel on a GPU."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hfrecipes.compute.batch import send

_LEVELS = 2**16

# Queries in a tile. Smaller ones skip more, and multiply less efficiently.
_SMALLEST, _LARGEST = 48, 96


class Masks:
    """Four elements from each 64 random bits, seeded from torch's generator. A rate is rounded to 1 in 65,536."""

    def __init__(self, rate: float) -> None:
        self._threshold = min(round(rate * _LEVELS), _LEVELS - 1)
        self.scale = _LEVELS / (_LEVELS - self._threshold)
        self._bits = np.random.SFC64(int(torch.randint(2**62, ())))

    def draw(self, shape: Sequence[int]) -> Tensor:
        """1 where an element is kept, in a byte each."""
        size = math.prod(shape)
        kept = self._bits.random_raw(-(-size // 4)).view(np.uint16)[:size] >= self._threshold
        return torch.from_numpy(kept.view(np.int8)).view(*shape)


def dropout(values: Tensor, rate: float) -> Tensor:
    masks = Masks(rate)
    return (values * masks.draw(values.shape)).mul_(masks.scale)


class Tile(NamedTuple):
    queries: slice
    keys: slice


def plan_tiles(visible: Tensor) -> list[Tile]:
    """Runs of queries, cut where an example starts, each with the keys that any of them sees in (queries, keys)."""
    seen = visible.numpy()
    first, last = seen.argmax(1), seen.shape[1] - seen[:, ::-1].argmax(1)
    starts, tiles, start = (first[1:] != first[:-1]).nonzero()[0] + 1, [], 0
    for end in [*starts.tolist(), len(first)]:
        if end - start >= _SMALLEST or end == len(first):
            parts = -(-(end - start) // _LARGEST)
            for part in range(parts):
                queries = slice(start + (end - start) * part // parts, start + (end - start) * (part + 1) // parts)
                tiles.append(Tile(queries, slice(int(first[queries].min()), int(last[queries].max()))))
            start = end
    return tiles


class TiledAttention(torch.autograd.Function):
    """Takes (rows, heads, length, width) tensors and an additive mask, which may have a gradient, as T5's does."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, tiles: list[Tile], scale: float, rate: float
    ) -> Tensor:
        masks = Masks(rate) if rate else None
        # Laid out as the model wants it next, with a token's heads side by side.
        output = value.new_empty(len(query), query.shape[2], query.shape[1], value.shape[3]).transpose(1, 2)
        kept: list[Tensor | None] = []
        for queries, keys in tiles:
            scores = query[:, :, queries] @ key[:, :, keys].mT
            shares = torch.add(bias[:, :, queries, keys], scores, alpha=scale, out=scores).softmax(-1)
            mask = masks.draw(shares.shape) if masks else None
            output[:, :, queries] = (shares if mask is None else shares * mask) @ value[:, :, keys]
            kept += [shares, mask] if any(ctx.needs_input_grad) else []
        ctx.save_for_backward(query, key, value, *kept)
        ctx.plan = tiles, scale, masks.scale if masks else 1.0, bias.shape
        return output.mul_(masks.scale) if masks else output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, *kept), (tiles, scale, boost, bias_shape) = ctx.saved_tensors, ctx.plan
        grad_query, grad_key, grad_value = torch.empty_like(query), torch.zeros_like(key), torch.zeros_like(value)
        grad_bias = query.new_zeros(bias_shape) if ctx.needs_input_grad[3] else None
        for (queries, keys), shares, mask in zip(tiles, kept[::2], kept[1::2], strict=True):
            grad = grad_outputs[0][:, :, queries] * boost
            grad_shares = grad @ value[:, :, keys].mT
            dropped = shares if mask is None else shares * mask
            grad_value[:, :, keys] += dropped.mT @ grad
            grad_shares *= dropped
            grad_scores = grad_shares.addcmul_(shares, grad_shares.sum(-1, keepdim=True), value=-1)
            if grad_bias is not None:
                place = grad_bias[:, :, queries, keys]
                place += grad_scores.sum_to_size(place.shape)
            grad_query[:, :, queries] = grad_scores @ key[:, :, keys]
            grad_key[:, :, keys] += grad_scores.mT @ query[:, :, queries]
        return grad_query.mul_(scale), grad_key.mul_(scale), grad_value, grad_bias, None, None, None


class PackedRow(Tensor):
    """Goes to a model in place of its 4D mask, and takes over each call of torch's attention that it reaches.

    It is an argument of every layer, so it is also there when the backward pass recomputes one.
    """

    lengths: Sequence[int]
    borders: Tensor
    longest: int
    """A number of its own, so that a compiled layer does not depend on the list."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "PackedRow":
        row = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device).as_subclass(cls)
        row.lengths, row.longest = lengths, max(lengths)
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
    if query.is_cuda and (dtype := half_precision(query)) and not (dropout_p or enable_gqa):
        from torch.nn.attention.varlen import varlen_attn

        query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
        borders, longest = attn_mask.borders, attn_mask.longest
        found: Any = varlen_attn(
            query, key, value, borders, borders, longest, longest, scale=scale, window_size=(-1, 0)
        )
        return found.transpose(0, 1)[None]
    examples = zip(*(each.split(list(attn_mask.lengths), 2) for each in (query, key, value)), strict=True)
    options: dict[str, Any] = {"dropout_p": dropout_p, "is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return torch.cat(
        [functional.scaled_dot_product_attention(*each, **options).transpose(1, 2) for each in examples], 1
    ).transpose(1, 2)
