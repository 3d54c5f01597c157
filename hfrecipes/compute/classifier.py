"""A classifier's logits, with its body run on packed rows wherever that gives the same."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from hfrecipes.compute.batch import Batch, take_rows
from hfrecipes.compute.batching import Batching, Rows
from hfrecipes.compute.encoders import body_batching, packed_body, right_padded_lengths
from hfrecipes.compute.kernels import may_skip_positions
from hfrecipes.compute.packing import padding_allowance, plan_passes
from hfrecipes.compute.probes import found_once, logits_agree, probe_batch
from hfrecipes.compute.shapes import Shape
from hfrecipes.compute.tokens import bare_model, is_prompt_tuned
from hfrecipes.modeling.compat import without_autocast

_ALONG_TOKENS = frozenset({"input_ids", "attention_mask", "token_type_ids"})


class Classifier:
    def __init__(self, model: PreTrainedModel, *, sharded: bool = False) -> None:
        self.model = model
        self.body = None if sharded or is_prompt_tuned(model) else bare_model(model).base_model
        self._bare = bare_model(model)

    @property
    def batching(self) -> Batching:
        """Of the whole classifier. Only its body is packed."""
        return Batching(Shape(self._bare), self._each_example, finds_end_by_padding=True)

    @property
    def packs(self) -> bool:
        return self.body is not None and found_once(self._bare, "packed body", self._packed_body_matches)

    def remarks(self) -> list[str]:
        return [] if self.body is None or self.packs else self.batching.remarks()

    def _each_example(self, batch: Batch, rows: Rows | None = None) -> list[Tensor]:
        if rows:
            raise NotImplementedError
        mask = batch["attention_mask"]
        logits = without_autocast(self.model)(input_ids=batch["input_ids"], attention_mask=mask).logits
        return [each if each.ndim == 1 else each[real.bool()] for each, real in zip(logits, mask, strict=True)]

    def _packed_body_matches(self) -> bool:
        """The head must not read the padding, where a packed body leaves zeros."""
        if not (self.batching.pads and body_batching(self.body).packs):
            return False
        batch = probe_batch(self._bare)
        with packed_body(self.body):
            found = torch.cat(self._each_example(batch))
        return logits_agree(found, torch.cat(self._each_example(batch)), self._bare.dtype)

    def _reads_first_only(self) -> bool:
        batch = probe_batch(self._bare)
        first = torch.arange(batch["input_ids"].shape[1]).expand_as(batch["input_ids"]) == 0
        return may_skip_positions(self._bare, first, lambda: torch.cat(self._each_example(batch)))

    def _lengths(self, batch: Batch) -> list[int] | None:
        plain = self.body is not None and batch.keys() - {"labels"} <= _ALONG_TOKENS
        return right_padded_lengths(batch.get("attention_mask")) if plain else None

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        lengths = self._lengths(batch)
        if not lengths:
            return [list(range(len(batch["labels"])))]
        if self.packs:
            return body_batching(self.body).passes([lengths], token_budget)
        if not self.batching.pads:
            return [[at] for at in range(len(lengths))]
        return plan_passes(lengths, token_budget, padding_allowance(self._bare.device))

    def logits(self, batch: Batch) -> Tensor:
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        lengths = self._lengths(batch)
        if not lengths:
            return without_autocast(self.model)(**inputs).logits.float()
        if len(lengths) > 1 and not self.batching.pads:
            return torch.cat([self.logits(take_rows(batch, [at])) for at in range(len(lengths))])
        padding = batch["attention_mask"].shape[1] - max(lengths)
        inputs = {name: values[:, : max(lengths)].contiguous() for name, values in inputs.items()}
        first_only = self.packs and found_once(self._bare, "first only", self._reads_first_only)
        with packed_body(self.body, first_only=first_only) if self.packs else nullcontext():
            logits = without_autocast(self.model)(**inputs).logits.float()
        return functional.pad(logits, (0, 0, 0, padding)) if logits.ndim == 3 else logits

    def logits_and_states(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """With each layer's output at the real tokens, as (tokens, width)."""
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        with packed_body(self.body) if self._lengths(batch) and self.packs else nullcontext():
            output = without_autocast(self.model)(**inputs, output_hidden_states=True)
        real = batch["attention_mask"].bool()
        return output.logits.float(), [each[real].float() for each in output.hidden_states[1:]]
