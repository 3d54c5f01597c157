"""Writes a model as a plain transformers folder."""

import dataclasses
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, PreTrainedModel

from hfrecipes.modeling.loading import load_model
from hfrecipes.modeling.private import set_values_aside
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.weights import has_tower, put_under_tower
from hfrecipes.runs.writing import Json


def config_for_all(stored: Json, model: PreTrainedModel) -> Json:
    """As long as transformers 5 still reads the same from it."""
    added = {"torch_dtype": stored["dtype"]} if "dtype" in stored else {}
    if stored.get("scale_decoder_outputs") is False:  # How T5 used to say that its output layer is its own.
        added["tie_word_embeddings"] = False
    rope = _rope_keys(stored.get("rope_parameters") or {})
    if rope:
        before, after = (type(model.config).from_dict(_as_read(each)) for each in (stored, rope | stored))
        rope = rope if before.rope_parameters == after.rope_parameters else {}
    return rope | stored | added


def _as_read(stored: Json) -> Json:
    """A copy. transformers stores infinity as {"__float__": "Infinity"}, and `from_dict` does not undo that."""
    return dict(json.loads(json.dumps(stored), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x))


def _rope_keys(parameters: Json) -> Json:
    whole = parameters.get("full_attention", parameters)
    keys = {name: whole[name] for name in ("rope_theta", "partial_rotary_factor") if name in whole}
    if whole.get("rope_type", "default") != "default":
        keys["rope_scaling"] = {name: value for name, value in whole.items() if name not in keys}
    if local := parameters.get("sliding_attention"):
        keys["rope_local_base_freq"] = local["rope_theta"]
    return keys


def tokenizer_for_all(stored: Json, spec: ModelSpec) -> Json:
    local = {"name_or_path", "is_local", "local_files_only"}  # Where it was loaded from is nobody's business.
    stored = {key: value for key, value in stored.items() if key not in local and not key.endswith("_file")}
    if spec.tokenizer.chat_template:
        stored["chat_template"] = spec.tokenizer.get_chat_template()
    if stored.get("tokenizer_class") == "TokenizersBackend":
        stored["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stored.get("extra_special_tokens"), list):
        stored["additional_special_tokens"] = stored.pop("extra_special_tokens")
    return stored


def export_model(model: PreTrainedModel, spec: ModelSpec, dtype: torch.dtype, folder: Path) -> None:
    """Casts the model's weights to `dtype` in place, and saves them with the tokenizer."""
    model.to("cpu")
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    if has_tower(spec.config) and not has_tower(model.config) and model.can_generate():
        whole = load_model(AutoModelForImageTextToText, dataclasses.replace(spec, adapter=None), dtype)
        model = put_under_tower(model, whole)
    if hasattr(model.config, "use_cache"):
        model.config.use_cache = True
    for path in spec.processor_files:
        shutil.copyfile(path, folder / path.name)
    model.save_pretrained(folder)
    spec.tokenizer.save_pretrained(folder)
    _edit(folder / "tokenizer_config.json", lambda stored: tokenizer_for_all(stored, spec))
    _edit(folder / "config.json", lambda stored: set_values_aside(config_for_all(stored, model), folder))


def _edit(path: Path, change: Callable[[Json], Json]) -> None:
    changed = change(json.loads(path.read_text(encoding="utf-8")))
    path.write_text(json.dumps(changed, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
