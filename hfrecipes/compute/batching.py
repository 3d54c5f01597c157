"""Finds how a model's examples can share a forward pass: packed, padded, or not at all."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch
from hfrecipes.compute.packing import padding_allowance, plan_passes
from hfrecipes.compute.probes import LENGTHS, findings, found_once, is_mixture, logits_agree, probe_batch
from hfrecipes.compute.shapes import Shape, rows_for

Rows = list[list[int]]
Forward = Callable[[Batch, Rows | None], list[Tensor]]
"""Each example's output: from the batch packed into these rows, or without them from the padded batch."""

_ROWS = [[0, 1, 2], [3]]
_MIDDLE = 1
"""The probe's example that has a neighbour on each side when packed, and padding otherwise."""


class Batching:
    """A way of sharing a pass counts if an example comes out as it does alone, whatever is beside it.

    `lengths` has a list for each side: the input, and the decoder's if there is one.
    """

    def __init__(self, shape: Shape, run: Forward, *, finds_end_by_padding: bool = False) -> None:
        self.shape, self.model, self._run = shape, shape.model, run
        self._finds_end_by_padding = finds_end_by_padding

    @property
    def pads(self) -> bool:
        return not self.shape.is_probed or self._found("pads", partial(self._keeps_apart, None))

    @property
    def packs(self) -> bool:
        return self.shape.is_probed and self.pads and self._found("packs", self._packing_matches)

    def remarks(self) -> list[str]:
        if not self.pads:
            return ["padding changes its results, so each example has a forward pass to itself"]
        if self.shape.is_probed and not self.packs:
            return ["its examples are padded, since packing would let them affect each other"]
        return []

    def passes(self, lengths: list[list[int]], token_budget: int) -> list[list[int]]:
        sizes = [sum(sides) for sides in zip(*lengths, strict=True)]
        if not self.pads or max(sizes) > _rescaled_above(self.model):
            return [[at] for at in range(len(sizes))]
        return plan_passes(sizes, token_budget, None if self._packs(lengths) else padding_allowance(self.model.device))

    def rows(self, lengths: list[list[int]], *, in_one: bool = False) -> Rows | None:
        """Which examples share each packed row, or None if these are not to be packed."""
        if not self._packs(lengths):
            return None
        rows = [list(range(len(lengths[0])))] if in_one else rows_for(self.model, lengths)
        positions = self.shape.positions()
        widest = max(sum(side[at] for at in row) for side in lengths for row in rows)
        if positions and widest > positions and not self._found("long rows", partial(self._takes_row_over, positions)):
            return None
        return rows

    def _packs(self, lengths: list[list[int]]) -> bool:
        if not self.shape.packs_by_mask:
            return self.packs
        longest = max(map(max, lengths))
        if len(lengths[0]) == 1 or not self.packs:
            return False
        # Powers of two, so that few lengths are tried and the answer does not depend on the order of the batches.
        length = 1 << max(4, (longest - 1).bit_length())
        length = max(longest, min(length, self.shape.positions() or length))
        found = findings(self.model)
        if length > found.get("reach", 0) and self._found(length, partial(self._mask_is_its_own, length)):
            found["reach"] = length
        return bool(length <= found.get("reach", 0))

    def _found(self, name: Hashable, probe: Callable[[], bool]) -> bool:
        return found_once(self.model, name, probe)

    def _keeps_apart(self, rows: Rows | None) -> bool:
        batch, length = probe_batch(self.model), LENGTHS[_MIDDLE]
        found = self._run(batch, rows)[_MIDDLE]
        (alone,) = self._run({name: values[[_MIDDLE], :length] for name, values in batch.items()}, None)
        if not logits_agree(found, alone, self.model.dtype):
            return False
        if is_mixture(self.model):
            return True
        # In bf16 that tolerance would hide a leak, which new neighbours and new padding show to the bit.
        others = probe_batch(self.model, LENGTHS if self._finds_end_by_padding else [max(LENGTHS)] * len(LENGTHS), 1)
        ids = others["input_ids"]
        ids[_MIDDLE, :length] = batch["input_ids"][_MIDDLE, :length]
        changed = batch | {"input_ids": ids, "labels": ids.where(batch["attention_mask"].bool(), batch["labels"])}
        return torch.equal(self._run(changed, rows)[_MIDDLE], found)

    def _packing_matches(self) -> bool:
        return not is_mixture(self.model) and self._keeps_apart(_ROWS)

    def _mask_is_its_own(self, length: int) -> bool:
        """A ready-made mask replaces the model's, and with it any sliding window, which only long examples show."""
        batch = probe_batch(self.model, [length, length - 1])
        return torch.equal(self._run(batch, [[0], [1]])[0], self._run(batch, None)[0])

    def _takes_row_over(self, positions: int) -> bool:
        """Some models cut a buffer of that size to the row's length, whatever the positions in it are."""
        size = min(32, positions // 2)
        count = positions // size + 1
        batch = probe_batch(self.model, [size] * count)
        (alone,) = self._run({name: values[-1:] for name, values in batch.items()}, None)
        return logits_agree(self._run(batch, [list(range(count))])[-1], alone, self.model.dtype)


def _rescaled_above(model: PreTrainedModel) -> float:
    """LongRoPE changes its frequencies for a whole batch once any example is longer than this."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return float(rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else "inf")
