"""Picks a model's loss by its class."""

from collections.abc import Callable, Mapping
from functools import partial

from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto as auto

from hfrecipes.compute.shapes import EncoderDecoderShape, Shape, causal_shape
from hfrecipes.compute.tokens import TokenModel
from hfrecipes.errors import UserError
from hfrecipes.losses.base import Loss
from hfrecipes.losses.classes import ClassLoss
from hfrecipes.losses.likelihood import Likelihood, RoutedLikelihood, has_router_loss
from hfrecipes.modeling.loading import bare_model


def infer_loss(model: PreTrainedModel, *, sharded: bool = False, router_loss: bool = False) -> Callable[[], Loss]:
    """A function that builds the model's loss, to be called once the model is on its device.

    A mixture of experts gets its router's loss if its config or `router_loss` asks for it.
    """
    bare = bare_model(model)
    names = [cls.__name__ for cls in type(bare).__mro__]
    sees_images = any(name in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values() for name in names)

    def is_a(suffix: str, known: Mapping[str, str]) -> bool:
        return any(name.endswith(suffix) or name in known.values() for name in names)

    def likelihood(shape: type[Shape]) -> Loss:
        asked = router_loss or getattr(bare.config.get_text_config(), "output_router_logits", False)
        # Sharded weights cannot be probed.
        if asked and (hasattr(bare.config, "output_router_logits") if sharded else has_router_loss(bare)):
            return RoutedLikelihood(TokenModel(model, shape, sharded=sharded))
        return Likelihood(TokenModel(model, shape, sharded=sharded))

    if is_a("ForSequenceClassification", {}) or is_a("ForTokenClassification", {}):
        return partial(ClassLoss, model, sharded=sharded)
    if getattr(getattr(bare, "config", None), "is_encoder_decoder", False):
        if is_a("ForSeq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES):
            return partial(likelihood, EncoderDecoderShape)
    elif is_a("ForMaskedLM", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES):
        return lambda: Likelihood(TokenModel(model, Shape, sharded=sharded))
    elif is_a("ForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or sees_images:
        return partial(likelihood, causal_shape(bare))
    raise UserError(
        f"RecipeTrainer cannot tell what {names[0]} predicts. It trains causal, masked and encoder-decoder "
        "language models, and sequence and token classifiers; use transformers.Trainer for others."
    )
