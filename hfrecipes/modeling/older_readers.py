"""Adds the keys of transformers 4's layout, which Ollama and others read. Without them they guess, in silence."""

import json

from transformers import PreTrainedModel

from hfrecipes.modeling.spec import ModelSpec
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
    stored = dict(stored)
    if spec.tokenizer.chat_template:
        stored["chat_template"] = spec.tokenizer.get_chat_template()
    if stored.get("tokenizer_class") == "TokenizersBackend":
        stored["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(stored.get("extra_special_tokens"), list):
        stored["additional_special_tokens"] = stored.pop("extra_special_tokens")
    return stored
