"""Keys and values that the sequences of one row share. A mask shows each sequence its own, so nothing is reordered."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_SPARE_COLUMNS = 64


class Grid(NamedTuple):
    """Where each token of a flat list stands in a (rows, width) grid. Only attention needs the grid's padding."""

    rows: Tensor
    slots: Tensor
    height: int
    width: int

    @classmethod
    def of(cls, rows: Tensor, height: int) -> "Grid":
        """`rows` has each token's row, in rising order."""
        slots = torch.arange(len(rows)) - torch.searchsorted(rows, rows)
        return cls(rows, slots, height, int(slots.max()) + 1)

    def spread(self, flat: Tensor) -> Tensor:
        if len(flat) == self.height * self.width:
            return flat.unflatten(0, (self.height, self.width))
        grid = flat.new_zeros(self.height, self.width, *flat.shape[1:])
        grid[self.rows, self.slots] = flat
        return grid

    def gather(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, 1) if len(self.rows) == self.height * self.width else grid[self.rows, self.slots]


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(visible.shape, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def attend(
    grid: Grid, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float, cap: float | None = None
) -> Tensor:
    """(tokens, heads, size) queries over (rows, key heads, columns, size) keys.

    Heads that share their keys are taken as more queries of one head, so `bias` repeats its rows for each of them.
    """
    heads = queries.shape[1]
    folded = grid.spread(queries).transpose(1, 2).reshape(grid.height, keys.shape[1], -1, queries.shape[2])
    if cap:  # Gemma 2 caps its scores, which torch's attention cannot.
        scores = (folded @ keys.mT * scale / cap).tanh() * cap + bias
        found = scores.float().softmax(3).to(values.dtype) @ values
    else:
        found = functional.scaled_dot_product_attention(folded, keys, values, bias, scale=scale)
    return grid.gather(found.reshape(grid.height, heads, grid.width, -1).transpose(1, 2))


class TreeCache:
    """Each pass over the model adds as many columns as the fullest row has new tokens. The indices stay on the CPU."""

    def __init__(self) -> None:
        self.rows = torch.zeros(1, dtype=torch.long)
        """Of each sequence."""
        self.visible = torch.zeros(1, 0, dtype=torch.bool)
        """(sequences, columns): the tokens of each."""
        self.origins = torch.zeros(1, dtype=torch.long)
        """For each row that is still held, its number at the fork."""
        self._held: list[list[Tensor]] = []
        self._capacity = 0

    def fork(self, count: int) -> "TreeCache":
        """A cache of `count` rows that each begin with the one sequence of this."""
        forked = copy.copy(self)
        forked.rows = forked.origins = torch.arange(count)
        forked.visible = self.visible.repeat(count, 1)
        forked._held = [[each.repeat(count, 1, 1, 1) for each in layer] for layer in self._held]
        return forked

    def select(self, parents: Tensor) -> None:
        self.rows, self.visible = self.rows[parents], self.visible[parents]

    def extend(self, counts: Tensor) -> tuple[Grid, Tensor]:
        """Adds so many tokens to each sequence. Returns the tokens' places, and what each one sees."""
        owners = torch.repeat_interleave(counts)
        grid = self._reserve(owners)
        added = torch.zeros(len(counts), grid.width, dtype=torch.bool)
        added[owners, grid.slots] = True
        self.visible = torch.cat([self.visible, added], dim=1)
        seen = self.visible[owners]
        seen[:, -grid.width :] &= grid.slots[:, None] >= torch.arange(grid.width)
        return grid, seen

    def store(self, layer: int, grid: Grid, keys: Tensor, values: Tensor) -> list[Tensor]:
        """Takes the new tokens' (tokens, heads, size) keys and values, and returns all of the layer's."""
        if layer == len(self._held):
            shapes = ((grid.height, each.shape[1], self._capacity, each.shape[2]) for each in (keys, values))
            self._held.append([each.new_zeros(shape) for each, shape in zip((keys, values), shapes, strict=True)])
        end = self.visible.shape[1]
        for held, new in zip(self._held[layer], (keys, values), strict=True):
            held[:, :, end - grid.width : end] = grid.spread(new).transpose(1, 2)
        return [held[:, :, :end] for held in self._held[layer]]

    def _reserve(self, owners: Tensor) -> Grid:
        width = int(self.rows[owners].bincount().max())
        is_sparse = 2 * len(self.rows.unique_consecutive()) <= len(self.origins)
        if is_sparse or self.visible.shape[1] + width > self._capacity:
            self._compact(width)
        return Grid.of(self.rows[owners], len(self.origins))

    def _compact(self, width: int) -> None:
        """Drops the rows and columns that no sequence sees any more, and leaves room to grow."""
        kept, self.rows = self.rows.unique_consecutive(return_inverse=True)
        live = torch.zeros(len(kept), self.visible.shape[1]).index_add_(0, self.rows, self.visible.float()) > 0
        needed = int(live.sum(1).max())
        order = (~live).byte().argsort(dim=1, stable=True)[:, :needed]
        self.visible, self.origins = self.visible.gather(1, order[self.rows]), self.origins[kept]
        self._capacity = (needed + width) * 3 // 2 + _SPARE_COLUMNS
        for layer in self._held:
            for at, held in enumerate(layer):
                layer[at] = held.new_zeros(len(kept), held.shape[1], self._capacity, held.shape[3])
                layer[at][:, :, :needed] = held[kept[:, None], :, order].transpose(1, 2)
