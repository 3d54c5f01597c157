"""Runs `generate` on a batch of prompts of different lengths."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, NoRepeatNGramLogitsProcessor

from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives.base import Prediction, pad
from hfrecipes.objectives.options import GenerationOptions


def continue_prompts(
    model: Any,
    spec: ModelSpec,
    prompts: Sequence[list[int]],
    options: GenerationOptions,
    read: Callable[[list[int], list[int]], Prediction],
) -> list[list[Prediction]]:
    """A causal model's free continuations of each prompt. `read` takes the tokens of a prompt and of a continuation."""
    config = options.resolve(model.generation_config)
    budgets = {at: room_for_output(spec, ids, config.max_new_tokens) for at, ids in enumerate(prompts)}
    results: list[list[Prediction]] = [[] for _ in prompts]
    for budget, group in by_budget(budgets).items():
        if not budget:
            for at in group:
                results[at] = [Prediction("", "refused", too_long(spec, prompts[at]))] * options.samples
            continue
        inputs = prompt_inputs(model, spec, [prompts[at] for at in group])
        for number, ids in enumerate(generate_tokens(model, spec, inputs, with_budget(config, budget))):
            at = group[number // options.samples]
            ids, ended = split_end(ids, config)
            results[at].append(dataclasses.replace(read(prompts[at], ids), status="ok" if ended else "cut_off"))
    return results


def prompt_inputs(model: Any, spec: ModelSpec, prompts: Sequence[Sequence[int]]) -> dict[str, Tensor]:
    left = not spec.is_encoder_decoder
    return {
        "input_ids": pad(prompts, spec.pad_id, left=left).to(model.device),
        "attention_mask": pad([[1] * len(prompt) for prompt in prompts], 0, left=left).to(model.device),
    }


def room_for_output(spec: ModelSpec, prompt: Sequence[int], wanted: int) -> int:
    """How many of `wanted` new tokens fit in the model's window after this prompt."""
    if spec.positions is None:
        return wanted
    if spec.is_encoder_decoder:
        return min(wanted, spec.positions - 1) if len(prompt) <= spec.positions else 0
    return max(0, min(wanted, spec.positions - len(prompt)))


def too_long(spec: ModelSpec, prompt: Sequence[int]) -> str:
    return f"the input has {len(prompt):,} tokens, and the model takes {spec.positions:,} with its output"


def with_budget(config: GenerationConfig, budget: int) -> GenerationConfig:
    config = copy.deepcopy(config)
    config.max_new_tokens = budget
    return config


def end_ids(config: GenerationConfig) -> list[int]:
    return config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]


def generate_tokens(
    model: Any,
    spec: ModelSpec,
    inputs: Mapping[str, Tensor],
    config: GenerationConfig,
    extra_processors: Sequence[LogitsProcessor] = (),
) -> list[list[int]]:
    """The new tokens of each sequence, up to and with its end token."""
    start = 1 if spec.is_encoder_decoder else inputs["input_ids"].shape[1]
    config, processors = copy.deepcopy(config), LogitsProcessorList()
    if config.no_repeat_ngram_size and not spec.is_encoder_decoder:
        processors.append(_AfterPrompt(NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size), start))
        config.no_repeat_ngram_size = 0
    processors.extend(extra_processors)
    extra = {"tokenizer": spec.tokenizer} if config.stop_strings else {}
    sequences = model.generate(**inputs, generation_config=config, logits_processor=processors, **extra)
    ends = set(end_ids(config))
    outputs = sequences[:, start:].tolist()
    return [ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids))] for ids in outputs]


class _AfterPrompt(LogitsProcessor):
    """Hides a causal model's prompt from a processor, so that a ban on repeats does not forbid quoting it."""

    def __init__(self, processor: LogitsProcessor, start: int) -> None:
        self.processor, self.start = processor, start

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return self.processor(input_ids[:, self.start :], scores)


def split_end(ids: list[int], config: GenerationConfig) -> tuple[list[int], bool]:
    """The tokens of the text, and whether the model ended it."""
    ended = bool(ids) and ids[-1] in end_ids(config)
    return (ids[:-1] if ended else ids), ended


def by_budget(budgets: Mapping[int, int]) -> dict[int, list[int]]:
    """Row numbers, grouped by their token budget: `generate` takes one for a whole batch."""
    groups: dict[int, list[int]] = {}
    for index, budget in budgets.items():
        groups.setdefault(budget, []).append(index)
    return groups
