"""Finds how many tokens a model takes."""

import copy

import torch
from transformers import AutoModel, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

_LIMITS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_encoder_position_embeddings",
    "max_decoder_position_embeddings",
)


def most_tokens(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    limits = [limit for name in _LIMITS if (limit := getattr(config, name, None)) and limit > 0]
    return int(min(limits)) - _first_position(config) if limits else None


def _first_position(config: PreTrainedConfig) -> int:
    """RoBERTa and its kin number positions from just past the padding id."""
    if config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return 0
    with torch.device("meta"):
        body = AutoModel.from_config(copy.deepcopy(config))
    table = getattr(getattr(body, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else int(padding) + 1
