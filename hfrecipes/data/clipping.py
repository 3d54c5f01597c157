"""Shortens the texts of a row that only a window's worth of tokens will be taken from."""

from typing import Any

from hfrecipes.data.conversations import is_stored_turns
from hfrecipes.data.spec import Row

_CHARACTERS_A_TOKEN = 64  # No text comes near it: English has about 4.
_FEWEST_CHARACTERS = 100_000


def clipped(row: Row, window: int) -> Row:
    """A tokenizer needs about a hundred times a text's size in memory."""
    return {name: _clip(value, max(_FEWEST_CHARACTERS, _CHARACTERS_A_TOKEN * window)) for name, value in row.items()}


def _clip(value: Any, size: int) -> Any:
    if is_stored_turns(value):
        return [{name: _clip(each, size) for name, each in turn.items()} for turn in value]
    return value[:size] if isinstance(value, str) else value


def characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
