"""Puts a checkpoint's weights back into a model: all of them, or none and an error.

`save_pretrained` stores weights under the names, and in the pieces, in which the model was published. The Trainer
reloads them by the model's present names, and passes over those that do not match.
"""

import copy
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from xxhash import xxh3_128

from hfrecipes.errors import UserError
from hfrecipes.modeling import compat
from hfrecipes.modeling.fetching import optional_file

ADAPTER_WEIGHTS = "adapter_model.safetensors"
CLASSIFIER_CONFIG = "classifier_config.json"
"""Beside a classifier's adapter: the model's config, with its labels."""

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def weights_digest(weights: Iterable[Tensor]) -> str:
    digest = xxh3_128()
    for weight in weights:
        digest.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def can_restore(model: PreTrainedModel, folder: Path) -> bool:
    """False for what only the Trainer reads: pickles, prompt tuning, and several adapters side by side."""
    if isinstance(model, PeftModel):
        plain = list(model.peft_config) == ["default"] and not model.active_peft_config.is_prompt_learning
        return plain and (folder / ADAPTER_WEIGHTS).is_file()
    return hasattr(model, "save_pretrained") and any(folder.glob("model*.safetensors"))


def restore_weights(model: PreTrainedModel, folder: Path) -> None:
    if isinstance(model, PeftModel):
        restore_adapter(model, load_file(folder / ADAPTER_WEIGHTS), str(folder))
        return
    stored, own = _under_own_names(model, folder), model.state_dict(keep_vars=True)
    covered = {id(own[name]) for name in stored.keys() & own.keys()}  # Tied weights are stored once.
    computed = compat.unsaved_weights(model)
    missing = [name for name, weight in own.items() if id(weight) not in covered and name not in computed]
    unexpected = [name for name, weight in stored.items() if name not in own or weight.shape != own[name].shape]
    _refuse_mismatch(str(folder), missing, unexpected)
    model.load_state_dict(stored, strict=False)


def restore_adapter(model: PeftModel, stored: dict[str, Tensor], name: str) -> None:
    own = get_peft_model_state_dict(model, save_embedding_layers=False)
    if {key: weight.shape for key, weight in own.items()} == {key: weight.shape for key, weight in stored.items()}:
        for key, weight in own.items():  # peft would convert these names, though they are the model's already.
            weight.copy_(stored[key])
        return
    try:
        result = set_peft_model_state_dict(model, stored)
    except (KeyError, RuntimeError) as error:  # A head that it lacks, or a weight of another size.
        cause = str(error).strip().splitlines()[-1].strip()
        raise UserError(f"{name} does not fit the model: {cause} Give the model that it was trained on.") from error
    adapted = {key for key, _ in model.named_parameters() if "default" in key.split(".")}
    _refuse_mismatch(name, adapted.intersection(result.missing_keys), result.unexpected_keys)


def _under_own_names(model: PreTrainedModel, folder: Path) -> dict[str, Tensor]:
    own = {name: weight.to("meta") for name, weight in model.state_dict().items()}
    name_of = {id(weight): name for name, weight in own.items()}
    saved_as = {name: name_of.get(id(weight)) for name, weight in compat.as_saved(model, dict(own)).items()}
    if all(saved_as.values()):
        files = sorted(folder.glob("model*.safetensors"))
        return {saved_as.get(name) or name: weight for file in files for name, weight in load_file(file).items()}
    # Saving has split or transposed some, as it does a mixture's experts, and only `from_pretrained` undoes that.
    loaded, report = type(model).from_pretrained(
        folder, config=copy.deepcopy(model.config), dtype=model.dtype, output_loading_info=True
    )
    _refuse_mismatch(str(folder), report["missing_keys"], report["unexpected_keys"])
    return dict(loaded.state_dict())


def _refuse_mismatch(name: str, missing: Collection[str], unexpected: Collection[str]) -> None:
    faults = []
    if missing:
        faults.append(f"it lacks {len(missing)} of the model's weights, such as {min(missing)}")
    if unexpected:
        faults.append(f"it has {len(unexpected)} that the model has no place for, such as {min(unexpected)}")
    if faults:
        raise UserError(
            f"{name} does not fit the model: {', and '.join(faults)}. Give the model that it was saved from."
        )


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
