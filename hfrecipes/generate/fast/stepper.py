"""Chooses a way to step a model, once it has given the logits of the model's own `generate`."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from hfrecipes.compute.probes import found_once, logits_agree, probe_batch, reach
from hfrecipes.compute.tokens import is_prompt_tuned
from hfrecipes.generate.fast.causal import CausalStepper
from hfrecipes.generate.fast.t5 import FAMILIES, T5Stepper
from hfrecipes.modeling import compat
from hfrecipes.modeling.loading import bare_model

# The fields that the loops read themselves, or that have no bearing on them.
_HONOURED = frozenset(
    [
        "do_sample", "temperature", "top_k", "top_p", "num_beams", "length_penalty", "early_stopping",
        "no_repeat_ngram_size", "max_new_tokens", "max_length", "num_return_sequences", "bos_token_id", "eos_token_id",
        "pad_token_id", "decoder_start_token_id", "use_cache", "transformers_version", compat.GENERATION_ORIGIN,
    ]
)  # fmt: skip


class Stepper(Protocol):
    """Holds sequences, at first one for each prompt. Those of one prompt stay together, in the prompts' order."""

    logits: Tensor
    """After the prompts."""

    def step(self, parents: Tensor, tokens: Tensor) -> Tensor:
        """Replaces the sequences by these, each an earlier one with a token more. Returns the logits after them."""


def completed(config: GenerationConfig, own: GenerationConfig) -> GenerationConfig:
    """As `generate` fills it in: from the model's `own`, and then from the library's defaults."""
    config = copy.deepcopy(config)
    for name, value in [*own.to_diff_dict().items(), *compat.generation_defaults().items()]:
        if getattr(config, name, None) is None:
            setattr(config, name, value)
    return config


def beyond_plain_search(config: GenerationConfig) -> list[str]:
    """The settings that ask for more than greedy decoding, sampling or beams."""
    defaults = compat.generation_defaults()
    given = {name: value for name, value in config.to_diff_dict().items() if name not in _HONOURED}
    beyond = [name for name, value in given.items() if value not in (None, defaults.get(name, False))]
    return beyond + ["do_sample with num_beams"] * bool(config.do_sample and (config.num_beams or 1) > 1)


def open_stepper(model: PreTrainedModel, prompts: Sequence[list[int]], config: GenerationConfig) -> Stepper | None:
    """None where the model, its device or the settings need `generate`. `config` is complete."""
    is_faster = model.device.type == "cpu" and can_step(model, prompts, config)
    return _stepper(bare_model(model), prompts, config) if is_faster else None


def can_step(model: PreTrainedModel, prompts: Sequence[list[int]], config: GenerationConfig) -> bool:
    is_plain = config.max_new_tokens and not beyond_plain_search(config)
    if model.training or is_prompt_tuned(model) or not (is_plain and all(prompts)):
        return False
    model = bare_model(model)
    if model.config.is_encoder_decoder:
        suits = model.config.model_type in FAMILIES and isinstance(config.decoder_start_token_id, int)
    else:
        suits = compat.takes_custom_masks(model) and max(map(len, prompts)) + config.max_new_tokens <= reach(model)
    return suits and found_once(model, "steps", lambda: _matches_generate(model, config))


def _stepper(model: PreTrainedModel, prompts: Sequence[list[int]], config: GenerationConfig) -> Stepper:
    if model.config.is_encoder_decoder:
        return T5Stepper(model, prompts, config.decoder_start_token_id)
    return CausalStepper(model, prompts)


def _matches_generate(model: PreTrainedModel, config: GenerationConfig) -> bool:
    """The second of two prompts that begin alike, beside sequences that it must not see."""
    other, ids = probe_batch(model, (7, 7))["input_ids"].tolist()
    prompt = other[:2] + ids[:3]
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": 3, "min_new_tokens": 3}
    config = copy.deepcopy(config)
    config.update(**greedy, max_length=None, min_length=None, output_logits=True, return_dict_in_generate=True)
    given = torch.tensor([prompt], device=model.device)
    expected = model.generate(input_ids=given, attention_mask=torch.ones_like(given), generation_config=config)
    first, second, _ = expected.sequences[0, -3:].tolist()
    stepper = _stepper(model, [other, prompt], config)
    found = [
        stepper.logits[1],
        stepper.step(torch.tensor([0, 1, 1]), torch.tensor([ids[4], ids[5], first]))[2],
        stepper.step(torch.tensor([2, 1]), torch.tensor([second, ids[4]]))[0],
    ]
    dtype = torch.bfloat16 if compat.without_autocast(model) != model.forward else model.dtype
    return logits_agree(torch.stack(found), torch.cat(expected.logits), dtype)


class LibraryStepper:
    def __init__(self, model: PreTrainedModel, input_ids: Tensor, model_kwargs: dict[str, Any]) -> None:
        self._model, self.input_ids, self._kwargs = model, input_ids, model_kwargs
        self.logits = self._forward(is_first=True)

    def step(self, parents: Tensor, tokens: Tensor) -> Tensor:
        following = compat.next_generation_inputs(self._model, self._outputs, self._kwargs)
        self._kwargs = {name: _select(name, value, parents) for name, value in following.items()}
        self.input_ids = torch.cat([self.input_ids[parents], tokens[:, None]], dim=1)
        return self._forward(is_first=False)

    def _forward(self, *, is_first: bool) -> Tensor:
        inputs = self._model.prepare_inputs_for_generation(
            self.input_ids, next_sequence_length=None if is_first else 1, is_first_iteration=is_first, **self._kwargs
        )
        self._outputs = self._model(**inputs, return_dict=True)
        return self._outputs.logits[:, -1].float()


def _select(name: str, value: Any, parents: Tensor) -> Any:
    """One of the model's arguments, with a row for each new sequence."""
    if isinstance(value, Tensor):
        return value[parents]
    if name == "encoder_outputs":
        return type(value)(last_hidden_state=value.last_hidden_state[parents])
    if hasattr(value, "reorder_cache"):
        value.reorder_cache(parents)
    return value
