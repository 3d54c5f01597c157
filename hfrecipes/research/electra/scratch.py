"""Starts an ELECTRA encoder off with heads that look at neighbouring tokens.

From the usual start, a small discriminator stays at chance for thousands of steps: whether a token fits depends on
its neighbours, and nothing draws attention to them until it already does.
"""

import torch
from torch import nn
from transformers import AutoModelForPreTraining, ElectraConfig, PreTrainedModel, PreTrainedTokenizerBase

from hfrecipes.modeling.architectures import common_config
from hfrecipes.recipe.spec import Scratch

SPREAD = 0.09
"""Of the first weights. At the usual 0.02, a narrow feed-forward layer is all but linear and cannot combine tokens."""
_OFFSETS = (-1, 1, -2, 2)


def new_discriminator(scratch: Scratch, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    config = ElectraConfig(
        **common_config(scratch, tokenizer),
        embedding_size=min(scratch.width, 128),
        intermediate_size=4 * scratch.width,
        initializer_range=SPREAD,
        hidden_dropout_prob=scratch.dropout,
        attention_probs_dropout_prob=0.0,
    )
    model = AutoModelForPreTraining.from_config(config)
    attend_to_neighbours(model.electra)
    return model


@torch.no_grad()
def attend_to_neighbours(body: PreTrainedModel) -> None:
    """The first dimensions hold the position as sinusoids, and each head's query turns them by its offset."""
    config, embeddings = body.config, body.embeddings
    size = config.hidden_size // config.num_attention_heads
    waves = min(8, size // 2, config.embedding_size // 8)
    kept, speeds = 2 * waves, 2.2 * 0.6 ** torch.arange(waves)
    angles = torch.arange(config.max_position_embeddings)[:, None] * speeds
    embeddings.position_embeddings.weight.zero_()[:, :kept] = 2.5 * SPREAD * torch.cat([angles.sin(), angles.cos()], 1)
    embeddings.word_embeddings.weight[:, :kept] = 0
    embeddings.token_type_embeddings.weight.zero_()
    if hasattr(body, "embeddings_project"):
        projection = nn.init.orthogonal_(body.embeddings_project.weight)
        projection[:kept], projection[:, :kept] = 0, 0
        projection[:kept, :kept] = torch.eye(kept)
    for depth, layer in enumerate(body.encoder.layer):
        query, key = (
            each.weight.mul_(0.2).unflatten(0, (-1, size))
            for each in (layer.attention.self.query, layer.attention.self.key)
        )
        for head in range(config.num_attention_heads):
            turn = speeds * _OFFSETS[(depth * config.num_attention_heads + head) % len(_OFFSETS)]
            cos, sin = turn.cos().diag(), turn.sin().diag()
            query[head, :kept, :kept] = 1.2 * torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])
            key[head, :kept, :kept] = 1.2 * torch.eye(kept)
    config.initializer_range = 0.02  # For the heads that later recipes add.
