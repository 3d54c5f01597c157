"""The one call of `generate`, with or without a constraint."""

import copy
from collections.abc import Mapping

from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from hfrecipes.generate.constraint import Constraint


def decode(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, Tensor],
    config: GenerationConfig,
    constraint: Constraint | None = None,
    steering: LogitsProcessor | None = None,
) -> list[list[int]]:
    """The new tokens of each sequence, up to and with its end token."""
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    config, processors = copy.deepcopy(config), LogitsProcessorList()
    config.return_dict_in_generate = False
    if config.pad_token_id is None:
        config.pad_token_id = end_ids(config)[0]
    if config.no_repeat_ngram_size and not model.config.is_encoder_decoder:
        processors.append(_AfterPrompt(NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size), start))
        config.no_repeat_ngram_size = 0
    processors.extend(each for each in (steering, constraint) if each)
    extra = {"tokenizer": tokenizer} if config.stop_strings else {}
    sequences = model.generate(**inputs, generation_config=config, logits_processor=processors, **extra)
    ends, outputs = set(end_ids(config)), sequences[:, start:].tolist()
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


def end_ids(config: GenerationConfig) -> list[int]:
    return config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
