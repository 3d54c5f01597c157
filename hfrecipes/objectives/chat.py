"""Answer as the assistant of a conversation."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from hfrecipes.data.messages import split_reasoning
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.models.conversation import chat_format
from hfrecipes.models.kinds import causal_class, require_kind
from hfrecipes.models.spec import ModelSpec
from hfrecipes.objectives import decoding
from hfrecipes.objectives.base import Encoded, Example, Flaw, Objective, Prediction, Usage, changed_by_tokenizer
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
_LOST_REASONING = Flaw("the reasoning is not learned, since the template's prompt has switched reasoning off")


@dataclass(frozen=True, kw_only=True)
class Chat(Objective):
    """Reads the field `messages`, and scores only the assistant's turns."""

    generation: Mapping[str, Any] = field(default_factory=dict)
    """`GenerationConfig` fields that become the model's defaults. `max_new_tokens` follows the training replies."""

    writes_text = True
    must_stop = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generation_fields(self.generation, "objective.generation.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "causal", example="HuggingFaceTB/SmolLM2-135M-Instruct")
        if not spec.tokenizer.chat_template:
            logger.info(f"{spec.name} has no chat template, so it gets a plain one.")
            spec.tokenizer.chat_template = "{{ bos_token }}" * bool(spec.wrapping[0]) + PLAIN_TEMPLATE
        return causal_class(spec)

    def corpus_text(self, row: Row) -> str:
        return "\n".join(f"{turn['role'].capitalize()}:\n{turn['content']}" for turn in _messages(row))

    def encode(self, row: Row, spec: ModelSpec, *, scoring: bool) -> Encoded:
        """Each reply follows the very tokens that would prompt it, so a template needs no generation markers.

        Replies share an example while one's tokens begin the next one's. A template that rewrites earlier turns
        breaks that, and so does a conversation that outgrows the window.
        """
        messages, chat, window = _messages(row), chat_format(spec), self.window(spec)
        examples: list[Example] = []
        truncated, flaw = False, None
        try:
            for at in (at for at, turn in enumerate(messages) if at and turn["role"] == "assistant"):
                for history in _shorter_and_shorter(messages[:at]):
                    exchange = chat.exchange(history, messages[at])
                    prompt, reply = exchange.prompt, exchange.reply
                    if len(prompt) + len(reply) <= window:
                        break
                truncated |= len(history) < at or len(prompt) + len(reply) > window
                if not (scoring or flaw):
                    flaw = _LOST_REASONING if exchange.lost_reasoning else _changed(spec, messages[at], reply)
                if len(prompt) < window:
                    _append(examples, prompt, reply[: window - len(prompt)])
        except TemplateError as error:
            return Encoded([], dropped=f"the model's chat template refuses it ({error})")
        reason = "the prompt leaves no room for a reply (raise objective.max_length)" if truncated else "no reply"
        return Encoded(examples, truncated, reason, flaw)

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
                prompts[at] = chat_format(spec).prompt(self.sample_input(row)["messages"])
            except (TemplateError, ValueError) as error:
                results[at] = [Prediction("", "refused", f"the chat template refuses it ({error})")] * options.samples

        def read(prompt: list[int], ids: list[int]) -> Prediction:
            reasoning, answer = chat_format(spec).split_output(ids)
            return Prediction(answer.strip(), note=f"reasoning: {reasoning}" if reasoning else "")

        continued = decoding.continue_prompts(model, spec, list(prompts.values()), options, read)
        results |= dict(zip(prompts, continued, strict=True))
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


def _changed(spec: ModelSpec, answer: dict[str, str], reply: list[int]) -> Flaw | None:
    """The template may add to an answer, and neither it nor the tokenizer may alter it."""
    content, decoded = split_reasoning(answer["content"])[1].strip(), spec.detokenize(reply[:-1])
    return None if content in decoded else changed_by_tokenizer(content, chat_format(spec).split_output(reply[:-1])[1])


def _shorter_and_shorter(history: Messages) -> list[Messages]:
    """The history, then without its oldest exchange, and so on. A system message stays."""
    system = history[:1] if history[0]["role"] == "system" else []
    starts = [at for at, turn in enumerate(history) if at > len(system) and turn["role"] == "user"]
    return [history, *(system + history[at:] for at in starts)]


def _append(examples: list[Example], prompt: list[int], reply: list[int]) -> None:
    if not examples or prompt[: len(examples[-1]["input_ids"])] != examples[-1]["input_ids"]:
        examples.append({"input_ids": [], "labels": []})
    labels = examples[-1]["labels"]
    examples[-1] = {"input_ids": prompt + reply, "labels": labels + [UNSCORED] * (len(prompt) - len(labels)) + reply}
