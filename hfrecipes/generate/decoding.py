"""Decodes, with or without a constraint: by the fast loops where they apply, and else by the one call of `generate`."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteria,
    StoppingCriteriaList,
)

from hfrecipes.generate.constraint import Constraint
from hfrecipes.generate.fast.loops import Watcher, one_by_one, with_beams
from hfrecipes.generate.fast.stepper import completed, open_stepper


@torch.no_grad()
def decode(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, Tensor],
    config: GenerationConfig,
    constraint: Constraint | None = None,
    steering: LogitsProcessor | None = None,
    watchers: Sequence[Watcher | None] = (),
) -> list[list[int]]:
    """The new tokens of each sequence, up to and with its end token. Each may have a watcher, which beams ignore."""
    whole = completed(config, model.generation_config)
    is_simple = not constraint or (constraint.needs_only_states and whole.num_beams == 1)
    is_plain = is_simple and not steering and inputs.keys() == {"input_ids", "attention_mask"}
    if is_plain and (stepper := open_stepper(model, unpadded(inputs), whole)):
        if whole.num_beams > 1:
            return with_beams(stepper, whole, end_ids(whole))
        return one_by_one(stepper, whole, end_ids(whole), watchers, constraint)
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
    watching = _Watching(watchers, start, end_ids(config))
    if any(watchers) and whole.num_beams == 1:
        extra["stopping_criteria"] = StoppingCriteriaList([watching])
    sequences = model.generate(**inputs, generation_config=config, logits_processor=processors, **extra)
    ends, outputs = set(end_ids(config)), sequences[:, start:].tolist()
    outputs = [ids[: watching.lengths.get(at)] for at, ids in enumerate(outputs)]
    return [ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids))] for ids in outputs]


def unpadded(inputs: Mapping[str, Tensor]) -> list[list[int]]:
    return [ids[real.bool()].tolist() for ids, real in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]


class _Watching(StoppingCriteria):
    def __init__(self, watchers: Sequence[Watcher | None], start: int, ends: list[int]) -> None:
        self._watchers, self._start, self._ends = watchers, start, ends
        self.lengths: dict[int, int] = {}
        """Of the sequences that have ended."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        for at, (ids, watcher) in enumerate(zip(input_ids[:, self._start :].tolist(), self._watchers, strict=True)):
            if at not in self.lengths and (ids[-1] in self._ends or (watcher and watcher(ids))):
                self.lengths[at] = len(ids)
        return input_ids.new_tensor([at in self.lengths for at in range(len(input_ids))], dtype=torch.bool)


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
