"""Puts a conversation together from the columns of Alpaca, Dolly, ShareGPT, OpenAI's messages and their kin."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hfrecipes.data.columns import header_key, name_key, stated_columns, usual_names
from hfrecipes.data.messages import (
    UNLEARNED,
    Turns,
    as_turns,
    read_messages,
    stored_turn,
    truth,
    with_reasoning,
    with_weights,
)
from hfrecipes.data.records import Part, Record, Request, Unusable
from hfrecipes.data.spec import TEXT_OR_TURNS, Row
from hfrecipes.data.tools import read_tools
from hfrecipes.data.values import as_text, is_empty, sheet_fault, written_list

_PROMPTS = ("instruction", "prompt", "question", "query")
_REPLIES = ("output", "response", "completion", "answer", "target")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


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
