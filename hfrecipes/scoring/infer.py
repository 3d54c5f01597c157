"""Picks the scorer for a model that comes without a recipe."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.models.auto import modeling_auto as auto

from hfrecipes.errors import UserError
from hfrecipes.scoring.chunked import ReformerScorer
from hfrecipes.scoring.labels import LabelScorer
from hfrecipes.scoring.shapes import CausalShape, EncoderDecoderShape, Shape
from hfrecipes.scoring.sums import Scorer
from hfrecipes.scoring.tokens import TokenScorer, bare_model


def infer_scorer(model: Any, *, sharded: bool = False) -> Callable[[], Scorer]:
    """A function that builds the model's scorer, to be called once the model is on its device."""
    bare = bare_model(model)
    names = [cls.__name__ for cls in type(bare).__mro__]

    def is_a(suffix: str, known: dict[str, str]) -> bool:
        return any(name.endswith(suffix) or name in known.values() for name in names)

    if is_a("ForSequenceClassification", {}) or is_a("ForTokenClassification", {}):
        return partial(LabelScorer, model, sharded=sharded)
    if getattr(getattr(bare, "config", None), "is_encoder_decoder", False):
        if is_a("ForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES):
            return partial(TokenScorer, model, EncoderDecoderShape, sharded=sharded)
    elif is_a("ForMaskedLM", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return partial(TokenScorer, model, Shape, sharded=sharded)
    elif is_a("ForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        if getattr(bare.config, "output_router_logits", False):
            raise UserError(
                "RecipeTrainer does not add a mixture of experts' router loss. "
                "Set `output_router_logits=False`, or use transformers.Trainer."
            )
        if bare.config.model_type == "reformer":
            return partial(ReformerScorer, model, sharded=sharded)
        return partial(TokenScorer, model, CausalShape, sharded=sharded)
    raise UserError(
        f"RecipeTrainer cannot tell what {names[0]} predicts. It trains causal, masked and encoder-decoder "
        "language models, and sequence and token classifiers; use transformers.Trainer for others."
    )
