"""Lays the examples of a padded batch end to end, so that little is computed on padding."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hfrecipes.compute.batch import send


def plan_rows(lengths: Sequence[Sequence[int]], hidden_size: int) -> list[list[int]]:
    """Share examples out over rows. `lengths` has a list for each side: the input, and the decoder's if any.

    Few long rows waste attention, and many short ones waste padding: take the cheapest number.
    """
    sizes = [sum(example) for example in zip(*lengths, strict=True)]
    order = sorted(range(len(sizes)), key=lambda index: -sizes[index])
    most = min(len(sizes), -(-sum(sizes) // max(sizes)))
    counts = {len(sizes), *(max(1, most * eighths // 8) for eighths in range(1, 9)), max(1, most - 1)}

    def fill(count: int) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in range(count)]
        loads = [(0, row) for row in range(count)]
        for index in order:
            load, row = heapq.heappop(loads)
            rows[row].append(index)
            heapq.heappush(loads, (load + sizes[index], row))
        return rows

    def cost(rows: list[list[int]]) -> float:
        widths = [max(sum(side[index] for index in row) for row in rows) for side in lengths]
        # Attention has width / (6 * hidden) of the linear layers' FLOPs, and runs them some four times slower.
        return sum(len(rows) * width * (1 + width / (1.5 * hidden_size)) for width in widths)

    return min((fill(count) for count in sorted(counts)), key=cost)


@dataclass(frozen=True)
class Layout:
    """Where each slot of a packed (rows, width) tensor comes from."""

    example: Tensor
    """The batch row, or -1 for padding."""
    position: Tensor
    """The position within that row; 0 for padding."""

    @classmethod
    def of(cls, rows: list[list[int]], lengths: Sequence[int], device: torch.device) -> "Layout":
        width = round_width(max(sum(lengths[index] for index in row) for row in rows), device)
        example = torch.full((len(rows), width), -1)
        position = torch.zeros_like(example)
        for number, row in enumerate(rows):
            start = 0
            for index in row:
                end = start + lengths[index]
                example[number, start:end] = index
                position[number, start:end] = torch.arange(end - start)
                start = end
        return cls(example, position) if device.type == "cpu" else cls(example, position).to(device)

    def to(self, device: torch.device) -> "Layout":
        return Layout(send(self.example, device), send(self.position, device))

    def gather(self, values: Tensor, padding: int | None = None) -> Tensor:
        packed = values[self.example.clamp(min=0), self.position]
        return packed if padding is None else packed.masked_fill(self.example < 0, padding)

    def scatter(self, packed: Tensor, shape: torch.Size) -> Tensor:
        """The inverse of `gather`, into a batch of this (rows, length), with zeros for its padding."""
        real = self.example >= 0
        padded = packed.new_zeros(*shape, packed.shape[-1])
        return padded.index_put((self.example[real], self.position[real]), packed[real])

    def mask(self, keys: "Layout", dtype: torch.dtype, *, causal: bool = False) -> Tensor:
        """An additive (rows, 1, queries, keys) mask that keeps each example to itself."""
        queries = self.example[:, :, None]
        allowed = queries == keys.example[:, None, :]
        if causal:
            allowed &= self.position[:, :, None] >= keys.position[:, None, :]
        allowed |= queries < 0  # A query with nothing to attend to would give NaN.
        mask = torch.zeros(allowed.shape, dtype=dtype, device=allowed.device)
        return mask.masked_fill_(~allowed, torch.finfo(dtype).min)[:, None]


def round_width(width: int, device: torch.device) -> int:
    """An Apple GPU keeps memory for every shape that it has seen, so give it few."""
    return -(-width // 32) * 32 if device.type == "mps" else width


def padding_allowance(device: torch.device) -> int:
    """One more pass costs about as much as this many tokens of padding."""
    return 128 if device.type == "cpu" else 2048


def plan_passes(sizes: Sequence[int], token_budget: int, padding_allowance: int | None) -> list[list[int]]:
    """Group examples, longest first, into passes within the budget.

    With a `padding_allowance` the passes will be padded and not packed, and one also ends when its
    padding would cost more than that many tokens.
    """
    passes: list[list[int]] = []
    tokens = padding = 0
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        gap = sizes[passes[-1][0]] - sizes[index] if passes and padding_allowance is not None else 0
        tokens, padding = tokens + sizes[index] + gap, padding + gap
        if not passes or tokens > token_budget or padding > (padding_allowance or 0):
            passes.append([])
            tokens, padding = sizes[index], 0
        passes[-1].append(index)
    return [sorted(rows) for rows in passes]
