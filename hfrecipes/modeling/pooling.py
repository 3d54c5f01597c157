"""How a classifier pools: the tokens of a text by their mean, and the pieces of a long text by their evidence."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

MOST_TONES = 3
"""Up to this many labels are usually a tone, and more are subjects."""
_WEIGHT_OF_MEAN = 30.0
"""Against the first token's own vector, which the layer's residual connection adds."""


class _Parts(NamedTuple):
    """Where they lie in a classifier, and the last three in one of its layers."""

    layers: str
    dense: str
    """Between the first token's vector and the last layer."""
    value: str = "attention.self.value"
    output: str = "attention.output.dense"
    widening: str = "intermediate.dense"


_ROBERTA = _Parts("roberta.encoder.layer", "classifier.dense")
_PARTS = {
    "bert": _Parts("bert.encoder.layer", "bert.pooler.dense"),
    "distilbert": _Parts(
        "distilbert.transformer.layer", "pre_classifier", "attention.v_lin", "attention.out_lin", "ffn.lin1"
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


def takes_mean_pooling(config: PreTrainedConfig) -> bool:
    return config.model_type in _PARTS and not getattr(config, "is_decoder", False)


@torch.no_grad()
def add_mean_pooling(model: PreTrainedModel) -> None:
    """Adds one ordinary layer that attends to all tokens alike, so that the first token comes to hold their mean.

    A head learns far more from that mean than from an untuned first token. Queries and keys that are both zero get no
    gradient, so training leaves the attention even.
    """
    parts, identity = _PARTS[model.config.model_type], torch.eye(model.config.hidden_size)
    layers, dense = model.get_submodule(parts.layers), model.get_submodule(parts.dense)
    layer = copy.deepcopy(layers[-1])
    for name, weight in layer.named_parameters():
        if name != f"{parts.widening}.weight":
            weight.fill_(1 if name.lower().endswith("norm.weight") else 0)
    layer.get_submodule(parts.value).weight.copy_(identity)
    layer.get_submodule(parts.output).weight.copy_(_WEIGHT_OF_MEAN * identity)
    layers.append(layer)
    model.config.num_hidden_layers += 1
    dense.weight.copy_(identity / 4)  # Small enough for a tanh to be nearly linear.
    dense.bias.fill_(0.5 if model.config.model_type == "distilbert" else 0)  # That has a ReLU.


def pool_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """A text's logits from (sequences, labels): of the text itself, or of the empty text and then of each piece."""
    return logits[0] if len(logits) == 1 else (piece_weights(logits, config) * logits[1:]).sum(0)


def piece_weights(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """(pieces, 1 or labels), adding up to 1 in each column. A piece counts by how far it is from saying nothing."""
    empty, pieces, labels = logits[0], logits[1:], logits.shape[1]
    if config.problem_type == "multi_label_classification":  # A text has each label that one of its pieces has.
        return torch.zeros_like(pieces).scatter(0, pieces.argmax(0, keepdim=True), 1)
    if labels == 1:
        evidence = torch.minimum((pieces - empty).abs(), (pieces - getattr(config, "usual_label", empty)).abs())[:, 0]
    else:
        # Pieces that agree on no label are mostly small talk, and their mean is then what saying nothing looks like.
        agreement = (2 * pieces.argmax(1).bincount().max() / len(pieces)).clamp(max=1)
        evidence = _peak(pieces - torch.lerp(pieces.mean(0), empty, agreement))
        if labels <= MOST_TONES:  # The empty text leans to one tone, which must not strengthen the other.
            evidence = torch.minimum(evidence, _peak(pieces))
    # The power grows with the pieces, so that many weak ones never add up to a strong one. It grows with the labels,
    # since over many of them strong and weak pieces differ by a smaller ratio.
    power = math.log(len(pieces)) * max(1, math.sqrt(labels) / 2)
    return (power * evidence.clamp(min=1e-6).log()).softmax(0)[:, None]


def _peak(logits: Tensor) -> Tensor:
    """How far each row is from even odds. The 4-norm favours one high label over many raised ones."""
    return torch.linalg.vector_norm(logits - logits.mean(1, keepdim=True), ord=4, dim=1)
