"""Reads a model's config and tokenizer, which is how every command starts on a model."""

import dataclasses
import json
import logging
import re
from datetime import date
from pathlib import Path

from transformers import AddedToken, AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase

from hfrecipes.errors import UserError
from hfrecipes.modeling.fetching import ADAPTER_CONFIG, check_available, explained, locate, optional_file
from hfrecipes.modeling.private import values_beside
from hfrecipes.modeling.spec import ModelSpec, load_tokenizer, set_languages
from hfrecipes.modeling.weights import ADAPTER_WEIGHTS, CLASSIFIER_CONFIG, processor_files
from hfrecipes.recipe.spec import Pretrained, Scratch

_CLOCK = re.compile(r"""strftime_now\(\s*(["'])([^"']*)\1\s*\)""")

logger = logging.getLogger("hfrecipes")


def settle_template(tokenizer: PreTrainedTokenizerBase, model: Pretrained) -> str | None:
    """Returns the date that the template now prints, if it read the clock. The options stay open to a caller."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    for name in model.template_options:
        if not (name.isidentifier() and re.search(rf"\b{name}\b", template)):
            cause = "does not read it" if template else "is missing"
            raise UserError(f"model.template_options.{name}: the chat template of {model.name} {cause}. Leave it out.")
    day = date.fromisoformat(model.template_date) if model.template_date else date.today()
    defaults = "".join(
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in model.template_options.items()
    )
    dated, clocks = _CLOCK.subn(lambda found: repr(day.strftime(found[2])), template)
    if isinstance(tokenizer.chat_template, dict):
        tokenizer.chat_template["default"] = defaults + dated
    elif template:
        tokenizer.chat_template = defaults + dated
    return day.isoformat() if clocks else None


def open_model(model: Pretrained | Scratch) -> ModelSpec:
    if isinstance(model, Scratch):
        raise UserError("This recipe starts from random weights. Run it first, and give that run in its place.")
    location, trusted = locate(model.name), model.trust_remote_code
    revision = check_available(location, model.revision)
    if adapter_config := optional_file(location, ADAPTER_CONFIG, revision):
        return _open_adapter(model, location, revision, adapter_config)
    with explained(model.name):
        config = AutoConfig.from_pretrained(location, revision=revision, trust_remote_code=trusted)
    _refuse_quantized(model.name, config)
    config.update({key: value for key, value in values_beside(Path(location)).items() if hasattr(config, key)})
    if model.tokenizer:
        tokenizer = load_tokenizer(model.tokenizer, locate(model.tokenizer), revision=None, trust_remote_code=trusted)
    else:
        tokenizer = load_tokenizer(model.name, location, revision=revision, trust_remote_code=trusted)
    known = len(tokenizer)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in model.new_tokens])
    set_languages(tokenizer, model)
    files = processor_files(config, location, revision)
    return ModelSpec(
        model.name,
        location,
        config,
        tokenizer,
        tuple(range(known, len(tokenizer))),
        trust_remote_code=trusted,
        revision=revision,
        template_date=settle_template(tokenizer, model),
        processor_files=files,
    )


def _refuse_quantized(name: str, config: PreTrainedConfig) -> None:
    for part in (config, config.get_text_config()):
        if quantization := getattr(part, "quantization_config", None):
            raise UserError(
                f"{name} is quantized ({quantization.get('quant_method', 'bitsandbytes')}), and such weights cannot be "
                "trained or merged into. Give the unquantized model that it was made from, with --lora if it is large."
            )


def _open_adapter(model: Pretrained, location: str, revision: str | None, config_file: Path) -> ModelSpec:
    """A peft adapter stands for its base with the adapter merged in."""
    with explained(model.name):
        settings = json.loads(config_file.read_text(encoding="utf-8"))
    weights, base = optional_file(location, ADAPTER_WEIGHTS, revision), settings.get("base_model_name_or_path")
    merge = "Merge it with peft's merge_and_unload, and give the merged model."
    if settings.get("peft_type") != "LORA" or not weights or not base:
        raise UserError(f"{model.name} is an adapter, but no LoRA in safetensors that names its base. {merge}")
    if Path(location).is_dir() and any(Path(location).glob("model*.safetensors")):
        raise UserError(f"{model.name} holds both a model and an adapter. Move the adapter to a folder of its own.")
    own_tokenizer = model.name if optional_file(location, "tokenizer_config.json", revision) else None
    on_base = dataclasses.replace(
        model, name=base, revision=settings.get("revision"), tokenizer=model.tokenizer or own_tokenizer
    )
    try:
        spec = open_model(on_base)
    except UserError as error:
        raise UserError(f"{model.name} is an adapter for {base}. {error}") from error
    if labelled := optional_file(location, CLASSIFIER_CONFIG, revision):
        spec = dataclasses.replace(spec, config=AutoConfig.from_pretrained(labelled))
    logger.info(f"{model.name} is an adapter, which is merged into {base}.")
    return dataclasses.replace(spec, name=model.name, adapter=weights.parent, adapter_revision=revision)
