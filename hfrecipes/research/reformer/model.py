"""transformers' Reformer, made to repeat under a seed and to decode in padded batches. Its export stays plain."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ReformerConfig
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.reformer import modeling_reformer as library

from hfrecipes.errors import UserError
from hfrecipes.modeling import compat
from hfrecipes.modeling.architectures import common_config
from hfrecipes.recipe.spec import Scratch
from hfrecipes.research.reformer.copying import start_copying

CHUNK = 64


def new_reformer(scratch: Scratch, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    model = library.ReformerModelWithLMHead(reformer_config(scratch.dropout, **common_config(scratch, tokenizer)))
    start_copying(model)
    return model


def reformer_config(dropout: float, *, num_hidden_layers: int, **shared: Any) -> ReformerConfig:
    """Local and LSH layers in turn. Axial positions would allow training at one length only."""
    width, context = shared["hidden_size"], shared["max_position_embeddings"]
    if context % CHUNK:
        raise UserError(f"model.context={context} must be a multiple of {CHUNK}, the Reformer's chunk length.")
    return ReformerConfig(
        **shared,
        is_decoder=True,
        attn_layers=[("local", "lsh")[(index + num_hidden_layers) % 2] for index in range(num_hidden_layers)],
        attention_head_size=width // shared["num_attention_heads"],
        feed_forward_size=4 * width,
        hidden_act="gelu",
        axial_pos_embds=False,
        local_attn_chunk_length=CHUNK,
        lsh_attn_chunk_length=CHUNK,
        # Left unset, it would follow the length of whichever batch came first.
        num_buckets=2 ** math.ceil(math.log2(max(2, context // CHUNK))),
        hidden_dropout_prob=dropout,
        local_attention_probs_dropout_prob=0.0,
    )


class ReformerModelWithLMHead(compat.PlainGeneration, library.ReformerModelWithLMHead):
    """It has the library's name, which is what `save_pretrained` writes into the config."""

    def __init__(self, config: ReformerConfig) -> None:
        super().__init__(config)
        for index, layer in enumerate(self.reformer.encoder.layers):
            compat.set_reformer_seeding(
                layer,
                partial(_seed_dropout, layer, "attention_seed", 2 * index),
                partial(_seed_dropout, layer, "feed_forward_seed", 2 * index + 1),
            )
            if isinstance(attention := layer.attention.self_attention, library.LSHSelfAttention):
                compat.wrap_reformer_hashing(attention, partial(_hash_with_own_seed, index))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        cache = kwargs.pop(compat.CACHE, cache)
        if use_cache and input_ids is not None:
            return self._decode(input_ids, attention_mask, position_ids, DynamicCache() if cache is None else cache)
        # The reversible backward pass recomputes each layer outside autocast, and must get the same values.
        with torch.autocast(self.device.type, enabled=False):
            return super().forward(input_ids, position_ids, attention_mask, use_cache=False, **kwargs)

    def _decode(self, input_ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any) -> Any:
        """LSH layers attend to all that came before, which is what hashing approximates and one query can afford.

        The library's own cache takes no padding, and cannot be reordered for beams.
        """
        if mask is None:
            mask = input_ids.new_ones(len(input_ids), cache.get_seq_length() + input_ids.shape[1])
        seen = (mask.cumsum(1) - 1).masked_fill(mask == 0, -1)  # (batch, keys): each key's position, or -1.
        new = seen[:, -input_ids.shape[1] :]
        first = second = self.reformer.embeddings(input_ids=input_ids, position_ids=new.clamp(min=0))
        for index, layer in enumerate(self.reformer.encoder.layers):
            block = layer.attention
            mixed = _attend(block.self_attention, block.layer_norm(second), new, seen, cache, index)
            first = first + block.output(mixed)
            second = second + layer.feed_forward(first)
        states = self.reformer.encoder.layer_norm(torch.cat([first, second], dim=-1))
        return CausalLMOutputWithPast(logits=self.lm_head(states), **{compat.CACHE: cache})


def _attend(attention: Any, states: Tensor, new: Tensor, seen: Tensor, cache: Any, index: int) -> Tensor:
    def by_head(projection: nn.Module) -> Tensor:
        return projection(states).unflatten(-1, (attention.num_attention_heads, -1)).transpose(1, 2)

    query_at, key_at = new[:, None, :, None], seen[:, None, None, :]
    if isinstance(attention, library.LSHSelfAttention):  # Keys are unit queries, and only a first token sees itself.
        queries = by_head(attention.query_key)
        keys, visible = compat.reformer_unit_length(attention, queries), (key_at < query_at) | (key_at == 0)
    else:
        queries, keys = by_head(attention.query), by_head(attention.key)
        chunks_back = query_at // attention.chunk_length - key_at // attention.chunk_length
        visible = (key_at <= query_at) & (chunks_back <= attention.num_chunks_before)
    visible = (visible & (key_at >= 0)) | (query_at < 0)  # A query with nothing to attend to would give NaN.
    keys, values = cache.update(keys, by_head(attention.value), index)
    return functional.scaled_dot_product_attention(queries, keys, values, visible).transpose(1, 2).flatten(2)


def _seed_dropout(layer: nn.Module, name: str, salt: int) -> None:
    """The library takes this seed from the system, with `torch.seed()`.

    The backward pass rewinds the generator to the first layer's, so without the salt a step would reuse seeds.
    """
    seed = int(torch.randint(2**62, ())) ^ (salt + 1)
    setattr(layer, name, seed)
    torch.manual_seed(seed)


def _hash_with_own_seed(seed: int, hashing: Any, vectors: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The same rotations for every batch. The config's `hash_seed` would also reseed dropout and sampling."""
    with torch.random.fork_rng(devices=[vectors.device] if vectors.is_cuda else []):
        torch.manual_seed(seed)
        return hashing(vectors, *args, **kwargs)
