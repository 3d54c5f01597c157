"""Every use of a private name of a transformers model, and what differs between the supported versions."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel, TrainingArguments
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""What `forward` and its output call the keys and values so far."""
GENERATION_ORIGIN = "_from_model_config"
"""The entry of a `GenerationConfig` that says where it came from, and sets nothing."""


@contextmanager
def replaced(owner: object, **attributes: Any) -> Iterator[None]:
    """For as long as another library's code runs, where it has no hook."""
    own = vars(owner)
    previous = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(previous)


def without_autocast(module: nn.Module) -> Callable[..., Any]:
    """The module's `forward` as it was before accelerate wrapped it in autocast."""
    return vars(module).get("_original_forward", module.forward)


def has_device_hook(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook")


RECOMPUTING = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)
"""The setting's name."""


def recomputes_activations(model: PreTrainedModel) -> bool:
    if hasattr(type(model), "is_activation_checkpointing"):
        return bool(model.is_activation_checkpointing)
    return bool(model.is_gradient_checkpointing)


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


@contextmanager
def attending_by(config: PreTrainedConfig, name: str) -> Iterator[None]:
    """With the attention function that is registered under this name."""
    config = config.get_text_config(decoder=True)
    before, config._attn_implementation_internal = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def takes_custom_masks(model: PreTrainedModel) -> bool:
    return bool(model._supports_attention_backend)


def takes_dynamic_cache(model: PreTrainedModel) -> bool:
    return bool(model._supports_default_dynamic_cache())


def unsaved_weights(model: PreTrainedModel) -> Collection[str]:
    """Those that `save_pretrained` leaves out, since loading computes them."""
    return model._keys_to_ignore_on_save or ()


def kept_in_fp32(model: PreTrainedModel) -> Collection[str]:
    """The names of layers that transformers neither casts nor quantizes, such as T5's `wo`."""
    return {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}


def unsplit_blocks(model: nn.Module) -> Collection[str]:
    """The names of the classes that are a unit of sharding and of compiling."""
    return getattr(model, "_no_split_modules", None) or ()


def as_saved(model: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names, and in the pieces, in which `save_pretrained` stores them."""
    return revert_weight_conversion(model, weights)


def save_on_this_rank(model: PreTrainedModel, folder: str) -> None:
    """`save_pretrained` writes only on the first, whatever its `is_main_process` says."""
    model.should_save_on_this_rank = lambda _: True
    model.save_pretrained(folder)


def generation_defaults() -> dict[str, Any]:
    return GenerationConfig._get_default_generation_params()


def next_generation_inputs(model: PreTrainedModel, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    return model._update_model_kwargs_for_generation(outputs, inputs, model.config.is_encoder_decoder)


class PlainGeneration:
    """Ahead of a model's class, this puts back the generation that the class has replaced with its own."""

    prepare_inputs_for_generation = GenerationMixin.prepare_inputs_for_generation
    _prepare_position_ids_for_generation = GenerationMixin._prepare_position_ids_for_generation

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return True


def set_reformer_seeding(layer: Any, attention: Callable[[], None], feed_forward: Callable[[], None]) -> None:
    layer._init_attention_seed, layer._init_feed_forward_seed = attention, feed_forward


def wrap_reformer_hashing(attention: Any, wrapper: Callable[..., Tensor]) -> None:
    """`wrapper` gets the hashing function, and then its arguments."""
    attention._hash_vectors = partial(wrapper, partial(type(attention)._hash_vectors, attention))


def reformer_unit_length(attention: Any, vectors: Tensor) -> Tensor:
    return attention._len_norm(vectors)
