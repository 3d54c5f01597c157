"""Turns a source into the tokens that a model is prompted with, and says how its answer ends."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import GenerationConfig, PreTrainedModel

from hfrecipes.modeling.conversation import chat_format
from hfrecipes.modeling.kinds import causal_class
from hfrecipes.modeling.spec import ModelSpec, marks_languages

_SETUP = """\
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name)
model = {auto_class}.from_pretrained(name)
"""
_PLAIN = 'inputs = tokenizer({source!r}, return_tensors="pt")\n'
_CHAT = """\
messages = [{{"role": "user", "content": {content!r}}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
"""
_CHAT_WITH_LEAD = """\
messages = [{{"role": "user", "content": {content!r}}}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
lead = tokenizer.encode({lead!r}, add_special_tokens=False)
inputs = tokenizer.pad({{"input_ids": [inputs["input_ids"] + lead]}}, padding=False, return_tensors="pt")
"""


class Shot(NamedTuple):
    """An example in a prompt."""

    question: str
    answer: str


def shot_turns(shots: Sequence[Shot]) -> list[dict[str, str]]:
    return [{"role": role, "content": shot[at]} for shot in shots for at, role in enumerate(("user", "assistant"))]


@dataclass(frozen=True)
class Prompter:
    """Prompt and target are tokenized apart, so that training sees the very tokens that generation will."""

    spec: ModelSpec
    allow_chat: bool

    @property
    def chat(self) -> bool:
        return self.allow_chat and not self.spec.is_encoder_decoder and bool(self.spec.tokenizer.chat_template)

    def _plain(self, source: str) -> str:
        return source if self.spec.is_encoder_decoder or source.endswith("\n") else source + "\n"

    def prompt(self, source: str, shots: Sequence[Shot] = ()) -> list[int]:
        spec = self.spec
        if self.chat:
            return chat_format(spec).prompt([*shot_turns(shots), {"role": "user", "content": source}])
        before, after = spec.wrapping
        if spec.is_encoder_decoder:
            return before + spec.tokenize("".join(f"{asked}\n{said}\n\n" for asked, said in shots) + source) + after
        end = self.shot_end(shots)
        for shot in shots:
            before = before + spec.tokenize(self._plain(shot.question)) + spec.tokenize(shot.answer)
            before += [end] if end == self.end_id() else [end, end]
        return before + spec.tokenize(self._plain(source))

    def shot_end(self, shots: Sequence[Shot]) -> int:
        """What ends an answer in a prompt with examples. A model that has only read text takes a line break best."""
        if self.chat or self.spec.is_encoder_decoder or not shots or any("\n" in shot.answer for shot in shots):
            return self.end_id()
        return self.spec.tokenize("a\n")[-1]

    def ending_at_shots(self, config: GenerationConfig, shots: Sequence[Sequence[Shot]]) -> GenerationConfig:
        """A config that also stops where the examples in these prompts do."""
        config, end = copy.deepcopy(config), self.shot_end([shot for own in shots for shot in own])
        if end != self.end_id():
            config.eos_token_id = [end, *torch.tensor(config.eos_token_id).flatten().tolist()]
        return config

    def lead(self) -> list[int]:
        """The template's markup between prompt and answer. It is learned, and in generation it is given."""
        return chat_format(self.spec).lead if self.chat else []

    def target(self, text: str) -> list[int]:
        """The answer's tokens, with its end."""
        if not self.spec.is_encoder_decoder:
            return [*self.spec.tokenize(text), self.end_id()]
        before, after = self.spec.target_wrapping
        return before + self.spec.tokenize_target(text) + (after if self.end_id() in after else [self.end_id()])

    def end_id(self) -> int:
        return chat_format(self.spec).end_id if self.chat else self.spec.end_id

    def setup_code(self, source: str, *, lead: bool = False) -> str:
        """Plain transformers code that leaves `model`, `tokenizer` and `inputs` ready for `source`."""
        auto_class = "AutoModelForSeq2SeqLM" if self.spec.is_encoder_decoder else causal_class(self.spec).__name__
        setup = _SETUP.format(auto_class=auto_class)
        if not self.chat:
            return setup + _PLAIN.format(source=self._plain(source))
        content = [{"type": "text", "text": source}] if chat_format(self.spec).needs_parts else source
        if lead and self.lead():
            return setup + _CHAT_WITH_LEAD.format(content=content, lead=self.spec.spell(self.lead()))
        return setup + _CHAT.format(content=content)

    def output_code(self, arguments: str = "") -> str:
        new = "0" if self.spec.is_encoder_decoder else '0, inputs["input_ids"].shape[1] :'
        return (
            f"output = model.generate(**inputs{arguments})\n"
            f"print(tokenizer.decode(output[{new}], skip_special_tokens=True))\n"
        )


def language_start(model: PreTrainedModel, spec: ModelSpec) -> dict[str, int | None]:
    """The decoder starts as it does in training: mBART with the language's code, and mBART-50 just before it."""
    if not (spec.is_encoder_decoder and marks_languages(spec.tokenizer)):
        return {}
    before, after = spec.target_wrapping
    start = {"forced_bos_token_id": before[0] if before else None}
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        labels = torch.tensor([before + spec.tokenize_target("a") + after])
        start["decoder_start_token_id"] = int(model.prepare_decoder_input_ids_from_labels(labels=labels)[0, 0])
    return start
