"""Starts a Reformer off able to repeat the tokens that it attends to.

Its head is not tied to its embeddings. From the usual start it has to learn to copy each token separately, and after
two epochs on 20,000 poems it still ignores its keywords.
"""

from typing import Any

import torch
from torch import nn

_TOKEN_SPREAD, _POSITION_SPREAD = 0.1, 0.04
_CARRIED = 0.5
_READ = 0.5


@torch.no_grad()
def start_with_copying(model: Any) -> None:
    """Attention passes embeddings on as they are, and the head reads them."""
    embeddings = model.reformer.embeddings
    tokens = nn.init.normal_(embeddings.word_embeddings.weight, std=_TOKEN_SPREAD)
    nn.init.normal_(embeddings.position_embeddings.embedding.weight, std=_POSITION_SPREAD)
    for layer in model.reformer.encoder.layers[-2:]:
        for projection in (layer.attention.self_attention.value, layer.attention.output.dense):
            nn.init.eye_(projection.weight).mul_(_CARRIED)
    # Both streams start from the current token, and attention adds to the first. Their difference omits that token.
    model.lm_head.decoder.weight.copy_(_READ * torch.cat([tokens, -tokens], dim=1))
