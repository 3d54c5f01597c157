"""Runs BERT and its kin on packed rows, while a classifier's head sees the padded batch that it expects."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from hfrecipes.compute.batch import Batch, take_rows
from hfrecipes.compute.kernels import Kernels, cpu_kernels, may_skip_positions, replaced_forward
from hfrecipes.compute.packing import Layout, padding_allowance, plan_passes
from hfrecipes.compute.probes import found_once, logits_agree, probe_batch
from hfrecipes.compute.shapes import Batching, Rows, Shape
from hfrecipes.compute.tokens import is_prompt_tuned
from hfrecipes.modeling.compat import without_autocast
from hfrecipes.modeling.loading import bare_model
from hfrecipes.modeling.pooling import piece_weights, pool_logits

_ALONG_TOKENS = frozenset({"input_ids", "attention_mask", "token_type_ids"})
LEARNED_TOKENS = 1024
"""The most tokens of a long text's pieces that a step learns from, so that memory does not follow its length."""
_LEAST_WEIGHT = 0.01
_TOKENS_A_PASS = 4096

RunModel = Callable[[Batch], Tensor]


def body_batching(body: PreTrainedModel, own_forward: Callable[..., Any] | None = None) -> Batching:
    return Batching(Shape(body), partial(_each_example, body, own_forward or body.forward))


def packed_body(body: PreTrainedModel, *, first_only: bool = False) -> AbstractContextManager[None]:
    """Within the block, `body` computes nothing on padding and returns zeros there.

    `first_only` is for a head that reads only each row's first position.
    """
    # NEFTune scales its noise by the length of a row.
    noisy = body.training and hasattr(body.get_input_embeddings(), "neftune_noise_alpha")
    if noisy or not body_batching(body).packs:
        return nullcontext()
    return replaced_forward(body, partial(_forward, body, body.forward, first_only))


def right_padded_lengths(mask: Tensor | None) -> list[int] | None:
    if mask is None or mask.ndim != 2 or not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
        return None
    return list(mask.sum(1).tolist())


def encoder_passes(body: PreTrainedModel, lengths: list[int], token_budget: int) -> list[list[int]]:
    return body_batching(body).passes([lengths], token_budget)


def _forward(
    body: PreTrainedModel,
    own_forward: Callable[..., Any],
    first_only: bool,
    input_ids: Tensor | None = None,
    **inputs: Any,
) -> Any:
    given = {name: value for name, value in inputs.items() if value is not None and name != "return_dict"}
    every_layer = bool(given.pop("output_hidden_states", False))
    lengths = right_padded_lengths(given.get("attention_mask"))
    plain = input_ids is not None and given.keys() <= {"attention_mask", "token_type_ids"}
    rows = body_batching(body, own_forward).rows([lengths]) if plain and lengths else None
    if input_ids is None or not lengths or not rows:
        return own_forward(input_ids, **inputs)
    layout = Layout.of(rows, lengths, input_ids.device)
    needed = layout.position == 0 if first_only else None
    with cpu_kernels(body, needed=needed) if _kernels_match(body, own_forward) else nullcontext():
        return _packed(body, own_forward, given | {"input_ids": input_ids}, layout, every_layer=every_layer)


def _packed(
    body: PreTrainedModel, own_forward: Callable[..., Any], batch: Batch, layout: Layout, *, every_layer: bool = False
) -> Any:
    asked = {"output_hidden_states": True} if every_layer else {}
    output, real = own_forward(**Shape(body).packed_inputs(batch, [layout]), **asked), layout.example >= 0

    def padded(packed: Tensor) -> Tensor:
        states = packed.new_zeros(*batch["input_ids"].shape, packed.shape[-1])
        return torch.index_put(states, (layout.example[real], layout.position[real]), packed[real])

    states, pooler = padded(output.last_hidden_state), getattr(body, "pooler", None)
    layers = tuple(map(padded, output.hidden_states)) if every_layer else None
    return BaseModelOutputWithPoolingAndCrossAttentions(states, None if pooler is None else pooler(states), layers)


def _each_example(
    body: PreTrainedModel, own_forward: Callable[..., Any], batch: dict[str, Tensor], rows: Rows | None
) -> list[Tensor]:
    mask = batch["attention_mask"]
    if rows:
        output = _packed(body, own_forward, batch, Layout.of(rows, mask.sum(1).tolist(), mask.device))
    else:
        output = own_forward(batch["input_ids"], attention_mask=mask)
    each = [states[real.bool()] for states, real in zip(output.last_hidden_state, mask, strict=True)]
    if (pooled := output.get("pooler_output")) is None:
        return each
    return [torch.cat([states, vector[None]]) for states, vector in zip(each, pooled, strict=True)]


def _kernels_match(body: PreTrainedModel, own_forward: Callable[..., Any]) -> bool:
    def probe() -> bool:
        batch = probe_batch(body)
        with Kernels():
            found = _each_example(body, own_forward, batch, None)
        return logits_agree(torch.cat(found), torch.cat(_each_example(body, own_forward, batch, None)), body.dtype)

    return body.device.type == "cpu" and found_once(body, "kernels", probe)


def token_states(model: PreTrainedModel, batch: Batch, token_budget: int) -> Iterator[tuple[list[int], Tensor]]:
    """Rows of a right-padded batch with their last hidden states, a forward pass at a time."""
    body, lengths = bare_model(model), batch["attention_mask"].sum(1).tolist()
    for rows in encoder_passes(body, lengths, token_budget):
        longest = max(lengths[at] for at in rows)
        with packed_body(body):
            ids, mask = (batch[name][rows, :longest] for name in ("input_ids", "attention_mask"))
            states = without_autocast(body)(ids, attention_mask=mask).last_hidden_state
        yield rows, states


def text_logits(run: RunModel, batch: Batch, config: PreTrainedConfig, token_budget: int = _TOKENS_A_PASS) -> Tensor:
    """(texts, labels). `run` takes plain rows. A batch with a long text is (texts, sequences, tokens)."""
    if batch["input_ids"].ndim == 2:
        return run(batch)
    texts = _sequence_logits(run, batch, token_budget)
    if "weights" not in batch:
        return torch.stack([pool_logits(logits, config) for logits in texts])
    rows = zip(texts, batch["weights"], batch["attention_mask"].any(2), strict=True)
    return torch.stack([(weights[present] * logits).sum(0) for logits, weights, present in rows])


def _sequence_logits(run: RunModel, batch: Batch, token_budget: int) -> tuple[Tensor, ...]:
    """(sequences, labels) for each text. A sequence that several texts have, such as a signature, is run once."""
    present = batch["attention_mask"].any(2)
    inputs = {name: values[present] for name, values in batch.items() if name not in ("labels", "weights")}
    lengths = inputs["attention_mask"].sum(1).tolist()
    first_rows: dict[bytes, int] = {}
    contents = torch.cat(list(inputs.values()), 1).cpu().numpy()
    sources = [first_rows.setdefault(content.tobytes(), row) for row, content in enumerate(contents)]
    distinct, logits = list(first_rows.values()), dict[int, Tensor]()
    for numbers in plan_passes([lengths[row] for row in distinct], token_budget, token_budget):
        rows = [distinct[at] for at in numbers]
        longest = max(lengths[row] for row in rows)
        logits.update(zip(rows, run({name: values[rows, :longest] for name, values in inputs.items()}), strict=True))
    return torch.stack([logits[row] for row in sources]).split(present.sum(1).tolist())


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

    def _has_pieces(self, batch: Batch) -> bool:
        """A multiple-choice model takes such a batch as it is."""
        is_nested = "input_ids" in batch and batch["input_ids"].ndim == 3
        return is_nested and "SequenceClassification" in type(self._bare).__name__

    @torch.no_grad()
    def with_strongest_pieces(self, batch: Batch) -> Batch:
        """The batch with only the pieces that weigh in each long text's answer, and their `weights`."""
        if self.body is None or not self._has_pieces(batch):  # A sharded model runs only inside its wrapper.
            return batch
        mask, labels = batch["attention_mask"].clone(), batch["labels"]
        kept_weights = torch.ones(*mask.shape[:2], labels[0].numel(), device=mask.device)
        long = mask[:, 1].any(1).nonzero()[:, 0].tolist()
        for row, logits in zip(
            long, _sequence_logits(self.logits, take_rows(batch, long), _TOKENS_A_PASS), strict=True
        ):
            weights = piece_weights(logits, self._bare.config)
            # Of several labels, those matter that the text has, or is given.
            strength = (weights * (labels[row] + logits[1:].sigmoid()) if labels.ndim == 2 else weights).amax(1)
            order = strength.argsort(descending=True, stable=True)
            fits = mask[row, 1 + order].sum(1).cumsum(0) <= LEARNED_TOKENS
            kept = order[: max(1, int((fits & (strength[order] >= _LEAST_WEIGHT * strength.max())).sum()))]
            mask[row] = 0
            mask[row, 1 + kept] = batch["attention_mask"][row, 1 + kept]
            kept_weights[row, 1 + kept] = functional.normalize(weights[kept].clamp(min=1e-9), p=1, dim=0)
        return batch | {"attention_mask": mask, "weights": kept_weights}

    def passes(self, batch: Batch, token_budget: int) -> list[list[int]]:
        if self.body is not None and self._has_pieces(batch):
            sizes = batch["attention_mask"].sum((1, 2)).tolist()
            # With no gradient to keep, memory follows one of `_sequence_logits`' own passes.
            return plan_passes(sizes, token_budget if torch.is_grad_enabled() else sum(sizes), None)
        lengths = self._lengths(batch)
        if not lengths:
            return [list(range(len(batch["labels"])))]
        if self.packs:
            return body_batching(self.body).passes([lengths], token_budget)
        if not self.batching.pads:
            return [[at] for at in range(len(lengths))]
        return plan_passes(lengths, token_budget, padding_allowance(self._bare.device))

    def logits(self, batch: Batch) -> Tensor:
        if self._has_pieces(batch):
            # The ranks of a sharded model must all make the same number of passes.
            budget = batch["input_ids"].numel() if self.body is None else _TOKENS_A_PASS
            return text_logits(self.logits, batch, self._bare.config, budget)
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
        """With each layer's output at the real tokens, as (tokens, width). Pieces give no states."""
        if self._has_pieces(batch):
            return self.logits(batch), []
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        with packed_body(self.body) if self._lengths(batch) and self.packs else nullcontext():
            output = without_autocast(self.model)(**inputs, output_hidden_states=True)
        real = batch["attention_mask"].bool()
        return output.logits.float(), [each[real].float() for each in output.hidden_states[1:]]
