"""Attention for a CPU that skips what the mask hides: other examples of a packed row, and later tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hfrecipes.compute.dropout import Masks

# Queries in a tile. Smaller ones skip more, and multiply less efficiently.
_SMALLEST, _LARGEST = 48, 96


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
