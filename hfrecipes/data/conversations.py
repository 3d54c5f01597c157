"""Reads conversations, with their tools, from the layouts of OpenAI, ShareGPT, Alpaca, Dolly and their kin."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hfrecipes.data.columns import header_key, name_key, stated_columns, usual_names
from hfrecipes.data.records import (
    Part,
    Record,
    Request,
    Unusable,
    as_text,
    is_empty,
    listing,
    read_object,
    sheet_fault,
    written_list,
)
from hfrecipes.data.spec import TEXT_OR_TURNS, Row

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
_KNOWN_FIELDS = {
    "role",
    "from",
    "content",
    "value",
    "masked",
    "tool_calls",
    "function_call",
    "tools",
    *_REASONING,
    *_WEIGHTS,
}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_REASONING_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_TRUTH = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}

_PROMPTS = ("instruction", "prompt", "question", "query")
_REPLIES = ("output", "response", "completion", "answer", "target")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


def read_tools(value: Any) -> list[dict[str, Any]] | Unusable:
    functions = [each.get("function", each) for each in _objects(value) or ()]
    if not functions or not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
        return Unusable('the tools are not a list of objects such as {"name": …, "parameters": …}')
    return [{"type": "function", "function": _without_nulls(each)} for each in functions]


def read_calls(value: Any) -> list[Call] | Unusable:
    calls = []
    for given in _objects(value) or [{}]:
        function = given.get("function") or given
        if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name):
            return Unusable("a tool call has no name")
        written = function.get("arguments", function.get("parameters"))
        arguments = {} if is_empty(written) else _parsed(written)
        if not isinstance(arguments, dict):
            return Unusable("a tool call's arguments are not a JSON object")
        call = {"type": "function", "function": {"name": name, "arguments": _without_nulls(arguments)}}
        calls.append(call | ({"id": str(given["id"])} if given.get("id") else {}))
    return calls


def _parsed(value: Any) -> Any:
    return None if isinstance(text := read_object("", value), Unusable) else json.loads(text)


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


def read_messages(value: Any, request: Request, *, text_role: str | None = None) -> Turns | Unusable:
    """OpenAI's and ShareGPT's turns. With `text_role`, anything else is the text of one such turn."""
    if (turns := as_turns(value)) is None:
        if not text_role:
            return Unusable('the conversation is not a list of {"role": …, "content": …} objects')
        return [{"role": text_role, "content": as_text(value).strip()}]
    messages = []
    for turn in turns:
        if isinstance(message := _read_turn(turn, request), Unusable):
            return message
        if message["content"].strip() or message["role"] == "tool" or _is_silent_reply(message["role"], request):
            messages.append(message)
    return messages or Unusable("the conversation has no text")


def _is_silent_reply(role: str, request: Request) -> bool:
    """A client sends back whatever the model said, even if that was nothing."""
    return role == "assistant" and request.for_inputs


def _read_turn(turn: Mapping[str, Any], request: Request) -> dict[str, str] | Unusable:
    if str(turn.get("role")).endswith(_AS_JSON):  # As in a run's held-out rows.
        fields = written_list(f"[{turn.get('content')}]")
        turn = {**fields[0], "role": role_of(turn)} if _is_objects(fields) else turn
    given = str(turn.get("role") or turn.get("from")).strip().lower()
    content = turn.get("value") if turn.get("content") is None else turn["content"]
    calls = content if given in _CALL_ROLES else turn.get("tool_calls") or turn.get("function_call")
    if (calls or given in _RESULT_ROLES) and not request.takes_tools:
        return Unusable("the conversation has a tool call")
    if given in _RESULT_ROLES:
        parts = _read_parts(content, request)
        text = json.dumps(content, ensure_ascii=False, default=str) if isinstance(parts, Unusable) else parts[0]
        return stored_turn("tool", text, **{key: as_text(turn[key]) for key in _OF_RESULTS if turn.get(key)})
    if given in _CALL_ROLES:
        given, content = "assistant", ""
    if calls and _ROLES.get(given) != "assistant":
        return Unusable("a tool call is not the assistant's")
    if isinstance(calls := read_calls(calls) if calls else [], Unusable):
        return calls
    if isinstance(tools := read_tools(turn["tools"]) if turn.get("tools") and request.takes_tools else [], Unusable):
        return tools
    if given not in _ROLES:
        return Unusable(f'a turn\'s role, "{listing([given])}", is none of system, user and assistant')
    role, parts = _ROLES[given], _read_parts(content, request)
    if isinstance(parts, Unusable):
        return parts
    content, reasoning = parts
    if not (content.strip() or calls or role == "system" or _is_silent_reply(role, request)):
        return Unusable("a turn has no text")
    for name in turn.keys() - _KNOWN_FIELDS:
        if not (is_empty(turn[name]) or request.for_inputs):
            request.tell(f'The field "{listing([name])}" of a turn is not used.')
    if role == "assistant" and not request.is_version_1:
        content = with_reasoning(
            content, reasoning or next((as_text(turn[key]) for key in _REASONING if turn.get(key)), None)
        )
        marks = [truth(turn[key]) for key in _WEIGHTS if turn.get(key) is not None]
        if None in marks:
            return Unusable("a turn's weight is neither 0 nor 1")
        if (False in marks or truth(turn.get("masked")) or given == UNLEARNED) and not request.for_inputs:
            role = UNLEARNED
    return stored_turn(role, content.replace("\r\n", "\n"), tool_calls=calls, tools=tools)


def stored_turn(role: str, content: str, **fields: object) -> dict[str, str]:
    if not (given := {name: value for name, value in fields.items() if value}):
        return {"role": role, "content": content}
    return {"role": role + _AS_JSON, "content": json.dumps({"content": content, **given}, ensure_ascii=False)}


def role_of(turn: Mapping[str, str]) -> str:
    return turn["role"].removesuffix(_AS_JSON)


def _read_parts(content: Any, request: Request) -> tuple[str, str] | Unusable:
    """The text and the reasoning."""
    if not _is_objects(content):
        if isinstance(content, str | int | float | None):
            return "" if content is None else str(getattr(content, "written", content)), ""
        return Unusable("a turn's content is neither text nor a list of parts")
    text = reasoning = ""
    for part in content:
        kind, keys = part.get("type"), ("text",) if request.is_version_1 else ("text", "value", "content", "thinking")
        found = next((part[key] for key in keys if isinstance(part.get(key), str)), None)
        if found is None or kind not in (*_TEXT_PARTS, *_REASONING):
            return Unusable(f'a turn has a part of the type "{listing([kind])}", and only text can be learned from')
        if kind in _REASONING:
            reasoning += found
        else:
            text += found
    return text, reasoning


def truth(value: Any) -> bool | None:
    return _TRUTH.get(str(value).strip().lower())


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


@dataclass(frozen=True)
class Layout:
    """The user's column for each piece of a conversation that the file has."""

    request: Request
    fills: tuple[str, ...]
    """The recipe's columns that it is for: a conversation, a prompt, or a source and its target."""
    columns: Mapping[str, str]

    @property
    def uses(self) -> dict[str, list[str]]:
        def of(*pieces: str) -> list[str]:
            return [self.columns[piece] for piece in pieces if piece in self.columns]

        before, reply = of("system", "history", "turns", "prompt", "context"), of("reasoning", "reply")
        uses = (
            {self.fills[0]: before + reply}
            if len(self.fills) == 1
            else {"source": before, "target": reply or of("turns")}
        )
        return uses | {"tools": of("tools"), "which rows to learn": of("mark")}

    def read(self, cells: Mapping[str, Any]) -> Row:
        pieces = {piece: cells[column] for piece, column in self.columns.items() if not is_empty(cells.get(column))}
        if isinstance(turns := self._conversation(pieces), Unusable):
            return {self.fills[0]: turns}
        if self.fills == ("prompt",) and len(turns) > 1 and turns[-1]["role"] == "assistant" and "turns" in pieces:
            turns.pop()
        if len(self.fills) == 1:
            return {self.fills[0]: turns}
        *before, last = turns
        if last["role"] == UNLEARNED:
            return {"target": Unusable("its reply is marked with the weight 0")}
        if last["role"] != "assistant":
            return {"source": _as_source(turns), "target": None}
        if earlier := sum(turn["role"] in ("assistant", UNLEARNED) for turn in before):
            self.request.turns["only the last reply is the target, and the recipe chat learns them all"] += earlier
        return {"source": _as_source(before) or None, "target": last["content"].strip()}

    def _conversation(self, pieces: Mapping[str, Any]) -> Turns | Unusable:
        if fault := self._fault(pieces):
            return fault
        history = written_list(pieces.get("history", []))
        if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
            return Unusable("history is not a list of [question, answer] pairs")
        texts = [(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
        texts.append(("user", pieces["prompt"]) if "prompt" in pieces else ("", pieces["turns"]))
        turns: Turns = []
        for role, value in [*texts, *([("assistant", pieces["reply"])] if "reply" in pieces else [])]:
            read = read_messages(value, self.request, text_role=role or ("user" if self.request.for_inputs else None))
            if isinstance(read, Unusable):
                return read
            turns += read
        asked = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
        if "context" in pieces:
            turns[asked]["content"] += "\n\n" + as_text(pieces["context"], "\n").strip()
        if "reasoning" in pieces and "reply" in pieces:
            turns[-1]["content"] = with_reasoning(turns[-1]["content"], as_text(pieces["reasoning"]))
        if system := as_text(pieces.get("system")).strip():
            own = turns.pop(0)["content"] if turns[0]["role"] == "system" else system
            turns.insert(0, {"role": "system", "content": own if own.strip() == system else f"{system}\n\n{own}"})
        if written_list(pieces.get("tools")):
            if isinstance(tools := read_tools(pieces["tools"]), Unusable):
                return tools
            turns.insert(
                0, stored_turn("system", turns.pop(0)["content"] if turns[0]["role"] == "system" else "", tools=tools)
            )
        return turns

    def _fault(self, pieces: Mapping[str, Any]) -> Unusable | None:
        if "media" in pieces:
            return Unusable(f'it has something under "{self.columns["media"]}", and only text can be learned from')
        mark = as_text(pieces.get("mark")).strip().lower()
        if mark == "false" or (truth(mark) is False and name_key(self.columns["mark"]) == "weight"):
            return Unusable(f"it is marked as not to be learned ({self.columns['mark']} is {mark})")
        for piece in ("turns", "prompt") if self.request.for_inputs else ("turns", "prompt", "reply"):
            if piece in self.columns and piece not in pieces:
                return Unusable(f"{self.columns[piece]} is empty")
        return next(filter(None, (sheet_fault(self.columns[piece], value) for piece, value in pieces.items())), None)


def find_layout(part: Part, request: Request) -> Layout | None:
    """None for a recipe that reads no conversation, and where the file or the settings give each column as it is."""
    spec, stated = request.spec, {} if part.plain else stated_columns(part, request)
    first, kind = next(iter(spec.columns.items()))
    is_chat, is_pair = spec.is_conversation, spec.columns == {"source": str, "target": str}
    if part.plain or request.is_version_1 or not (is_chat or is_pair or (first == "prompt" and kind == TEXT_OR_TURNS)):
        return None
    if not is_chat and (spec.prompt or first in stated):
        return None

    def matches(*names: str) -> list[str]:
        return [column for name in names for column in part.columns if header_key(column) == name_key(name)]

    turns = [stated[first]] if first in stated else matches("messages", first) if is_chat else matches("messages")
    turns = turns or matches(*sorted(usual_names("messages", spec)))
    prompts = matches(first) if first == "prompt" else []
    prompts = prompts or matches(*_PROMPTS) or ([] if turns else matches("input", "source"))
    if first == "prompt" and not (turns or prompts):  # Each reply may come with the conversation that it ends.
        row = next(part.records(), Record({}, "")).cells
        turns = [column for column in matches("chosen") if len(as_turns(row.get(column)) or ()) > 1]
    replies = [stated["target"]] if "target" in stated else matches("target") or matches(*_REPLIES)
    has_input = bool(matches("instruction") and matches("input"))
    if is_pair and matches("source"):
        prompts = matches("source")
    elif matches("input") and matches(*_PROMPTS) and not (has_input or turns):
        return None  # Either could be the prompt, and the user is asked which.
    found = {"system": matches("system", "system_prompt"), "media": matches(*_MEDIA)}
    found["tools"] = matches("tools", "functions") if request.takes_tools else []
    if len(set(turns)) == 1 and (is_chat or not prompts or (is_pair and not replies and not request.for_inputs)):
        found |= {"turns": turns, "reply": replies if is_pair else []}
    elif len(prompts) == 1 and (first == "prompt" or request.for_inputs or len(replies) == 1):
        found |= {"prompt": prompts, "reply": replies, "context": matches("input") if has_input else matches("context")}
        found |= {"history": matches("history") if matches("instruction") else []}
        found |= {"reasoning": matches("reasoning_content", "reasoning")}
    else:
        return None
    if is_pair and matches("source"):  # Beside that name, `system` or `image` is a fact about the row.
        found = {"prompt": prompts, "reply": replies}
    if first == "prompt" or request.for_inputs:
        found |= {"reply": [], "reasoning": []}
    if not request.for_inputs:
        found["mark"] = [column for column in matches("label", "weight") if _is_mark(part, column)]
    fills = ("source", "target") if is_pair else (first,)
    return Layout(request, fills, {piece: columns[0] for piece, columns in found.items() if columns})


def _is_mark(part: Part, column: str) -> bool:
    """A `label` of true and false, or a `weight` of 1 and 0, going by the first rows. Others mean something else."""
    cells = {as_text(each.cells.get(column)).strip().lower() for each in itertools.islice(part.records(), 1000)} - {""}
    if name_key(column) == "label":
        return cells <= {"true", "false"}
    return all(truth(cell) is not None for cell in cells)


def _as_source(turns: Turns) -> str:
    """A lone question stays bare, and a longer conversation names its speakers."""
    if [turn["role"] for turn in turns] in (["user"], ["system", "user"]):
        return "\n\n".join(turn["content"].strip() for turn in turns)
    return "\n".join(f"{turn['role'].capitalize()}: {turn['content'].strip()}" for turn in with_weights(turns))
