"""The layouts of conversations: those of OpenAI, ShareGPT, Alpaca, Dolly, Anthropic and their kin."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from hfrecipes.data.columns import first_named, named, stated_columns, usual_names
from hfrecipes.data.conversations import (
    UNLEARNED,
    Turns,
    as_turns,
    read_messages,
    read_tools,
    stored_turn,
    with_reasoning,
    with_weights,
)
from hfrecipes.data.records import (
    Part,
    Request,
    Unusable,
    as_text,
    is_empty,
    one_text,
    parsed,
    sheet_value,
    written_list,
)
from hfrecipes.data.spec import TEXT_OR_TURNS, Row

_PROMPTS = ("instruction", "prompt", "question", "query")
_REPLIES = ("output", "response", "completion", "answer", "target")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_SPEAKER = re.compile(r"(?:\A|\n\n|### )(Human|Assistant):")


def openai_preferences(part: Part, request: Request) -> Part | None:
    columns = named(part, "input", "preferred_output", "non_preferred_output")
    if len(columns) != 3:
        return None

    def make(cells: Row) -> Row:
        given = parsed(cells.get(columns[0]))
        if not isinstance(given, Mapping) or given.get("tools"):
            raise Unusable('input is not {"messages": […]}, with no tools')
        row = {"prompt": given.get("messages"), "chosen": cells.get(columns[1]), "rejected": cells.get(columns[2])}
        return {name: read_messages(each, request) for name, each in row.items()}

    return part.making(make, prompt=columns[:1], chosen=columns[1:2], rejected=columns[2:])


def transcripts(part: Part, request: Request) -> Part | None:
    """Text in which `Human:` and `Assistant:` start the turns: two to compare, a prompt, or a whole conversation."""
    is_chat = request.spec.is_conversation
    if part.plain or not (is_chat or request.spec.columns.get("chosen") == TEXT_OR_TURNS):
        return None
    names = (request.spec.names.get("messages", "chosen"), "text", "messages") if is_chat else ("chosen", "prompt")
    column = next((column for column in named(part, *names) if any(map(_spoken, part.filled(column)))), None)
    if column is None:
        return None
    rejected = first_named(part, "rejected") if column == first_named(part, "chosen") and not is_chat else ""
    first = next(iter(request.spec.columns))

    def make(cells: Row) -> Row:
        turns, other = _spoken(cells.get(column)), _spoken(cells.get(rejected))
        if not turns:
            raise Unusable(f"{column} does not start with Human:")
        if rejected and (turns[:-1] != other[:-1] or len(turns) < 2):
            raise Unusable("chosen and rejected are not two replies to one conversation")
        row = {"prompt": turns[:-1], "chosen": turns[-1:], "rejected": other[-1:]} if rejected else {first: turns}
        return {name: read_messages(each, request) for name, each in row.items()}

    return part.making(make, **{first: [column]} | ({"chosen": [column], "rejected": [rejected]} if rejected else {}))


def _spoken(cell: object) -> Turns:
    """A prompt ends with a bare `Assistant:`, which is no turn."""
    before, *said = _SPEAKER.split(as_text(cell).strip() if isinstance(cell, str) else "")
    turns = [{"role": role, "content": text.strip()} for role, text in zip(said[::2], said[1::2], strict=True)]
    if before or said[:1] != ["Human"]:
        return []
    return turns if turns[-1]["content"] else turns[:-1]


def listed_turns(part: Part, request: Request) -> Part | None:
    columns = _piece_columns(part, request)
    return _as_conversation(part, request, columns) if "turns" in columns else None


def prompt_and_reply(part: Part, request: Request) -> Part | None:
    columns = _piece_columns(part, request)
    return _as_conversation(part, request, columns) if "prompt" in columns else None


def _piece_columns(part: Part, request: Request) -> dict[str, str]:
    """The user's column for each piece of a conversation. There are none where each is read as it is."""
    spec, stated = request.spec, {} if part.plain else stated_columns(part, request)
    first, kind = next(iter(spec.columns.items()))
    is_chat, is_pair = spec.is_conversation, spec.columns == {"source": str, "target": str}
    if part.plain or first in part.uses or not (is_chat or is_pair or (first == "prompt" and kind == TEXT_OR_TURNS)):
        return {}
    if not is_chat and (spec.prompt or first in stated):
        return {}
    matches = partial(named, part)
    turns = [stated[first]] if first in stated else matches("messages", first) if is_chat else matches("messages")
    turns = turns or matches(*sorted(usual_names("messages", spec)))
    prompts = matches(first) if first == "prompt" else []
    prompts = prompts or matches(*_PROMPTS) or ([] if turns else matches("input", "source"))
    if first == "prompt" and not (turns or prompts):  # Each reply may come with the conversation that it ends.
        row = part.head[0] if part.head else {}
        turns = [column for column in matches("chosen") if len(as_turns(row.get(column)) or ()) > 1]
    replies = [stated["target"]] if "target" in stated else matches("target") or matches(*_REPLIES)
    has_input = bool(matches("instruction") and matches("input"))
    if is_pair and matches("source"):
        prompts = matches("source")
    elif matches("input") and matches(*_PROMPTS) and not (has_input or turns):
        return {}  # Either could be the prompt, and the user is asked which.
    found = {"system": matches("system", "system_prompt"), "media": matches(*_MEDIA)}
    found["tools"] = matches("tools", "functions") if request.takes_tools else []
    if len(set(turns)) == 1 and (is_chat or not prompts or (is_pair and not replies and not request.for_inputs)):
        found |= {"turns": turns, "reply": replies if is_pair else []}
    elif len(prompts) == 1 and (first == "prompt" or request.for_inputs or len(replies) == 1):
        found |= {"prompt": prompts, "reply": replies, "context": matches("input") if has_input else matches("context")}
        found |= {"history": matches("history") if matches("instruction") else []}
        found |= {"reasoning": matches("reasoning_content", "reasoning")}
    else:
        return {}
    if is_pair and matches("source"):  # Beside that name, `system` or `image` is a fact about the row.
        found = {"prompt": prompts, "reply": replies}
    if first == "prompt" or request.for_inputs:
        found |= {"reply": [], "reasoning": []}
    return {piece: columns[0] for piece, columns in found.items() if columns}


def _as_conversation(part: Part, request: Request, columns: Mapping[str, str]) -> Part:
    """It fills a conversation, a prompt, or a source and its target."""
    first = next(iter(request.spec.columns))
    is_pair = request.spec.columns == {"source": str, "target": str}

    def of(*pieces: str) -> list[str]:
        return [columns[piece] for piece in pieces if piece in columns]

    def make(cells: Row) -> Row:
        pieces = {piece: cells[column] for piece, column in columns.items() if not is_empty(cells.get(column))}
        _check(pieces, columns, request)
        turns = _turns(pieces, request)
        if first == "prompt" and len(turns) > 1 and turns[-1]["role"] == "assistant" and "turns" in pieces:
            turns.pop()
        return _source_and_target(turns, request) if is_pair else {first: turns}

    before, reply = of("system", "history", "turns", "prompt", "context"), of("reasoning", "reply")
    uses = {"source": before, "target": reply or of("turns")} if is_pair else {first: before + reply}
    return part.making(make, **uses, tools=of("tools"))


def _check(pieces: Mapping[str, Any], columns: Mapping[str, str], request: Request) -> None:
    if "media" in pieces:
        raise Unusable(f'it has something under "{columns["media"]}", and only text can be learned from')
    for piece in ("turns", "prompt") if request.for_inputs else ("turns", "prompt", "reply"):
        if piece in columns and piece not in pieces:
            raise Unusable(f"{columns[piece]} is empty")
    for piece, value in pieces.items():
        sheet_value(columns[piece], value, request)
        if piece in ("system", "context", "reasoning"):
            one_text(columns[piece], value, request)


def _turns(pieces: Mapping[str, Any], request: Request) -> Turns:
    history = written_list(pieces.get("history", []))
    if not (isinstance(history, list) and all(isinstance(each, list) and len(each) == 2 for each in history)):
        raise Unusable("history is not a list of [question, answer] pairs")
    texts = [(role, text) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)]
    texts.append(("user", pieces["prompt"]) if "prompt" in pieces else ("", pieces["turns"]))
    turns: Turns = []
    for role, value in [*texts, *([("assistant", pieces["reply"])] if "reply" in pieces else [])]:
        turns += read_messages(value, request, text_role=role or ("user" if request.for_inputs else None))
    asked = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    if "context" in pieces:
        turns[asked]["content"] += "\n\n" + as_text(pieces["context"], "\n").strip()
    if "reasoning" in pieces and "reply" in pieces:
        turns[-1]["content"] = with_reasoning(turns[-1]["content"], as_text(pieces["reasoning"]))
    if system := as_text(pieces.get("system")).strip():
        own = turns.pop(0)["content"] if turns[0]["role"] == "system" else system
        turns.insert(0, {"role": "system", "content": own if own.strip() == system else f"{system}\n\n{own}"})
    if written_list(pieces.get("tools")):
        said = turns.pop(0)["content"] if turns[0]["role"] == "system" else ""
        turns.insert(0, stored_turn("system", said, tools=read_tools(pieces["tools"])))
    return turns


def _source_and_target(turns: Turns, request: Request) -> Row:
    *before, last = turns
    if last["role"] == UNLEARNED:
        raise Unusable("its reply is marked with the weight 0")
    if last["role"] != "assistant":
        return {"source": _as_source(turns), "target": None}
    if earlier := sum(turn["role"] in ("assistant", UNLEARNED) for turn in before):
        request.unlearned["turn", "only the last reply is the target, and the recipe chat learns them all"] += earlier
    return {"source": _as_source(before) or None, "target": last["content"].strip()}


def _as_source(turns: Turns) -> str:
    """A lone question stays bare, and a longer conversation names its speakers."""
    if [turn["role"] for turn in turns] in (["user"], ["system", "user"]):
        return "\n\n".join(turn["content"].strip() for turn in turns)
    return "\n".join(f"{turn['role'].capitalize()}: {turn['content'].strip()}" for turn in with_weights(turns))
