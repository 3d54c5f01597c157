"""Batches for a Reformer, whose attention works on whole chunks."""

import math

from torch.nn import functional

from hfrecipes.compute.batch import UNSCORED, Batch
from hfrecipes.compute.shapes import Arranged, CausalShape


class ChunkedShape(CausalShape):
    is_probed = False

    def width(self, length: int) -> int:
        """What the model needs a row of this length padded to."""
        config = self.model.config
        if config.axial_pos_embds and self.model.training:
            return math.prod(config.axial_pos_shape)
        chunk = math.lcm(config.local_attn_chunk_length, config.lsh_attn_chunk_length)
        if length <= min(config.local_attn_chunk_length, config.lsh_attn_chunk_length):
            return length
        return math.ceil(length / chunk) * chunk

    def padded(self, batch: Batch) -> Arranged:
        trimmed = super().padded(batch)
        extra = (0, self.width(trimmed.targets.shape[1]) - trimmed.targets.shape[1])
        inputs = {name: functional.pad(trimmed.inputs[name], extra) for name in batch.keys() - {"labels"}}
        targets = functional.pad(trimmed.targets, extra, value=UNSCORED)
        return Arranged(trimmed.inputs | inputs, targets, trimmed.example[:, :1].expand_as(targets))

    def passes(self, lengths: list[list[int]], token_budget: int) -> list[list[int]]:
        """LSH attention wraps around the padded row, so only rows with the same number of chunks share a pass."""
        by_width: dict[int, list[int]] = {}
        for row, length in enumerate(lengths[0]):
            by_width.setdefault(max(self.model.config.lsh_attn_chunk_length, self.width(length)), []).append(row)
        passes = []
        for width, rows in by_width.items():
            size = max(1, token_budget // width)
            passes += [rows[start : start + size] for start in range(0, len(rows), size)]
        return passes
