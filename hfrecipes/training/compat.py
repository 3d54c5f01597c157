"""Every use of a private name of transformers or accelerate, and what differs between their supported versions.

It imports nothing of ours, so any layer may use it.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, Trainer
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_outputs import CausalLMOutputWithPast

CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
"""What `forward` and its output call the keys and values so far."""
GENERATION_ORIGIN = "_from_model_config"
"""The entry of a `GenerationConfig` that says where it came from, and sets nothing."""


class HookedTrainer(Trainer):
    """Hands the Trainer's private steps to methods that a subclass may override."""

    # The loss is already divided by the count of the whole step.
    loss_is_scaled_for_ga = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not hasattr(Trainer, "loss_is_scaled_for_ga"):  # Older versions go by this instead.
            self.model_accepts_loss_kwargs = True

    def _track_num_input_tokens(self, inputs: Any) -> None:
        self.count_tokens(inputs)

    def count_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(inputs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.write_checkpoint(model, trial)

    def write_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)

    def write_weights(self, folder: str) -> None:
        self.save_model(folder, _internal_call=True)

    def write_optimizer(self, folder: str) -> None:
        self._save_optimizer_and_scheduler(folder)
        self._save_scaler(folder)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if not self.restore_from(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self.restore_from(self.state.best_model_checkpoint):
            super()._load_best_model()

    def restore_from(self, checkpoint: str) -> bool:
        """False leaves the weights to the Trainer."""
        return False

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        position = super()._init_training_state(*args, **kwargs)
        self.on_state_ready()
        return position

    def on_state_ready(self) -> None:
        """`state` has been made, or read from a checkpoint."""

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if not self.control.should_training_stop:  # Resumed at its end, the Trainer would take one step more.
            super()._run_epoch(*args, **kwargs)

    def _get_eval_sampler(self, eval_dataset: Any) -> None:
        """Keeps the rows in order, which length grouping would not."""

    def prepared_inputs(self, inputs: Any) -> Any:
        return self._prepare_inputs(inputs)

    def forget_preparation(self) -> None:
        """`evaluate` marks the model as prepared, and accelerate would then leave DDP out of `train` in silence."""
        if getattr(self.model, "_is_accelerate_prepared", False):
            self.model._is_accelerate_prepared = False
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)


def use_one_gpu(arguments: Any) -> None:
    arguments._n_gpu = 1


def without_autocast(module: nn.Module) -> Callable[..., Any]:
    """The module's `forward` as it was before accelerate wrapped it in autocast."""
    return vars(module).get("_original_forward", module.forward)


def has_device_hook(module: nn.Module) -> bool:
    return hasattr(module, "_hf_hook")


def recomputes_activations(model: Any) -> bool:
    if hasattr(type(model), "is_activation_checkpointing"):
        return bool(model.is_activation_checkpointing)
    return bool(model.is_gradient_checkpointing)


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def takes_custom_masks(model: Any) -> bool:
    return bool(model._supports_attention_backend)


def takes_dynamic_cache(model: Any) -> bool:
    return bool(model._supports_default_dynamic_cache())


def unsaved_weights(model: Any) -> Collection[str]:
    """Those that `save_pretrained` leaves out, since loading computes them."""
    return model._keys_to_ignore_on_save or ()


def as_saved(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the names, and in the pieces, in which `save_pretrained` stores them."""
    return revert_weight_conversion(model, weights)


def generation_defaults() -> dict[str, Any]:
    return GenerationConfig._get_default_generation_params()


def next_generation_inputs(model: Any, outputs: Any, inputs: dict[str, Any]) -> dict[str, Any]:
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
