"""Runs a model for a predictor."""

import copy
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from hfrecipes.compute.batch import Batch, pad, to_device
from hfrecipes.compute.classifier import Classifier
from hfrecipes.compute.encoders import token_states
from hfrecipes.generate.decoding import decode
from hfrecipes.generate.fast.loops import Watcher
from hfrecipes.limits import MAX_ENCODER_TOKENS
from hfrecipes.modeling.memory import token_budget
from hfrecipes.modeling.spec import ModelSpec

TOO_LONG = "the input has"
"""How the refusal of a prompt that does not fit begins."""


class NeedsTorchModel(Exception):
    """An export that has to give its own answers was asked for `model`."""


class Engine:
    """A torch model, with the tokenizer and the limits of `spec`."""

    steers = True
    """Whether a constraint can act on each of its tokens."""

    def __init__(self, model: PreTrainedModel, spec: ModelSpec) -> None:
        self.model, self.spec = model, spec

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def positions(self) -> int | None:
        return self.spec.positions

    @property
    def generation_config(self) -> GenerationConfig:
        return self.model.generation_config

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        return self.model(**to_device(batch, self.model.device)).logits

    @torch.no_grad()
    def class_logits(self, batch: Batch) -> Tensor:
        return Classifier(self.model).logits(to_device(batch, self.model.device)).cpu()

    @torch.no_grad()
    def token_states(self, batch: Batch) -> Iterator[tuple[list[int], Tensor]]:
        """Rows of the batch with their last hidden states, a few at a time."""
        yield from token_states(self.model, to_device(batch, self.device), token_budget(self.model, self.device))

    def generate(
        self, prompts: Sequence[list[int]], config: GenerationConfig, watchers: Sequence[Watcher | None] = ()
    ) -> list[list[int]]:
        """The new tokens of `config.num_return_sequences` outputs for each prompt."""
        return decode(self.model, self.spec.tokenizer, self.prompt_batch(prompts), config, watchers=watchers)

    def prompt_batch(self, prompts: Sequence[list[int]]) -> Batch:
        left = not self.spec.is_encoder_decoder
        masks = [[1] * len(prompt) for prompt in prompts]
        batch = {"input_ids": pad(prompts, self.spec.pad_id, left=left), "attention_mask": pad(masks, 0, left=left)}
        return to_device(batch, self.device)

    def room_for_output(self, prompt: Sequence[int], wanted: int) -> int:
        """How many of `wanted` new tokens fit in the model's window after this prompt."""
        if (positions := self.positions) is None:
            return 0 if self.spec.is_encoder_decoder and len(prompt) > MAX_ENCODER_TOKENS else wanted
        if self.spec.is_encoder_decoder:
            return min(wanted, positions - 1) if len(prompt) <= positions else 0
        return max(0, min(wanted, positions - len(prompt)))

    def too_long(self, prompt: Sequence[int]) -> str:
        if self.positions is None:
            return f"{TOO_LONG} {len(prompt):,} tokens, and the limit is {MAX_ENCODER_TOKENS:,}"
        return f"{TOO_LONG} {len(prompt):,} tokens, and the model takes {self.positions:,} with its output"


def with_budget(config: GenerationConfig, budget: int) -> GenerationConfig:
    config = copy.deepcopy(config)
    config.max_new_tokens = budget
    return config


def by_budget(budgets: Mapping[int, int]) -> dict[int, list[int]]:
    """Row numbers, grouped by their token budget: `generate` takes one for a whole batch."""
    groups: dict[int, list[int]] = {}
    for index, budget in budgets.items():
        groups.setdefault(budget, []).append(index)
    return groups
