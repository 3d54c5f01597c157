"""Scores a Reformer, whose attention works on whole chunks."""

import math
from typing import Any

from torch.nn import functional

from hfrecipes.scoring.shapes import Arranged, CausalShape
from hfrecipes.scoring.sums import UNSCORED, Batch
from hfrecipes.scoring.tokens import TokenScorer


class _ChunkedShape(CausalShape):
    is_probed = False

    def width(self, length: int) -> int:
        """What the model needs a row of this length padded to."""
        config = self.model.config
        if config.axial_pos_embds and self.model.training:
            return math.prod(config.axial_pos_shape)
        chunk = math.lcm(config.local_attn_chunk_length, config.lsh_attn_chunk_length)
        return (
            length
            if length <= min(config.local_attn_chunk_length, config.lsh_attn_chunk_length)
            else -(-length // chunk) * chunk
        )

    def padded(self, batch: Batch) -> Arranged:
        trimmed = super().padded(batch)
        extra = (0, self.width(trimmed.targets.shape[1]) - trimmed.targets.shape[1])
        inputs = {name: functional.pad(trimmed.inputs[name], extra) for name in batch.keys() - {"labels"}}
        targets = functional.pad(trimmed.targets, extra, value=UNSCORED)
        return Arranged(trimmed.inputs | inputs, targets, trimmed.example[:, :1].expand_as(targets))


class ReformerScorer(TokenScorer):
    """LSH attention wraps around the padded row, so only rows that need the same number of chunks share a pass."""

    shape: _ChunkedShape

    def __init__(self, model: Any, *, sharded: bool = False) -> None:
        super().__init__(model, _ChunkedShape, sharded=sharded)

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        lengths = self.shape.lengths(batch)
        if lengths is None:
            return super().passes(batch, token_budget)
        chunk, by_width = self.shape.model.config.lsh_attn_chunk_length, dict[int, list[int]]()
        for row, length in enumerate(lengths[0]):
            by_width.setdefault(max(chunk, self.shape.width(length)), []).append(row)
        return [
            rows[start : start + size]
            for width, rows in by_width.items()
            for size in [max(1, token_budget // width)]
            for start in range(0, len(rows), size)
        ]
