"""Tool calls as text: in our own outputs, in a template's form, and for a template that has no place for them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

# Goes before a template, and turns tools, calls and results into the plain turns that it does print.
TOOLS_AS_TEXT = r"""{%- set plain = namespace(turns=[], offer='') -%}
{%- if tools -%}
  {%- set plain.offer = 'To call a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. Tools:\n' -%}
  {%- for tool in tools -%}
    {%- set plain.offer = plain.offer + ((tool.function if tool.function is defined else tool) | tojson) + '\n' -%}
  {%- endfor -%}
{%- endif -%}
{%- for turn in messages -%}
  {%- if turn.role == 'tool' -%}
    {%- set result = '<tool_response>' + turn.content + '</tool_response>' -%}
    {%- if not loop.first and messages[loop.index0 - 1].role == 'tool' -%}
      {%- set result = plain.turns[-1].content + '\n' + result -%}
      {%- set plain.turns = plain.turns[:-1] -%}
    {%- endif -%}
    {%- set plain.turns = plain.turns + [{'role': 'user', 'content': result}] -%}
  {%- elif turn.tool_calls -%}
    {%- set said = namespace(lines=[turn.content] if turn.content else []) -%}
    {%- for call in turn.tool_calls -%}
      {%- set own = call.function if call.function is defined else call -%}
      {%- set given = own.arguments if own.arguments is string else own.arguments | tojson -%}
      {%- set line = '<tool_call>{"name": ' + (own.name | tojson) + ', "arguments": ' + given + '}</tool_call>' -%}
      {%- set said.lines = said.lines + [line] -%}
    {%- endfor -%}
    {%- set plain.turns = plain.turns + [{'role': 'assistant', 'content': said.lines | join('\n')}] -%}
  {%- elif turn.role == 'user' and plain.offer -%}
    {%- set plain.turns = plain.turns + [{'role': 'user', 'content': plain.offer + '\n' + turn.content}] -%}
    {%- set plain.offer = '' -%}
  {%- else -%}
    {%- set plain.turns = plain.turns + [turn] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = plain.turns -%}
{%- set tools = none -%}
"""


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


PROBE = ToolCall("probe_name", {"first_key": "first_value", "other_key": "other_value"})
_NAME = r"([^\s\"<>{}]+?)"


def calls_of(turn: Mapping[str, Any]) -> list[ToolCall]:
    return [ToolCall(each["function"]["name"], each["function"]["arguments"]) for each in turn.get("tool_calls") or ()]


def as_output(content: str, calls: Sequence[ToolCall]) -> str:
    """One form for every model."""
    lines = [f"<tool_call>{json.dumps(call._asdict(), ensure_ascii=False)}</tool_call>" for call in calls]
    return "\n".join([content, *lines] if content else lines)


def _loosely(text: str) -> str:
    """A pattern for the text with any spacing."""
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


@dataclass(frozen=True)
class CallForm:
    """How a template writes a call."""

    opening: str
    """What comes before the first name."""
    name: re.Pattern[str]
    """From just before a name to its arguments."""
    argument: re.Pattern[str] | None = None
    """A name and a value, where the arguments are between tags. Otherwise they are a JSON object."""

    @classmethod
    def of(cls, text: str) -> "CallForm | None":
        """From what the template makes of `PROBE`. None if that cannot be read back."""
        pieces = re.split("probe_name|first_key|first_value|other_key|other_value", text)
        if len(pieces) != 6:
            return None
        opening, after_name, after_key, between, _, closing = pieces
        anchor = _loosely(opening[max(0, opening.rfind("{")) :])
        if after_name.rstrip('" \n').endswith("{") and after_key.replace(" ", "") == '":"':
            return cls(
                opening.strip(), re.compile(rf"{anchor}{_NAME}{_loosely(after_name.rpartition('{')[0])}\s*(?=\{{)")
            )
        tags = re.findall(r"<[^<>]*>?", between)
        if len(tags) < 2 or tags[0] not in closing:
            return None
        key, end = _loosely(between.partition(tags[0])[2]), _loosely(tags[0])
        argument = re.compile(rf"\s*{key}{_NAME}{_loosely(after_key)}\n?(.*?)\n?{end}", re.DOTALL)
        name_end = after_name.rpartition(tags[1].rstrip(">"))[0].strip()
        return cls(opening.strip(), re.compile(anchor + _NAME + (_loosely(name_end) or r"(?=[\s<])")), argument)

    def read(self, text: str, tools: Sequence[Mapping[str, Any]] = ()) -> tuple[str, list[ToolCall]]:
        """What stands before the calls, and the calls. If one is broken, the text stays whole and has none."""
        if not (first := re.search(_loosely(self.opening), text)):
            return text, []
        calls, at = [], first.start()
        while found := self.name.search(text, at):
            arguments, at = dict[str, Any](), found.end()
            if not self.argument:
                try:
                    arguments, at = _DECODER.raw_decode(text, at)
                except (ValueError, RecursionError):
                    return text, []
            while self.argument and (each := self.argument.match(text, at)):
                arguments[each[1]], at = _typed(each[2], found[1], each[1], tools), each.end()
            calls.append(ToolCall(found[1], arguments))
        return (text[: first.start()].strip(), calls) if calls else (text, [])


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def _typed(value: str, tool: str, name: str, tools: Sequence[Mapping[str, Any]]) -> Any:
    """Between tags, only the tool's schema tells the number 5 from the text."""
    own = (each["function"].get("parameters") or {} for each in tools if each["function"]["name"] == tool)
    if next(own, {}).get("properties", {}).get(name, {}).get("type") != "string":
        with suppress(ValueError, RecursionError):
            return _DECODER.decode(value.lower() if value in ("True", "False") else value)
    return value


def from_output(output: str) -> tuple[str, list[ToolCall]]:
    return _OWN_FORM.read(output) if _OWN_FORM else (output, [])


_OWN_FORM = CallForm.of(as_output("", [PROBE]))
