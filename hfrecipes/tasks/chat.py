"""Answer as the assistant of a conversation."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from jinja2 import TemplateError

from hfrecipes.compute.batch import UNSCORED
from hfrecipes.data.messages import split_reasoning
from hfrecipes.data.spec import Row
from hfrecipes.errors import UserError
from hfrecipes.generate.engine import Engine
from hfrecipes.generate.options import GenerationOptions, check_generation_fields, output_budget
from hfrecipes.generate.predictor import Prediction, Predictor, Usage, continue_prompts, refused
from hfrecipes.modeling.conversation import Exchange, chat_format
from hfrecipes.modeling.kinds import causal_class, require_kind
from hfrecipes.modeling.prompts import Prompter, Shot, shot_turns
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.tasks.encoder import Encoder, changed_by_tokenizer
from hfrecipes.tasks.example import Encoded, Example, Flaw
from hfrecipes.tasks.objective import BundledObjective
from hfrecipes.tasks.task import GenerativeLoader, Task
from hfrecipes.tasks.writing import OF_REFERENCES, Case, WritingMetric

logger = logging.getLogger("hfrecipes")

Messages = list[dict[str, str]]

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_LOST_REASONING = Flaw("the reasoning is not learned, since the template's prompt has switched reasoning off")


@dataclass(frozen=True, kw_only=True)
class Chat(BundledObjective):
    """Reads the field `messages`, and scores only the assistant's turns."""

    generation: Mapping[str, Any] = field(default_factory=dict)
    """`GenerationConfig` fields that become the model's defaults. `max_new_tokens` follows the training replies."""

    known_metrics: ClassVar[tuple[str, ...]] = OF_REFERENCES

    def __post_init__(self) -> None:
        super().__post_init__()
        check_generation_fields(self.generation, "objective.generation.")

    def model_class(self, spec: ModelSpec) -> Any:
        require_kind(spec, "causal", example="HuggingFaceTB/SmolLM2-135M-Instruct")
        if not spec.tokenizer.chat_template:
            logger.info(f"{spec.name} has no chat template, so it gets a plain one.")
            spec.tokenizer.chat_template = ("{{ bos_token }}" if spec.wrapping[0] else "") + PLAIN_TEMPLATE
        return causal_class(spec)

    def corpus_text(self, row: Row) -> str:
        return "\n".join(f"{turn['role'].capitalize()}:\n{turn['content']}" for turn in _messages(row))

    def fit(self, longest_label: int, usual_label: int) -> "Chat":
        generation = {"max_new_tokens": output_budget(longest_label), **self.generation}
        return dataclasses.replace(self, generation=generation)

    def build_task(self, spec: ModelSpec) -> Task:
        loader = GenerativeLoader(spec, self.model_class(spec), self.generation, allow_chat=True)
        encoder, metric = ChatEncoder(spec, self.window(spec)), _ReplyMetric(wanted=self.metrics)
        return Task(loader, encoder, self.build_loss, ChatPredictor(spec), metric)


class ChatEncoder(Encoder):
    cuts_rows = True

    def encode(self, row: Row, *, scoring: bool) -> Encoded[Example]:
        """Each reply follows the very tokens that would prompt it, so a template needs no generation markers.

        Replies share an example while one's tokens begin the next one's. A template that rewrites earlier turns
        breaks that, and so does a conversation that outgrows the window.
        """
        messages, chat, window = _messages(row), chat_format(self.spec), self.window
        examples: list[Example] = []
        truncated, flaw = False, None
        try:
            for at, _ in _replies(messages):
                for history in shorter_histories(messages[:at]):
                    exchange = chat.exchange(history, messages[at])
                    prompt, reply = exchange.prompt, exchange.reply
                    if len(prompt) + len(reply) <= window:
                        break
                truncated |= len(history) < at or len(prompt) + len(reply) > window
                if not (scoring or flaw):
                    flaw = reply_flaw(self.spec, messages[at], exchange)
                if len(prompt) < window:
                    _append(examples, prompt, reply[: window - len(prompt)])
        except TemplateError as error:
            return Encoded([], dropped=f"the model's chat template refuses it ({error})")
        reason = (
            "the prompt leaves no room for a reply (raise objective.max_length)" if truncated else "no reply to learn"
        )
        return Encoded(examples, truncated, reason, flaw)


@dataclass(frozen=True)
class ChatPredictor(Predictor):
    spec: ModelSpec

    writes_text = True
    must_stop = True
    is_general = True
    takes_turns = True

    def predict(self, engine: Engine, rows: Sequence[Row], options: GenerationOptions) -> list[list[Prediction]]:
        chat, prompts, results = chat_format(self.spec), {}, {}
        for at, row in enumerate(rows):
            history = self.turns(row)
            first = int(bool(history) and history[0]["role"] == "system")
            try:
                prompts[at] = chat.prompt(history[:first] + shot_turns(row.get("_shots", ())) + history[first:])
            except (TemplateError, ValueError) as error:
                results[at] = refused(f"the chat template refuses it ({error})", options)

        def read(prompt: list[int], ids: list[int]) -> Prediction:
            reasoning, answer = chat.split_output(ids)
            return Prediction(answer.strip(), note=f"reasoning: {reasoning}" if reasoning else "")

        asked = [rows[at] for at in prompts]
        replies = continue_prompts(engine, list(prompts.values()), options, read, asked, chat.is_reasoning)
        results |= dict(zip(prompts, replies, strict=True))
        return [results[at] for at in range(len(rows))]

    def turns(self, row: Row) -> Messages:
        """A conversation that ends with the assistant gets another answer in place of that one."""
        messages = _messages(row)
        return messages[:-1] if messages[-1]["role"] == "assistant" else messages

    def sample_input(self, row: Row) -> Row:
        return {"messages": self.turns(row)}

    def usage(self, made_up_row: Callable[[Row], Row]) -> Usage:
        prompter = Prompter(self.spec, True)
        return Usage("text-generation", prompter.setup_code("Hello! What can you do?") + prompter.output_code())


@dataclass(frozen=True, kw_only=True)
class _ReplyMetric(WritingMetric):
    def cases(self, rows: Iterable[Row]) -> list[Case]:
        """The last reply of each conversation that is learned."""
        cases = []
        for row in rows:
            messages = _messages(row)
            *_, (at, (asked, reply)) = _replies(messages)
            cases.append(Case(row | {"messages": messages[:at]}, asked, [reply], []))
        return cases

    def shots(self, row: Row) -> Iterator[Shot]:
        return (shot for _, shot in _replies(_messages(row)))


def _replies(messages: Messages) -> Iterator[tuple[int, Shot]]:
    """Each reply that is learned, with its place and the turn before it."""
    for at, (before, turn) in enumerate(itertools.pairwise(messages), 1):
        if turn["role"] == "assistant" and turn.get("weight", True):
            yield at, Shot(before["content"], split_reasoning(turn["content"])[1].strip())


def _messages(row: Row) -> Messages:
    if not isinstance(messages := row.get("messages"), list) or not all(isinstance(turn, dict) for turn in messages):
        raise UserError(
            f"The objective reads `messages`, a list of dicts with a role and a content, and "
            f"{row.get('_place', 'the input')} has none. Declare it as list[dict], or have the mapper return it."
        )
    return messages


def reply_flaw(spec: ModelSpec, answer: dict[str, str], exchange: Exchange) -> Flaw | None:
    """The template may add to an answer, and neither it nor the tokenizer may alter it."""
    if exchange.lost_reasoning:
        return _LOST_REASONING
    content, ids = split_reasoning(answer["content"])[1].strip(), exchange.reply[:-1]
    if content in spec.detokenize(ids):
        return None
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
