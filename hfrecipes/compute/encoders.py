"""Runs the body of BERT and its kin on packed rows, while its head sees the padded batch that it expects."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from hfrecipes.compute.batch import Batch
from hfrecipes.compute.batching import Batching, Rows
from hfrecipes.compute.kernels import Kernels, cpu_kernels
from hfrecipes.compute.packing import Layout
from hfrecipes.compute.probes import found_once, logits_agree, probe_batch
from hfrecipes.compute.redirect import replaced_forward
from hfrecipes.compute.shapes import Shape
from hfrecipes.modeling.compat import without_autocast
from hfrecipes.modeling.loading import bare_model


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
