"""Runs a model for a predictor. It decodes by the fast loops where they apply, and else by one call of `generate`."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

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

from hfrecipes.compute.batch import Batch, pad, to_device
from hfrecipes.compute.encoders import Classifier, token_states
from hfrecipes.generate.constraint import Constraint
from hfrecipes.generate.fast.loops import StopCondition, one_by_one, with_beams
from hfrecipes.generate.fast.stepper import completed, open_stepper
from hfrecipes.generate.options import task_generation_config
from hfrecipes.limits import MAX_ENCODER_TOKENS
from hfrecipes.modeling.compat import replaced
from hfrecipes.modeling.memory import token_budget
from hfrecipes.modeling.spec import ModelSpec

T = TypeVar("T")

TOO_LONG = "the input has"
"""How the refusal of a prompt that does not fit begins."""


@torch.no_grad()
def decode(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    inputs: Mapping[str, Tensor],
    config: GenerationConfig,
    constraint: Constraint | None = None,
    steering: LogitsProcessor | None = None,
    stops: Sequence[StopCondition | None] = (),
) -> list[list[int]]:
    """The new tokens of each sequence, up to and with its end token. Beams ignore its stop condition."""
    whole = completed(config, model.generation_config)
    is_simple = not constraint or (constraint.needs_only_states and whole.num_beams == 1)
    is_plain = is_simple and not steering and inputs.keys() == {"input_ids", "attention_mask"}
    if is_plain and (stepper := open_stepper(model, unpadded(inputs), whole)):
        if whole.num_beams > 1:
            return with_beams(stepper, whole, end_ids(whole))
        return one_by_one(stepper, whole, end_ids(whole), stops, constraint)
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    config, processors = copy.deepcopy(config), LogitsProcessorList()
    config.return_dict_in_generate = False
    if config.pad_token_id is None:
        config.pad_token_id = end_ids(config)[0]
    if config.no_repeat_ngram_size and not model.config.is_encoder_decoder:
        # The prompt is hidden from the ban, so that the model may quote it.
        ban = NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size)
        processors.append(lambda input_ids, scores: ban(input_ids[:, start:], scores))
        config.no_repeat_ngram_size = 0
    processors.extend(each for each in (steering, constraint) if each)
    extra = {"tokenizer": tokenizer} if config.stop_strings else {}
    stopping = _EachStop(stops, start, end_ids(config))
    if any(stops) and whole.num_beams == 1:
        extra["stopping_criteria"] = StoppingCriteriaList([stopping])
    sequences = model.generate(**inputs, generation_config=config, logits_processor=processors, **extra)
    ends, outputs = set(end_ids(config)), sequences[:, start:].tolist()
    outputs = [ids[: stopping.lengths.get(at)] for at, ids in enumerate(outputs)]
    return [ids[: next((at + 1 for at, token in enumerate(ids) if token in ends), len(ids))] for ids in outputs]


def unpadded(inputs: Mapping[str, Tensor]) -> list[list[int]]:
    return [ids[real.bool()].tolist() for ids, real in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]


class _EachStop(StoppingCriteria):
    def __init__(self, stops: Sequence[StopCondition | None], start: int, ends: list[int]) -> None:
        self._stops, self._start, self._ends = stops, start, ends
        self.lengths: dict[int, int] = {}
        """Of the sequences that have ended."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **_: object) -> Tensor:
        for at, (ids, stop) in enumerate(zip(input_ids[:, self._start :].tolist(), self._stops, strict=True)):
            if at not in self.lengths and (ids[-1] in self._ends or (stop and stop(ids))):
                self.lengths[at] = len(ids)
        return input_ids.new_tensor([at in self.lengths for at in range(len(input_ids))], dtype=torch.bool)


def split_end(ids: list[int], config: GenerationConfig) -> tuple[list[int], bool]:
    """The tokens of the text, and whether the model ended it."""
    ended = bool(ids) and ids[-1] in end_ids(config)
    return (ids[:-1] if ended else ids), ended


def end_ids(config: GenerationConfig) -> list[int]:
    return config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]


class NeedsTorchModel(Exception):
    """An export that has to give its own answers was asked for torch's model."""


class Engine:
    """Runs a model, in torch or as an export, with the tokenizer and the limits of `spec`."""

    spec: ModelSpec
    generation_config: GenerationConfig
    title = "model/"
    device = torch.device("cpu")
    steers = False
    """Whether a constraint can act on each of its tokens."""

    def generate(
        self, prompts: Sequence[list[int]], config: GenerationConfig, stops: Sequence[StopCondition | None] = ()
    ) -> list[list[int]]:
        """The new tokens of `config.num_return_sequences` outputs for each prompt."""
        raise NotImplementedError

    def class_logits(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def token_states(self, batch: Batch) -> Iterator[tuple[list[int], Tensor]]:
        """Rows of the batch with their last hidden states, a few at a time."""
        raise NotImplementedError

    def in_torch(self) -> "TorchEngine":
        """For work that needs the torch model, such as steering each token."""
        raise NeedsTorchModel

    @property
    def positions(self) -> int | None:
        return self.spec.positions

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


class TorchEngine(Engine):
    steers = True

    def __init__(self, model: PreTrainedModel, spec: ModelSpec) -> None:
        self.model, self.spec, self.device = model, spec, model.device
        self.generation_config = getattr(model, "generation_config", None)

    def generate(
        self, prompts: Sequence[list[int]], config: GenerationConfig, stops: Sequence[StopCondition | None] = ()
    ) -> list[list[int]]:
        # Or the model's own search would fill in what the config leaves unset, as no export's does.
        with replaced(self.model, generation_config=config):
            return decode(self.model, self.spec.tokenizer, self.prompt_batch(prompts), config, stops=stops)

    @torch.no_grad()
    def class_logits(self, batch: Batch) -> Tensor:
        return Classifier(self.model).logits(to_device(batch, self.device)).cpu()

    @torch.no_grad()
    def token_states(self, batch: Batch) -> Iterator[tuple[list[int], Tensor]]:
        yield from token_states(self.model, to_device(batch, self.device), token_budget(self.model, self.device))

    def in_torch(self) -> "TorchEngine":
        return self

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        return self.model(**to_device(batch, self.device)).logits

    def prompt_batch(self, prompts: Sequence[list[int]]) -> Batch:
        left = not self.spec.is_encoder_decoder
        masks = [[1] * len(prompt) for prompt in prompts]
        batch = {"input_ids": pad(prompts, self.spec.pad_id, left=left), "attention_mask": pad(masks, 0, left=left)}
        return to_device(batch, self.device)


def with_budget(config: GenerationConfig, budget: int) -> GenerationConfig:
    config = copy.deepcopy(config)
    config.max_new_tokens = budget
    return config


def greedy_config(engine: Engine, budget: int) -> GenerationConfig:
    """With none of the recipe's own search."""
    own = engine.generation_config
    greedy = {"max_new_tokens": budget, "do_sample": False, "num_beams": 1}
    return task_generation_config(own, end_ids(own), engine.spec.pad_id, greedy)


def by_budget(budgets: Mapping[int, int]) -> dict[int, list[int]]:
    """Row numbers, grouped by their token budget: `generate` takes one for a whole batch."""
    groups: dict[int, list[int]] = {}
    for index, budget in budgets.items():
        groups.setdefault(budget, []).append(index)
    return groups


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch
