"""Renders conversations through a model's chat template: one way for training, scoring and generation."""

import bisect
import contextlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from jinja2 import TemplateError, UndefinedError

from hfrecipes.data.conversations import split_reasoning, with_reasoning
from hfrecipes.errors import UserError
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.modeling.tool_calls import PROBE, CallForm, ToolCall

Turn = Mapping[str, Any]

_TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
_QUESTION: list[Turn] = [{"role": "user", "content": "Question"}]
_ANSWER: Turn = {"role": "assistant", "content": "Answer"}
_REASONED: Turn = {"role": "assistant", "content": with_reasoning("Answer", "Thoughts")}
# The names under which templates look for a turn's reasoning.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OUR_FIELDS = ("reasoning_content", "weight", "tools")
# Goes inside a special token that a user's text spells, while the template is rendered. Unicode never assigns it.
_BREAK = "\ufdd0"


@dataclass(frozen=True)
class Exchange:
    prompt: list[int]
    reply: list[int]
    """With the end token last."""
    lost_reasoning: bool
    """The answer has reasoning, and the prompt has already closed the place for it."""


def tools_of(turns: Sequence[Turn]) -> list[Turn]:
    """They travel with the system turn, whose content may then be empty."""
    return [tool for turn in turns for tool in turn.get("tools") or ()]


def uses_tools(turns: Sequence[Turn]) -> bool:
    return any(turn.get("tools") or turn.get("tool_calls") or turn["role"] == "tool" for turn in turns)


def chat_format(spec: ModelSpec) -> "ChatFormat":
    """Kept with the model for as long as its template stays the same."""
    template = spec.tokenizer.get_chat_template()
    if template not in spec.chat_formats:
        spec.chat_formats[template] = ChatFormat(spec)
    return cast(ChatFormat, spec.chat_formats[template])


class ChatFormat:
    """What a template does is found by rendering a short conversation, and never from the model's name."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.tokenizer = spec, spec.tokenizer

    def prompt(self, history: Sequence[Turn]) -> list[int]:
        """The template writes its own start token."""
        return self._tokenize(self.prompt_text(history))

    def prompt_text(self, history: Sequence[Turn]) -> str:
        return self._render(history, prompt=True)

    def exchange(self, history: Sequence[Turn], answer: Turn) -> Exchange:
        """The very tokens that would prompt the answer, and those that must then be written."""
        prompt_text = self._render(history, prompt=True)
        text = self._continuation(prompt_text, history, answer)
        prompt, whole = self._tokenize(prompt_text), self._tokenize(prompt_text + text)
        # The prompt's last token may have merged with the reply's first.
        reply = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._tokenize(text)
        reasoning, content = self._parts(answer)
        if self.end_id in reply:
            reply = reply[: len(reply) - reply[::-1].index(self.end_id)]
        else:
            before, found, _ = text.rpartition(text.strip() if answer.get("tool_calls") else content.strip())
            reply = [*self._tokenize(before + found if found else text), self.end_id]
        return Exchange(prompt, reply, bool(reasoning) and reasoning not in text)

    @cached_property
    def end_id(self) -> int:
        """The token that closes the assistant's turn."""
        closing = self._render([*_QUESTION, _ANSWER]).rpartition("Answer")[2]
        for token in self._tokenize(closing):
            if token in self.tokenizer.added_tokens_decoder and self.tokenizer.decode(token).strip():
                return token
        return self.spec.end_id

    @cached_property
    def lead(self) -> list[int]:
        """What stands between the prompt and an answer with no reasoning, such as an empty block or a channel."""
        text = self._before_answer(_ANSWER)
        return self._tokenize(text) if _TAG.search(text) else []

    def split_output(self, ids: list[int]) -> tuple[str, str]:
        """The reasoning and the answer in what a model wrote."""
        marker, text = self._answer_marker, self.spec.spell(ids)
        if not marker or marker not in text:
            return "", self.spec.detokenize(ids)
        reasoning = text.partition(marker)[0]
        opening = self._before_answer(_REASONED).partition("Thoughts")[0].strip()
        closing = self._before_answer(_REASONED).partition("Thoughts")[2].strip().removesuffix(marker).strip()
        reasoning = reasoning.strip().removeprefix(opening).removesuffix(closing).strip()
        # As whole tokens, so that a special token in the answer is told from its spelling.
        start = bisect.bisect_left(range(len(ids)), True, key=lambda at: marker in self.spec.spell(ids[:at]))
        shared = self.spec.spell(ids[:start]).partition(marker)[2]
        return reasoning, shared + self.spec.detokenize(ids[start:])

    def read_calls(self, ids: list[int], history: Sequence[Turn]) -> tuple[str, list[ToolCall]] | None:
        """The text before them and the tool calls in what a model wrote, if it has any."""
        text, marker = self.spec.spell(ids), self._answer_marker
        answer = text.partition(marker)[2] if marker and marker in text else text
        before, calls = self.call_form.read(answer, tools_of(history)) if self.call_form else ("", [])
        return (self.spec.special_token.sub("", before).strip(), calls) if calls else None

    @cached_property
    def call_form(self) -> CallForm | None:
        """None unless the template prints tools, calls and results, and its calls can be read back."""
        schema = {key: {"type": "string", "description": "Any"} for key in PROBE.arguments}
        parameters = {"type": "object", "properties": schema, "required": list(schema)}
        tool = {"type": "function", "function": {"name": PROBE.name, "description": "Offer", "parameters": parameters}}
        history = [{"role": "system", "content": "", "tools": [tool]}, *_QUESTION]
        call = {"id": "call00000", "type": "function", "function": PROBE._asdict()}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "Result", "name": PROBE.name, "tool_call_id": call["id"]}
        with contextlib.suppress(TemplateError, TypeError):
            if all(word in self._render([*history, answer, result], prompt=True) for word in ("Offer", "Result")):
                text = self._continuation(self._render(history, prompt=True), history, answer)
                return CallForm.of(text.removeprefix(self._before_answer(_ANSWER)))
        return None

    def is_reasoning(self, ids: list[int]) -> bool:
        """Whether an unfinished output may not have come to its answer yet."""
        marker, text = self._answer_marker, self.spec.spell(ids).lstrip()
        if not marker or marker in text:
            return False
        opening = self._before_answer(_REASONED).partition("Thoughts")[0].strip()
        return text.startswith(opening) or opening.startswith(text) or marker.startswith(text)

    @cached_property
    def _answer_marker(self) -> str:
        """What the template ends a reasoning block with, or else starts an answer with."""
        plain = self._before_answer(_ANSWER).strip() if self.lead else ""
        if not (self._takes_reasoning or self._open_block):
            return plain
        between = self._before_answer(_REASONED).partition("Thoughts")[2].strip()
        return plain if plain and between.endswith(plain) else between

    def _before_answer(self, answer: Turn) -> str:
        return self._continuation(self._render(_QUESTION, prompt=True), _QUESTION, answer).rpartition("Answer")[0]

    def _continuation(self, prompt: str, history: Sequence[Turn], answer: Turn) -> str:
        """The text that follows `prompt`: the template's own, if it writes that prompt and the whole answer."""
        reasoning, content = self._parts(answer)
        if self._closes_block:
            reasoning, answer = (
                "",
                {**answer, "content": split_reasoning(answer["content"])[1], "reasoning_content": None},
            )
        # Some templates rewrite the earlier turns once there is an answer. A lone question shows their reply's form.
        for turns, start in ((history, prompt), (_QUESTION, self._render(_QUESTION, prompt=True))):
            whole = self._render([*turns, answer])
            if whole.startswith(start) and reasoning in whole[len(start) :]:
                return whole[len(start) :]
            tagged = start.rstrip()
            if tagged.endswith((">", "]")) and whole.startswith(tagged) and reasoning in whole[len(tagged) :]:
                return whole[len(tagged) :].lstrip()
        if self._open_block:
            return f"{reasoning}\n{self._open_block}\n\n{content}"
        return with_reasoning(content, reasoning)

    @cached_property
    def _tags_of_prompt_only(self) -> list[str]:
        """Those at the prompt's end that the template leaves out when it writes a plain answer."""
        prompt = _TAG.split(self._render(_QUESTION, prompt=True).rpartition("Question")[2])
        whole = _TAG.split(self._render([*_QUESTION, _ANSWER]).rpartition("Question")[2])
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False))))
        return [piece for piece in prompt[shared:] if _TAG.fullmatch(piece)]

    @cached_property
    def _closes_block(self) -> bool:
        """Whether the prompt ends with an empty reasoning block, which is how templates switch reasoning off."""
        tags = self._tags_of_prompt_only
        if tags and (len(tags) % 2 == 0 or re.search("/|end", tags[-1], re.IGNORECASE)):
            return True
        return self._render(_QUESTION, prompt=True).rstrip().endswith("</think>")

    @cached_property
    def _open_block(self) -> str | None:
        """The closing tag, where the prompt opens a block that the template leaves out of a plain answer."""
        if self._closes_block or not self._tags_of_prompt_only:
            return None
        tag = self._tags_of_prompt_only[-1]
        if "|" in tag:
            raise UserError(
                f"The chat template of {self.spec.name} ends its prompt with {tag}, and never shows how that is "
                "closed. Switch its reasoning off with model.template_options, or set another model.tokenizer."
            )
        return f"{tag[0]}/{tag[1:]}"

    @cached_property
    def _takes_reasoning(self) -> bool:
        """Whether the template has a place of its own for it. Otherwise it stays in the content, as a block."""
        answer = {**_ANSWER, **dict.fromkeys(_REASONING_KEYS, "Thoughts")}
        return "Thoughts" in self._apply([*_QUESTION, answer], prompt=False)

    def _parts(self, turn: Turn) -> tuple[str, str]:
        return split_reasoning(self._content(turn))

    def _content(self, turn: Turn) -> str:
        """A turn's reasoning block is markup also where its tags are special tokens."""
        text = with_reasoning(turn["content"], turn.get("reasoning_content"))
        reasoning, content = split_reasoning(text) if turn["role"] == "assistant" else ("", text)
        if not self.spec.special_token.search(reasoning + content):
            return text
        return with_reasoning(self._as_text(content), self._as_text(reasoning))

    def _as_text(self, text: str) -> str:
        return self.spec.special_token.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)

    def _render(self, turns: Sequence[Turn], *, prompt: bool = False) -> str:
        messages = []
        for turn in (turn for turn in turns if turn["content"] or not turn.get("tools")):
            message = {name: value for name, value in turn.items() if name not in _OUR_FIELDS}
            if "tool_calls" in turn:
                message["tool_calls"] = self._as_data(turn["tool_calls"])
            message["content"] = self._content(turn)
            reasoning, content = self._parts(turn)
            if reasoning and turn["role"] == "assistant" and self._takes_reasoning:
                message |= {"content": content, **dict.fromkeys(_REASONING_KEYS, reasoning)}
            messages.append(message)
        return self._apply(messages, prompt=prompt, tools=self._as_data(tools_of(turns)))

    def _as_data(self, value: Any) -> Any:
        return json.loads(self._as_text(json.dumps(value, ensure_ascii=False)))

    @cached_property
    def needs_parts(self) -> bool:
        """The templates of some models that see images print a content only if it is a list of parts."""
        for parts in (False, True):
            with contextlib.suppress(UndefinedError, TypeError):
                if "Question" in self._apply_as(_QUESTION, prompt=True, parts=parts):
                    return parts
        raise UserError(f"The chat template of {self.spec.name} does not print a question. Set model.tokenizer.")

    def _apply(self, messages: Sequence[Turn], *, prompt: bool, tools: Sequence[Turn] = ()) -> str:
        return self._apply_as(messages, prompt=prompt, parts=self.needs_parts, tools=tools)

    def _apply_as(self, messages: Sequence[Turn], *, prompt: bool, parts: bool, tools: Sequence[Turn] = ()) -> str:
        if parts:
            messages = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        return str(
            self.tokenizer.apply_chat_template(
                messages, tools=tools or None, tokenize=False, add_generation_prompt=prompt
            )
        )

    def _tokenize(self, text: str) -> list[int]:
        """Only the special tokens that the template wrote are tokens."""
        if _BREAK not in text:
            return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        ids = []
        for piece in re.split(f"({self.spec.special_token.pattern})", text):
            ids += self.spec.tokenize(piece.replace(_BREAK, "")) if _BREAK in piece else self._tokenize(piece)
        return ids
