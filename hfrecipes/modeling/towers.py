"""Keeps what a text model has beside it, a vision tower and its processor, which training never touches."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from hfrecipes.modeling.fetching import optional_file

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def has_tower(config: PreTrainedConfig) -> bool:
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and config.get_text_config() is not config


def processor_files(config: PreTrainedConfig, location: str, revision: str | None) -> tuple[Path, ...]:
    """They are copied as they are, since loading a processor would take torchvision."""
    if not has_tower(config):
        return ()
    return tuple(path for name in _PROCESSOR_FILES if (path := optional_file(location, name, revision)))


def put_under_tower(text_model: PreTrainedModel, whole: PreTrainedModel) -> Any:
    """`whole`, with the weights and generation settings of the text model that was trained apart from it."""
    whole.get_decoder().load_state_dict(text_model.get_decoder().state_dict(), assign=True)
    whole.get_output_embeddings().load_state_dict(text_model.get_output_embeddings().state_dict(), assign=True)
    if text_model.get_output_embeddings().weight is text_model.get_input_embeddings().weight:
        whole.get_output_embeddings().weight = whole.get_input_embeddings().weight
    whole.generation_config = text_model.generation_config
    return whole
