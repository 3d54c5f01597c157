"""Runs the body of BERT and its kin on packed rows, while its head sees the padded batch that it expects."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from hfrecipes.scoring.kernels import cpu_kernels
from hfrecipes.scoring.packing import Layout, padding_allowance, plan_passes
from hfrecipes.scoring.redirect import replaced_forward
from hfrecipes.scoring.shapes import Shape, rows_for


def can_pack(body: Any) -> bool:
    config = body.config
    plain = config._attn_implementation in ("eager", "sdpa") and not getattr(config, "is_decoder", False)
    return plain and config.model_type in Shape.maskable


def packed_body(body: Any, *, first_only: bool = False) -> AbstractContextManager[None]:
    """Within the block, `body` computes nothing on padding and returns zeros there.

    `first_only` is for a head that reads only each row's first position.
    """
    return (
        replaced_forward(body, partial(_forward, body, body.forward, first_only)) if can_pack(body) else nullcontext()
    )


def right_padded_lengths(mask: Tensor | None) -> list[int] | None:
    if mask is None or mask.ndim != 2 or not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
        return None
    return list(mask.sum(1).tolist())


def encoder_passes(body: Any, lengths: list[int], token_budget: int) -> list[list[int]]:
    return plan_passes(lengths, token_budget, None if can_pack(body) else padding_allowance(body.device))


def _forward(
    body: Any, own_forward: Callable[..., Any], first_only: bool, input_ids: Tensor | None = None, **inputs: Any
) -> Any:
    given = {name: value for name, value in inputs.items() if value is not None and name != "return_dict"}
    lengths = right_padded_lengths(given.get("attention_mask"))
    if input_ids is None or lengths is None or not given.keys() <= {"attention_mask", "token_type_ids"}:
        return own_forward(input_ids, **inputs)
    layout = Layout.of(rows_for(body, [lengths]), lengths, input_ids.device)
    # RoBERTa numbers its positions from just past the padding token's id.
    first = getattr(body.embeddings, "padding_idx", -1) + 1
    types = {"token_type_ids": layout.gather(given["token_type_ids"])} if "token_type_ids" in given else {}
    places = {"attention_mask": layout.mask(layout, body.dtype), "position_ids": layout.position + first}
    with cpu_kernels(body, needed=layout.position == 0 if first_only else None):
        packed = own_forward(layout.gather(input_ids), **places, **types).last_hidden_state
    real = layout.example >= 0
    states = packed.new_zeros(*input_ids.shape, packed.shape[-1])
    states = torch.index_put(states, (layout.example[real], layout.position[real]), packed[real])
    pooler = getattr(body, "pooler", None)
    return BaseModelOutputWithPoolingAndCrossAttentions(states, None if pooler is None else pooler(states))
