"""Reads a cell as a conversation: a list of turns, each with a `role` and a `content`."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_REASONING_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


@dataclass(frozen=True)
class Unusable:
    """Stands in a row for a cell that cannot be used."""

    reason: str


def read_messages(value: Any, *, text_role: str | None) -> list[dict[str, str]] | Unusable:
    """OpenAI's and ShareGPT's layouts, also written out in a table's cell. Other text is a turn of `text_role`."""
    turns = _parsed(value) if isinstance(value, str) else value
    # A reply may itself be a JSON list of objects, which have no roles.
    has_roles = _is_turns(turns) and any("role" in turn or "from" in turn for turn in turns)
    if text_role and not has_roles and (text := value if isinstance(value, str) else _text(value)) is not None:
        return [{"role": text_role, "content": text.strip().replace("\r\n", "\n")}]
    if not _is_turns(turns):
        return Unusable('the conversation is not a list of {"role": …, "content": …} objects')
    messages = []
    for turn in turns:
        given = str(turn.get("role") or turn.get("from")).strip().lower()
        if turn.get("tool_calls") or turn.get("function_call") or given in ("tool", "function"):
            return Unusable("the conversation has a tool call")
        if given not in _ROLES:
            return Unusable("a turn's role is none of system, user and assistant")
        content = _text(turn.get("value") if turn.get("content") is None else turn["content"])
        if content is None or not (content.strip() or _ROLES[given] == "system"):
            return Unusable("a turn has no text, or something besides text")
        if _ROLES[given] == "assistant":
            reasoning = next((turn[key] for key in _REASONING if turn.get(key)), None)
            content = with_reasoning(content, _text(reasoning))
        if content.strip():
            messages.append({"role": _ROLES[given], "content": content.replace("\r\n", "\n")})
    return messages or Unusable("the conversation has no text")


def with_reasoning(content: str, reasoning: str | None) -> str:
    """A turn holds its reasoning in its content, in the block that most data sets use."""
    if not (reasoning and reasoning.strip()) or _REASONING_BLOCK.match(content):
        return content
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"


def split_reasoning(content: str) -> tuple[str, str]:
    block = _REASONING_BLOCK.match(content)
    return (block[1].strip(), content[block.end() :]) if block else ("", content)


def _is_turns(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(turn, Mapping) for turn in value)


def _parsed(text: str) -> Any:
    """JSON, or Python's spelling of it, which is how pandas saves a list to CSV."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip().startswith("[") else ():
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def _text(content: Any) -> str | None:
    if _is_turns(content):
        parts = [part.get("text") for part in content]
        return "".join(parts) if all(isinstance(part, str) for part in parts) else None
    return str(getattr(content, "written", content)) if isinstance(content, str | int | float) else None
