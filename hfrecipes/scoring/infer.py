"""Picks the scorer for a model that comes without a recipe."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.models.auto import modeling_auto as auto

from hfrecipes.errors import UserError
from hfrecipes.scoring.chunked import ReformerScorer
from hfrecipes.scoring.labels import LabelScorer
from hfrecipes.scoring.routed import RoutedScorer, has_router_loss
from hfrecipes.scoring.shapes import CausalShape, EncoderDecoderShape, Shape
from hfrecipes.scoring.sums import Scorer
from hfrecipes.scoring.tokens import TokenScorer, bare_model


def infer_scorer(model: Any, *, sharded: bool = False, router_loss: bool = False) -> Callable[[], Scorer]:
    """A function that builds the model's scorer, to be called once the model is on its device.

    A mixture of experts gets its router's loss if its config or `router_loss` asks for it.
    """
    bare = bare_model(model)
    names = [cls.__name__ for cls in type(bare).__mro__]

    sees_images = any(name in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values() for name in names)

    def is_a(suffix: str, known: dict[str, str]) -> bool:
        return any(name.endswith(suffix) or name in known.values() for name in names)

    def token_scorer(shape: type[Shape]) -> Scorer:
        asked = router_loss or getattr(bare.config.get_text_config(), "output_router_logits", False)
        # Sharded weights cannot be probed.
        routed = asked and (hasattr(bare.config, "output_router_logits") if sharded else has_router_loss(bare))
        return (RoutedScorer if routed else TokenScorer)(model, shape, sharded=sharded)

    if is_a("ForSequenceClassification", {}) or is_a("ForTokenClassification", {}):
        return partial(LabelScorer, model, sharded=sharded)
    if getattr(getattr(bare, "config", None), "is_encoder_decoder", False):
        if is_a("ForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES):
            return partial(token_scorer, EncoderDecoderShape)
    elif is_a("ForMaskedLM", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return partial(TokenScorer, model, Shape, sharded=sharded)
    elif is_a("ForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or sees_images:
        if bare.config.model_type == "reformer":
            return partial(ReformerScorer, model, sharded=sharded)
        return partial(token_scorer, CausalShape)
    raise UserError(
        f"RecipeTrainer cannot tell what {names[0]} predicts. It trains causal, masked and encoder-decoder "
        "language models, and sequence and token classifiers; use transformers.Trainer for others."
    )
