"""How causal, masked and encoder-decoder models take a batch, and whether its examples can share a forward pass."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hfrecipes.compute.batch import UNSCORED, Batch, right_padded_lengths, to_device
from hfrecipes.compute.kernels import Kernels, Tied, applies, tiles_attention
from hfrecipes.compute.packing import Layout, padding_allowance, plan_passes, plan_rows
from hfrecipes.compute.probes import LENGTHS, findings, found_once, is_mixture, logits_agree, probe_batch
from hfrecipes.modeling.spec import first_position

Rows = list[list[int]]
Forward = Callable[[Batch, Rows | None], list[Tensor]]
"""Each example's output: from the batch packed into these rows, or without them from the padded batch."""

_ROWS = [[0, 1, 2], [3]]
_MIDDLE = 1
"""The probe's example that has a neighbour on each side when packed, and padding otherwise."""


@dataclass(frozen=True)
class Arranged:
    """A batch as the model will see it. Only `inputs` is moved to the model's device."""

    inputs: dict[str, Any]
    targets: Tensor
    """The token to predict at each output position, or UNSCORED."""
    example: Tensor
    """The batch row that each output position belongs to."""


def rows_for(model: PreTrainedModel, lengths: list[list[int]]) -> list[list[int]]:
    """Which examples share each packed row. T5 spends more on one long row's position biases than it saves."""
    if len(lengths) == 1 and tiles_attention(model):
        return [list(range(len(lengths[0])))]
    return plan_rows(lengths, model.config.get_text_config().hidden_size)


class Shape:
    """A model that predicts each position's own label."""

    is_probed = True
    """False for a model of our own, which is known to be causal, to ignore padding and to take no packed rows."""
    packs_by_mask = True
    """Whether a packed row comes with a mask of ours, or the model makes its own from the positions."""
    columns = frozenset({"input_ids", "attention_mask", "labels", "token_type_ids"})
    untrimmed: frozenset[str] = frozenset()
    """Columns that do not run alongside the tokens."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def positions(self) -> int | None:
        """The most tokens in an example, if there is a limit."""
        most = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        return most - first_position(self.model) if most and most > 0 else None

    def targets(self, batch: Batch) -> Tensor:
        return batch["labels"]

    def lengths(self, batch: Batch) -> list[list[int]] | None:
        """Each side's real lengths, or None unless the batch is plain text with unscored padding on the right."""
        if "input_ids" not in batch or not batch.keys() <= self.columns:
            return None
        mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
        return self._lengths(batch, mask.bool()) if right_padded_lengths(mask) else None

    def _lengths(self, batch: Batch, mask: Tensor) -> list[list[int]] | None:
        return [mask.sum(1).tolist()] if (batch["labels"][~mask] == UNSCORED).all() else None

    def passes(self, lengths: list[list[int]], token_budget: int) -> list[list[int]] | None:
        """Which rows share a forward pass, if the model has a rule of its own for that."""
        return None

    def padded(self, batch: Batch) -> Arranged:
        """The batch as it is, less the columns that hold only padding."""
        if lengths := self.lengths(batch):
            sides = {name: -1 if name in ("labels", "decoder_input_ids") else 0 for name in batch}
            batch = batch | {
                name: batch[name][:, : max(lengths[sides[name]])] for name in batch.keys() - self.untrimmed
            }
        targets = self.targets(batch)
        example = torch.arange(len(targets), device=targets.device)[:, None].expand_as(targets)
        return Arranged(to_device(self._inputs(batch), self.model.device), targets, example)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        return {name: _dense(values) for name, values in batch.items() if name != "labels"}

    def packed(self, batch: Batch, lengths: list[list[int]], rows: list[list[int]] | None = None) -> Arranged:
        rows = rows or rows_for(self.model, lengths)
        layouts = [Layout.of(rows, side, batch["input_ids"].device) for side in lengths]
        targets = layouts[-1].gather(self.targets(batch), UNSCORED)
        device = self.model.device
        inputs = self.packed_inputs(to_device(batch, device), [each.to(device) for each in layouts])
        return Arranged(inputs, targets, layouts[-1].example)

    def packed_inputs(self, batch: Batch, layouts: list[Layout]) -> dict[str, Any]:
        (layout,) = layouts
        positions, mask = layout.position + first_position(self.model), layout.mask(layout, self.model.dtype)
        return _gather_tokens(batch, layout) | {"position_ids": positions, "attention_mask": mask}


class CausalShape(Shape):
    """A model that predicts the next position's label."""

    packs_by_mask = False

    def targets(self, batch: Batch) -> Tensor:
        return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=UNSCORED)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        return super()._inputs(batch) | {"use_cache": False}

    def packed_inputs(self, batch: Batch, layouts: list[Layout]) -> dict[str, Any]:
        # transformers isolates documents whose positions restart, but only with no mask and no cache.
        (layout,) = layouts
        return _gather_tokens(batch, layout) | {"position_ids": layout.position, "use_cache": False}


class EncoderDecoderShape(Shape):
    """A model whose decoder predicts the labels from an encoded input."""

    columns = frozenset({"input_ids", "attention_mask", "labels", "decoder_input_ids"})

    def _lengths(self, batch: Batch, mask: Tensor) -> list[list[int]] | None:
        labels = batch["labels"]
        ends = torch.arange(1, labels.shape[1] + 1, device=labels.device) * (labels != UNSCORED)
        return [mask.sum(1).tolist(), ends.amax(1).clamp(min=1).tolist()]

    def _decoder_ids(self, batch: Batch) -> Tensor:
        if "decoder_input_ids" in batch:
            return batch["decoder_input_ids"]
        labels, config = _dense(batch["labels"]), self.model.config
        if hasattr(self.model, "prepare_decoder_input_ids_from_labels"):
            return self.model.prepare_decoder_input_ids_from_labels(labels=labels)
        shifted = torch.nn.functional.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
        return shifted.masked_fill(shifted == UNSCORED, config.pad_token_id)

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        return super()._inputs(batch) | {"decoder_input_ids": _dense(self._decoder_ids(batch)), "use_cache": False}

    def packed_inputs(self, batch: Batch, layouts: list[Layout]) -> dict[str, Any]:
        # The model has one argument for the encoder's mask and the cross-attention's, so the encoder runs first.
        (source, target), dtype = layouts, self.model.dtype
        encoder = self.model.get_encoder()
        encoded = encoder(input_ids=source.gather(batch["input_ids"]), attention_mask=source.mask(source, dtype))
        return {
            "encoder_outputs": encoded,
            "attention_mask": target.mask(source, dtype),
            "decoder_input_ids": target.gather(self._decoder_ids(batch)),
            "decoder_attention_mask": target.mask(target, dtype, causal=True),
            "use_cache": False,
        }


CAUSAL_SHAPES: dict[str, type[CausalShape]] = {}
"""By model type, for a research model that takes its batches in a way of its own."""


def causal_shape(model: PreTrainedModel) -> type[CausalShape]:
    return CAUSAL_SHAPES.get(model.config.model_type, CausalShape)


def _gather_tokens(batch: Batch, layout: Layout) -> dict[str, Any]:
    return {name: layout.gather(batch[name]) for name in ("input_ids", "token_type_ids") if name in batch}


def _dense(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value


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

    def kernels(self, needed: Tensor | None = None, tied: Tied | None = None) -> AbstractContextManager[Any]:
        """The CPU's kernels, if they give the model's own outputs. Ask `may_skip_positions` before giving `needed`."""
        if applies(self.model) and self._found("kernels", self._kernels_match):
            return Kernels(self.model, needed, tied)
        return nullcontext()

    def may_skip_positions(self, needed: Callable[[Batch], Tensor]) -> bool:
        """Whether the outputs depend on no other positions past the last attention. If they did, a NaN would show."""
        if self.model.config.is_encoder_decoder or not (applies(self.model) and self.shape.is_probed):
            return False
        return self._found("skips", lambda: not is_mixture(self.model) and self._kernels_match(needed))

    def _kernels_match(self, needed: Callable[[Batch], Tensor] | None = None) -> bool:
        batch = probe_batch(self.model)
        batch["labels"][:, ::2] = UNSCORED
        with Kernels(self.model, needed(batch) if needed else None, filler=torch.nan) as kernels:
            outputs = torch.cat(self._run(batch, None))
        if needed and kernels.attentions_left:
            return False
        return logits_agree(outputs, torch.cat(self._run(batch, None)), self.model.dtype)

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


def never_skip_positions(model: PreTrainedModel) -> None:
    """The probe for that makes NaNs, which the Trainer's debugger would take for the run's."""
    findings(model)["skips"] = False
