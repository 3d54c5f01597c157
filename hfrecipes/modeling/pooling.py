"""Makes a BERT classifier read the mean of its tokens, as sentence encoders are trained to, with no code of its own."""

import copy

import torch
from transformers import PreTrainedModel

_WEIGHT_OF_MEAN = 30.0
"""Against the first token's own vector, which the layer's residual connection adds."""


@torch.no_grad()
def add_mean_pooling(model: PreTrainedModel) -> None:
    """Adds one ordinary layer that attends to all tokens alike, so that the first token comes to hold their mean.

    Queries and keys that are both zero get no gradient, so training leaves the attention even.
    """
    body = model.base_model
    layer, identity = copy.deepcopy(body.encoder.layer[-1]), torch.eye(model.config.hidden_size)
    for name, weight in layer.named_parameters():
        if name != "intermediate.dense.weight":
            weight.fill_(1 if name.endswith("LayerNorm.weight") else 0)
    layer.attention.self.value.weight.copy_(identity)
    layer.attention.output.dense.weight.copy_(_WEIGHT_OF_MEAN * identity)
    body.encoder.layer.append(layer)
    model.config.num_hidden_layers += 1
    body.pooler.dense.weight.copy_(identity / 4)  # Small enough for its tanh to be nearly linear.
    body.pooler.dense.bias.zero_()
