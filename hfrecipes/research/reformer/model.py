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

from hfrecipes.compute.batch import UNSCORED, Batch
from hfrecipes.compute.shapes import Arranged, CausalShape
from hfrecipes.errors import UserError
from hfrecipes.modeling import compat
from hfrecipes.modeling.architectures import common_config
from hfrecipes.recipe.spec import Scratch

SPREAD = 0.3
"""Of the embeddings. Much less, and the first steps would wash the start out."""
COPY = 6.4
"""How much a copied token adds to its own logit."""

CHUNK = 64


# Starts a Reformer off able to copy a word that stands earlier in its text.
# Copying takes one head that notes each token's predecessor, and a later one that reads the note. Neither lowers the
# loss without the other, and a small model does not find the pair in a few million tokens. In reversible layers,
# attention writes to one stream and reads the other, so the note must cross a feed-forward layer.


@torch.no_grad()
def start_copying(model: PreTrainedModel) -> None:
    """The first dimensions hold the position as sinusoids, the next the token, and the last its predecessor."""
    config, body = model.config, model.reformer
    width, size = config.hidden_size, config.attention_head_size
    waves, own = min(8, width // 16, size // 2), min(size, width // 2)
    noted = min(own, width - 2 * waves - own)
    local = [layer for layer, kind in zip(body.encoder.layers, config.attn_layers, strict=True) if kind == "local"]
    if len(local) < 2 or not waves:
        return
    position, token, before = torch.eye(width)[: 2 * waves + own + noted].split([2 * waves, own, noted])

    speeds, identities = 2.2 * 0.6 ** torch.arange(waves), torch.randn(config.vocab_size, own)
    identities = torch.nn.functional.normalize(identities, dim=1) * own**0.5
    angles = torch.arange(config.max_position_embeddings)[:, None] * speeds
    sinusoids = torch.cat([angles.sin(), angles.cos()], 1)
    body.embeddings.position_embeddings.embedding.weight.copy_(2 * SPREAD * sinusoids @ position)
    body.embeddings.word_embeddings.weight.copy_(SPREAD * identities @ token)
    # Both streams hold the present token, so their difference is what the layers have added.
    model.lm_head.decoder.weight.add_(COPY / own * torch.cat([identities @ token, -identities @ token], 1))

    cos, sin = speeds.cos().diag(), speeds.sin().diag()
    one_back = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
    _set_head(local[0], 0, (1.8 * one_back @ position, 1.8 * position), token[:noted], before)
    _pass_on(local[0], before)
    _set_head(local[1], 0, (1.1 * token[:noted], 1.1 * before), token, token)
    for layer in (local[1], body.encoder.layers[-1]):  # These copy too, and learn for themselves from where.
        _set_head(layer, config.num_attention_heads - 1, None, token, token)


def _set_head(layer: Any, head: int, match: tuple[Tensor, Tensor] | None, read: Tensor, write: Tensor) -> None:
    """`match` is the query's and the key's projection."""
    attention = layer.attention.self_attention
    first = head * attention.attention_head_size
    for projection, weight in zip((attention.query, attention.key), match, strict=True) if match else ():
        projection.weight[first : first + len(weight)] = weight
    attention.value.weight[first : first + len(read)] = SPREAD**0.5 * read
    layer.attention.output.dense.weight[:, first : first + len(write)] = SPREAD**0.5 * write.T


def _pass_on(layer: Any, dimensions: Tensor) -> None:
    """From one stream to the other, since gelu(x) - gelu(-x) = x."""
    both = SPREAD**0.5 * torch.cat([dimensions, -dimensions])
    layer.feed_forward.dense.dense.weight[: len(both)] = both
    layer.feed_forward.output.dense.weight[:, : len(both)] = both.T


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
