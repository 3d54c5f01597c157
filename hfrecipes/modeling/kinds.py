"""Tells what kind of model a config describes, and refuses one that a recipe cannot train."""

from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto as auto

from hfrecipes.errors import UserError
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.weights import has_tower

_FITTING = {
    "causal": "causal_lm, chat, text2text, keywords2text, poetry or classify",
    "encoder-decoder": "keywords2text or text2text",
    "masked": "classify, prune, mlm, coherence or next_sentence",
    "reformer": "keywords2text_reformer, causal_lm or text2text",
    "electra": "electra, classify or prune",
    "songnet": "songnet",
    "coherence": "coherence",
    "next_sentence": "next_sentence",
}


def model_kind(spec: ModelSpec) -> str:
    """`encoder-decoder`, `causal`, `masked`, or else the model's type.

    BERT and its kin also have causal classes, which would train them into nonsense, so those count as masked.
    """
    name = str(spec.config.model_type)
    if spec.is_encoder_decoder:
        return "encoder-decoder" if name in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES else name
    if name in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(spec.config, "is_decoder", False):
        return "masked"
    return "causal" if _has_causal_class(spec) or has_tower(spec.config) else name


def _has_causal_class(spec: ModelSpec) -> bool:
    own_code = "AutoModelForCausalLM" in (getattr(spec.config, "auto_map", None) or {})
    return own_code or spec.config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def causal_class(spec: ModelSpec) -> Any:
    """Some text models under a vision tower load only together with it."""
    if has_tower(spec.config) and not _has_causal_class(spec):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def require_kind(spec: ModelSpec, *kinds: str, example: str | None = None) -> None:
    """A kind is one of `model_kind`'s, or a model type."""
    if model_kind(spec) not in kinds and spec.config.model_type not in kinds:
        raise unfitting(spec, f"trains {' or '.join(kinds)} ones", example)


def unfitting(spec: ModelSpec, need: str, example: str | None) -> UserError:
    kind = spec.config.model_type if spec.config.model_type in _FITTING else model_kind(spec)
    other = f", or the recipe {_FITTING[kind]}" if kind in _FITTING else ""
    fix = f"Use --model {example}" if example else "Use no --model"
    article = "an" if kind[0] in "aeiou" else "a"
    return UserError(f"{spec.name} is {article} {kind} model, and this recipe {need}. {fix}{other}.")
