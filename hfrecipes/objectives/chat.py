"""Answer as the assistant of a conversation."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError
from transformers import AutoModelForCausalLM

from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.models.kinds import require_kind
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives import decoding
from hfrecipes.objectives.base import Encoded, Example, Objective, Prediction, Usage
from hfrecipes.objectives.options import (
    GenerationOptions,
    check_generation_fields,
    output_budget,
    task_generation_config,
)
from hfrecipes.objectives.prompts import Prompter
from hfrecipes.scoring.sums import UNSCORED

logger = logging.getLogger("hfrecipes")

Messages = list[dict[str, str]]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Chat(Objective):
    """Reads the field `messages`, and scores only the assistant's turns."""

    generation: Mapping[str, Any] = field(default_factory=dict)
    """`GenerationConfig` fields that become the model's defaults. `max_new_tokens` follows the training replies."""

    writes_text = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generation_fields(self.generation, "objective.generation.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "causal", example="HuggingFaceTB/SmolLM2-135M-Instruct")
        if not spec.tokenizer.chat_template:
            logger.info(f"{spec.name} has no chat template, so it gets a plain one.")
            spec.tokenizer.chat_template = "{{ bos_token }}" * bool(spec.wrapping[0]) + PLAIN_TEMPLATE
        return AutoModelForCausalLM

    def corpus_text(self, row: Row) -> str:
        return "\n".join(f"{turn['role'].capitalize()}:\n{turn['content']}" for turn in _messages(row))

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        """Each reply follows the very tokens that would prompt it, so a template needs no generation markers.

        Replies share an example while one's tokens begin the next one's. A template that rewrites earlier turns
        breaks that, and so does a conversation that outgrows the window.
        """
        messages, end, window = _messages(row), Prompter(spec, True).end_id(), self.window(spec)
        examples: list[Example] = []
        truncated = False
        try:
            for at in (at for at, turn in enumerate(messages) if at and turn["role"] == "assistant"):
                for history in _shorter_and_shorter(messages[:at]):
                    prompt, reply = _exchange(spec, history, messages[at], end)
                    if len(prompt) + len(reply) <= window:
                        break
                truncated |= len(history) < at or len(prompt) + len(reply) > window
                if len(prompt) < window:
                    _append(examples, prompt, reply[: window - len(prompt)])
        except TemplateError as error:
            return Encoded([], dropped=f"the model's chat template refuses it ({error})")
        reason = "the prompt leaves no room for a reply (raise objective.max_length)" if truncated else "no reply"
        return Encoded(examples, truncated, reason)

    def fit(self, longest_label: int, usual_label: int) -> "Chat":
        generation = {"max_new_tokens": output_budget(longest_label), **self.generation}
        return dataclasses.replace(self, generation=generation)

    def configure(self, model: Any, spec: ModelSpec) -> None:
        ends = [Prompter(spec, True).end_id()]
        model.generation_config = task_generation_config(model.generation_config, ends, spec.pad_id, self.generation)

    def predict(
        self, model: Any, spec: ModelSpec, rows: Sequence[Row], options: GenerationOptions
    ) -> list[list[Prediction]]:
        """A conversation that ends with the assistant gets another answer in place of that one."""
        prompts, results = {}, {}
        for at, row in enumerate(rows):
            try:
                prompts[at] = _tokens(spec, self.sample_input(row)["messages"], prompt=True)
            except (TemplateError, ValueError) as error:
                results[at] = [Prediction("", "refused", f"the chat template refuses it ({error})")] * options.samples
        continued = decoding.continue_prompts(model, spec, list(prompts.values()), options)
        for at, samples in zip(prompts, continued, strict=True):
            results[at] = [dataclasses.replace(each, output=each.output.strip()) for each in samples]
        return [results[at] for at in range(len(rows))]

    def sample_input(self, row: Row) -> Row:
        messages = _messages(row)
        return {"messages": messages[:-1] if messages[-1]["role"] == "assistant" else messages}

    def usage(self, spec: ModelSpec, row: Row) -> Usage:
        prompter = Prompter(spec, True)
        return Usage("text-generation", prompter.setup_code("Hello! What can you do?") + prompter.output_code())


def _messages(row: Row) -> Messages:
    if not isinstance(messages := row.get("messages"), list) or not all(isinstance(turn, dict) for turn in messages):
        raise UserError(
            f"The objective reads `messages`, a list of dicts with a role and a content, and "
            f"{row.get('_place', 'the input')} has none. Declare it as list[dict], or have the mapper return it."
        )
    return messages


def _tokens(spec: ModelSpec, messages: Messages, *, prompt: bool) -> list[int]:
    """The template writes its own start token."""
    return spec.tokenize(spec.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt))


def _shorter_and_shorter(history: Messages) -> list[Messages]:
    """The history, then without its oldest exchange, and so on. A system message stays."""
    system = history[:1] if history[0]["role"] == "system" else []
    starts = [at for at, turn in enumerate(history) if at > len(system) and turn["role"] == "user"]
    return [history, *(system + history[at:] for at in starts)]


def _exchange(spec: ModelSpec, history: Messages, answer: dict[str, str], end: int) -> tuple[list[int], list[int]]:
    """The tokens that prompt the answer, and the answer's own, with the end token last."""
    prompt, whole = _tokens(spec, history, prompt=True), _tokens(spec, [*history, answer], prompt=False)
    reply = whole[len(prompt) :]
    # The prompt's last token may have merged with the answer's first, or the template may write no end token.
    if whole[: len(prompt)] != prompt or end not in reply:
        return prompt, [*spec.tokenize(answer["content"]), end]
    return prompt, reply[: len(reply) - reply[::-1].index(end)]


def _append(examples: list[Example], prompt: list[int], reply: list[int]) -> None:
    if not examples or prompt[: len(examples[-1]["input_ids"])] != examples[-1]["input_ids"]:
        examples.append({"input_ids": [], "labels": []})
    labels = examples[-1]["labels"]
    examples[-1] = {"input_ids": prompt + reply, "labels": labels + [UNSCORED] * (len(prompt) - len(labels)) + reply}
