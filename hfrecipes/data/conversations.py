"""Reads the turns of a conversation, with their tools, as OpenAI and ShareGPT write them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hfrecipes.data.records import (
    TRUTH,
    Request,
    Unusable,
    as_text,
    is_empty,
    listing,
    one_text,
    read_object,
    written_list,
)
from hfrecipes.data.versions import Since

Call = dict[str, Any]
"""As chat templates take one: `{"type": "function", "function": {"name": …, "arguments": {…}}}`, maybe with an `id`."""

Turns = list[dict[str, str]]

UNLEARNED = "assistant, weight 0"
"""The role under which a table stores a reply that is context only. `with_weights` reads it back."""
_AS_JSON = ", as JSON"
"""Follows the role of a stored turn whose content is a JSON object of its fields, since it has more than a text."""

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "model", "bot", UNLEARNED], "assistant"),
}
_RESULT_ROLES = ("tool", "function", "observation", "ipython", "function_response", "tool_response")
_CALL_ROLES = ("function_call", "tool_call")
_OF_RESULTS = ("name", "tool_call_id")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "train", "training", "loss")
_OF_TOOLS = ("tools", "tool_calls", "function_call")
_KNOWN_FIELDS = {"role", "from", "content", "value", "masked", *_OF_TOOLS, *_REASONING, *_WEIGHTS}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_REASONING_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


def read_tools(value: Any) -> list[dict[str, Any]]:
    functions = [each.get("function", each) for each in _objects(value) or ()]
    if not functions or not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        raise Unusable('the tools are not a list of objects such as {"name": …, "parameters": …}')
    return [{"type": "function", "function": _without_nulls(each)} for each in functions]


def _read_calls(value: Any) -> list[Call]:
    calls = []
    for given in _objects(value) or [{}]:
        function = given.get("function") or given
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
            raise Unusable("a tool call has no name")
        written = function.get("arguments", function.get("parameters"))
        arguments = {} if is_empty(written) else _parsed(written)
        if not isinstance(arguments, dict):
            raise Unusable("a tool call's arguments are not a JSON object")
        call = {"type": "function", "function": {"name": name, "arguments": _without_nulls(arguments)}}
        calls.append(call | ({"id": str(given["id"])} if given.get("id") else {}))
    return calls


def _parsed(value: Any) -> Any:
    with suppress(Unusable):
        return json.loads(read_object("", value))


def _objects(value: Any) -> list[dict[str, Any]] | None:
    found = _parsed(value)
    items = [_parsed(each) for each in found] if isinstance(found, list) else [found]
    return items if all(isinstance(each, dict) for each in items) else None


def _without_nulls(value: Any) -> Any:
    """Parquet and the Hub give each object every key that any other has."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def as_turns(value: Any) -> list[Mapping[str, Any]] | None:
    """The turns in a cell, also if they are written out as text. A reply may be JSON too, but then has no roles."""
    turns = written_list(value) if isinstance(value, str) else [value] if isinstance(value, Mapping) else value
    return turns if _is_objects(turns) and any("role" in turn or "from" in turn for turn in turns) else None


def read_messages(value: Any, request: Request, *, text_role: str | None = None) -> Turns:
    """OpenAI's and ShareGPT's turns. With `text_role`, anything else is the text of one such turn."""
    if (turns := as_turns(value)) is None:
        if not text_role:
            raise Unusable('the conversation is not a list of {"role": …, "content": …} objects')
        return [{"role": text_role, "content": as_text(one_text(f"the {text_role}'s turn", value, request)).strip()}]
    read = (_read_turn(turn, request) for turn in turns)
    if messages := [each for each in read if each["content"].strip() or each["role"] != "system"]:
        return messages
    raise Unusable("the conversation has no text")


def _read_turn(turn: Mapping[str, Any], request: Request) -> dict[str, str]:
    if str(turn.get("role")).endswith(_AS_JSON):  # As in a run's held-out rows.
        fields = written_list(f"[{turn.get('content')}]")
        turn = {**fields[0], "role": role_of(turn)} if _is_objects(fields) else turn
    given = str(turn.get("role") or turn.get("from")).strip().lower()
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    calls = content if given in _CALL_ROLES else turn.get("tool_calls") or turn.get("function_call")
    if (calls or given in _RESULT_ROLES) and not request.takes_tools:
        raise Unusable("the conversation has a tool call")
    if given in _RESULT_ROLES:
        try:
            text = _read_parts(content, request)[0]
        except Unusable:
            text = json.dumps(content, ensure_ascii=False, default=str)
        return stored_turn("tool", text, **{key: as_text(turn[key]) for key in _OF_RESULTS if turn.get(key)})
    if given in _CALL_ROLES:
        given, content = "assistant", ""
    if calls and _ROLES.get(given) != "assistant":
        raise Unusable("a tool call is not the assistant's")
    calls = _read_calls(calls) if calls else []
    tools = read_tools(turn["tools"]) if turn.get("tools") and request.takes_tools else []
    if given not in _ROLES:
        raise Unusable(f'a turn\'s role, "{listing([given])}", is none of system, user and assistant')
    role, (content, reasoning) = _ROLES[given], _read_parts(content, request)
    is_silent_reply = role == "assistant" and request.for_inputs  # A client sends back whatever the model said.
    if not (content.strip() or calls or role == "system" or is_silent_reply):
        raise Unusable("a turn has no text")
    for name in turn.keys() - _KNOWN_FIELDS:
        if not (is_empty(turn[name]) or request.for_inputs):
            request.tell(f'The field "{listing([name])}" of a turn is not used.')
    if role == "assistant" and request.has(Since.CONVERSATIONS):
        reasoning = reasoning or next((as_text(turn[key]) for key in _REASONING if turn.get(key)), "")
        content = with_reasoning(content, reasoning)
        marks = [_truth(turn[key]) for key in _WEIGHTS if turn.get(key) is not None]
        if None in marks:
            raise Unusable("a turn's weight is neither 0 nor 1")
        if (False in marks or _truth(turn.get("masked")) or given == UNLEARNED) and not request.for_inputs:
            role = UNLEARNED
    return stored_turn(role, content.replace("\r\n", "\n"), tool_calls=calls, tools=tools)


def stored_turn(role: str, content: str, **fields: object) -> dict[str, str]:
    if not (given := {name: value for name, value in fields.items() if value}):
        return {"role": role, "content": content}
    return {"role": role + _AS_JSON, "content": json.dumps({"content": content, **given}, ensure_ascii=False)}


def role_of(turn: Mapping[str, str]) -> str:
    return turn["role"].removesuffix(_AS_JSON)


def _read_parts(content: Any, request: Request) -> tuple[str, str]:
    """The text and the reasoning."""
    if not _is_objects(content):
        if isinstance(content, str | int | float | None):
            return "" if content is None else str(getattr(content, "written", content)), ""
        raise Unusable("a turn's content is neither text nor a list of parts")
    text = reasoning = ""
    keys = ("text", "value", "content", "thinking") if request.has(Since.CONVERSATIONS) else ("text",)
    for part in content:
        kind = part.get("type")
        found = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
        if found is None or kind not in (*_TEXT_PARTS, *_REASONING):
            raise Unusable(f'a turn has a part of the type "{listing([kind])}", and only text can be learned from')
        if kind in _REASONING:
            reasoning += found
        else:
            text += found
    return text, reasoning


def _truth(value: Any) -> bool | None:
    return TRUTH.get(str(value).strip().lower())


def is_stored_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def with_weights(turns: Turns) -> list[dict[str, Any]]:
    """As a mapper sees them: a reply that is not to be learned has `"weight": 0`, and tools and calls are fields."""
    whole = [
        {**json.loads(each["content"]), "role": role_of(each)} if each["role"].endswith(_AS_JSON) else each
        for each in turns
    ]
    return [{**turn, "role": "assistant", "weight": 0} if turn["role"] == UNLEARNED else turn for turn in whole]


def with_reasoning(content: str, reasoning: str | None) -> str:
    """A turn holds its reasoning in its content, in the block that most data sets use."""
    if not (reasoning and reasoning.strip()) or _REASONING_BLOCK.match(content):
        return content
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"


def split_reasoning(content: str) -> tuple[str, str]:
    block = _REASONING_BLOCK.match(content)
    return (block[1].strip(), content[block.end() :]) if block else ("", content)


def _is_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, Mapping) for each in value)
