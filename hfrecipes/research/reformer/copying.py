"""Starts a Reformer off able to copy a word that stands earlier in its text.

Copying takes one head that notes each token's predecessor, and a later one that reads the note. Neither lowers the
loss without the other, and a small model does not find the pair in a few million tokens.
In reversible layers, attention writes to one stream and reads the other, so the note must cross a feed-forward layer.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

SPREAD = 0.3
"""Of the embeddings. Much less, and the first steps would wash the start out."""
COPY = 6.4
"""How much a copied token adds to its own logit."""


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
