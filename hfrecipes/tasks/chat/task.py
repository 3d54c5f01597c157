"""Answer as the assistant of a conversation."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jinja2 import TemplateError

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.data.conversations import split_reasoning
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions, output_budget
from hfrecipes.generate.predictor import Prediction, Usage, continue_prompts, refused
from hfrecipes.modeling.conversation import Exchange, chat_format, uses_tools
from hfrecipes.modeling.kinds import causal_class, require_kind
from hfrecipes.modeling.prompts import Prompter, shot_turns
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.tool_calls import TOOLS_AS_TEXT, as_output, calls_of
from hfrecipes.tasks.base import GenerativeTask, Task
from hfrecipes.tasks.chat.metrics import Messages, ReplyEvaluator, learned_replies, messages_of
from hfrecipes.tasks.encoding import DataWarning, Encoded, Example, changed_by_tokenizer
from hfrecipes.tasks.objective import GenerativeObjective
from hfrecipes.tasks.writing import OF_REFERENCES

logger = logging.getLogger("hfrecipes")


PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_NO_TOOLS = "the model's chat template has no tool calls: train it on conversations that have some"
_LOST_REASONING = DataWarning("the reasoning is not learned, since the template's prompt has switched reasoning off")


@dataclass(frozen=True, kw_only=True)
class Chat(GenerativeObjective):
    """Reads the field `messages`, and scores only the assistant's turns."""

    known_metrics: ClassVar[tuple[str, ...]] = OF_REFERENCES
    least_reply_tokens: ClassVar[int] = 0

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "causal", example="HuggingFaceTB/SmolLM2-135M-Instruct")
        if not spec.tokenizer.chat_template:
            logger.info(f"{spec.name} has no chat template, so it gets a plain one.")
            spec.tokenizer.chat_template = ("{{ bos_token }}" if spec.wrapping[0] else "") + PLAIN_TEMPLATE
        return causal_class(spec)

    def corpus_text(self, row: Row) -> str:
        return "\n".join(f"{turn['role'].capitalize()}:\n{turn['content']}" for turn in messages_of(row))

    def update_config(self, spec: ModelSpec, rows: Iterable[Row]) -> ModelSpec:
        if not any(uses_tools(messages_of(row)) for row in rows if "messages" in row) or chat_format(spec).call_form:
            return spec
        logger.info(f"The chat template of {spec.name} has no tool calls that can be read back, so it gets plain ones.")
        spec.tokenizer.chat_template = TOOLS_AS_TEXT + spec.tokenizer.get_chat_template()
        if not chat_format(spec).call_form:
            raise UserError(f"The chat template of {spec.name} cannot be given tools. Choose another --model.")
        return spec

    def fit(self, longest_label: int, usual_label: int) -> "Chat":
        generation = {"max_new_tokens": max(self.least_reply_tokens, output_budget(longest_label)), **self.generation}
        return dataclasses.replace(self, generation=generation)

    def build_task(self, spec: ModelSpec) -> Task:
        return Replier(self, spec, ReplyEvaluator(wanted=self.metric_names))


class Replier(GenerativeTask):
    cuts_rows = True
    must_stop = True
    takes_turns = True

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.spec, True)

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        """Each reply follows the very tokens that would prompt it, so a template needs no generation markers.

        Replies share an example while one's tokens begin the next one's. A template that rewrites earlier turns
        breaks that, and so does a conversation that outgrows the window.
        """
        messages, chat, window = messages_of(row), chat_format(self.spec), self.window
        examples: list[Example] = []
        truncated, warnings = False, list[DataWarning]()
        if uses_tools(messages) and not chat.call_form:
            return Encoded([], dropped=_NO_TOOLS)
        try:
            for at, _ in learned_replies(messages):
                for history in shorter_histories(messages[:at]):
                    exchange = chat.exchange(history, messages[at])
                    prompt, reply = exchange.prompt, exchange.reply
                    if len(prompt) + len(reply) <= window:
                        break
                truncated |= len(history) < at or len(prompt) + len(reply) > window
                if not (scoring or warnings):
                    warnings = reply_warnings(self.spec, messages[at], exchange, history)
                if len(prompt) < window:
                    _append(examples, prompt, reply[: window - len(prompt)])
        except TemplateError as error:
            return Encoded([], dropped=f"the model's chat template refuses it ({error})")
        reason = (
            "the prompt leaves no room for a reply (raise objective.max_length)" if truncated else "no reply to learn"
        )
        return Encoded(examples, truncated, reason, warnings)

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        chat, prompts, results = chat_format(self.spec), {}, {}
        histories = [self.turns(row) for row in rows]
        for at, (row, history) in enumerate(zip(rows, histories, strict=True)):
            first = int(bool(history) and history[0]["role"] == "system")
            if uses_tools(history) and not chat.call_form:
                results[at] = refused(_NO_TOOLS, options)
                continue
            try:
                prompts[at] = chat.prompt(history[:first] + shot_turns(row.get("_shots", ())) + history[first:])
            except (TemplateError, ValueError) as error:
                results[at] = refused(f"the chat template refuses it ({error})", options)

        def read(at: int, ids: list[int]) -> Prediction:
            reasoning, answer = chat.split_output(ids)
            if uses_tools(histories[at]) and (called := chat.read_calls(ids, histories[at])):
                answer = as_output(*called)
            return Prediction(answer.strip(), note=f"reasoning: {reasoning}" if reasoning else "")

        results |= continue_prompts(engine, prompts, options, read, chat.is_reasoning)
        return [results[at] for at in range(len(rows))]

    def turns(self, row: Row) -> Messages:
        """A conversation that ends with the assistant gets another answer in place of that one."""
        messages = messages_of(row)
        return messages[:-1] if messages[-1]["role"] == "assistant" else messages

    def sample_input(self, row: Row) -> Row:
        return {"messages": self.turns(row)}

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        code = self.prompter.setup_code("Hello! What can you do?") + self.prompter.output_code()
        return Usage("text-generation", code)


def reply_warnings(
    spec: ModelSpec, answer: dict[str, str], exchange: Exchange, history: Sequence[Row] = ()
) -> list[DataWarning]:
    """The template may add to an answer, and neither it nor the tokenizer may alter it."""
    if exchange.lost_reasoning:
        return [_LOST_REASONING]
    content, ids = split_reasoning(answer["content"])[1].strip(), exchange.reply[:-1]
    if calls := calls_of(answer):
        found = chat_format(spec).read_calls(ids, history)
        if not found or found[1] != calls:
            what = "a tool call does not read back from the template as it was given"
            return [DataWarning(what, as_output("", calls)[:200])]
    if content in spec.detokenize(ids):
        return []
    return changed_by_tokenizer(content, chat_format(spec).split_output(ids)[1])


def shorter_histories(history: Messages) -> list[Messages]:
    """The history, then without its oldest exchange, and so on. A system message stays."""
    system = history[:1] if history[0]["role"] == "system" else []
    starts = [at for at, turn in enumerate(history) if at > len(system) and turn["role"] == "user"]
    return [history, *(system + history[at:] for at in starts)]


def _append(examples: list[Example], prompt: list[int], reply: list[int]) -> None:
    continues = bool(examples) and prompt[: len(examples[-1].input_ids)] == examples[-1].input_ids
    labels = examples.pop().labels if continues else []
    examples.append(Example.of(prompt + reply, labels + [UNSCORED] * (len(prompt) - len(labels)) + reply))
