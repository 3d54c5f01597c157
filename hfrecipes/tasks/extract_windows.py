"""Divides a long text's fields among its windows, and merges the windows' answers."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

from hfrecipes.language.schemas import Schema, inside, is_in_text, leaves, parts_of, without_absent


def window_schema(schema: Schema) -> Schema:
    """A window may lack a field or an item that the whole text must have."""
    relaxed = copy.deepcopy(dict(schema))
    relaxed.pop("required", None)
    for _, part in parts_of(relaxed):
        part.pop("minItems", None)
    return relaxed


def window_targets(fields: Any, text: str, windows: Sequence[str]) -> list[Any]:
    """For each window, the fields that it supports, or None."""
    located = {word for _, value in leaves(fields) if is_in_text(word := _spelled(value), text)}
    return [_supported(fields, located, {word for word in located if is_in_text(word, window)}) for window in windows]


def _spelled(value: Any) -> str:
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _supported(value: Any, located: set[str], in_window: set[str]) -> Any:
    """A value that stands nowhere in the text, such as a choice, goes with the values of its object that do."""
    words = located & {_spelled(leaf) for _, leaf in leaves(value)}
    if not words & in_window:
        return None
    if not isinstance(value, dict | list):
        return value

    def part(each: Any) -> Any:
        has_place = any(_spelled(leaf) in located for _, leaf in leaves(each))
        return _supported(each, located, in_window) if has_place else each

    if isinstance(value, list):
        return [part(each) for each in value]
    return {key: part(each) for key, each in value.items()}


def merged(answers: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """One answer from those of a text's windows, and the names of the fields on which they disagree."""
    disputed: list[str] = []
    present = [kept for answer in answers if (kept := without_absent(dict(answer)))]
    return _merged(present, "", disputed) if present else {}, disputed


def _merged(values: Sequence[Any], path: str, disputed: list[str]) -> Any:
    if all(isinstance(value, list) for value in values):
        return _joined(values)
    if all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        # The window that has the most to say is the likeliest to be about the fields.
        fullest_first = sorted(values, key=len, reverse=True)
        merged_fields = {}
        for key in keys:
            own = [value[key] for value in values if key in value]
            if not isinstance(own[0], list):
                own = [value[key] for value in fullest_first if key in value]
            merged_fields[key] = _merged(own, inside(path, key), disputed)
        return merged_fields
    if any(value != values[0] for value in values):
        disputed.append(path)
    return values[0]


def _joined(lists: Sequence[list[Any]]) -> list[Any]:
    """Windows overlap, so an item may be in two, and in one of them only in part."""
    facts = [[frozenset(leaves(item)) for item in items] for items in lists]
    joined: list[Any] = []
    seen: set[frozenset[tuple[str, Any]]] = set()
    for at, items in enumerate(lists):
        beside = [each for other in (at - 1, at + 1) if 0 <= other < len(lists) for each in facts[other]]
        for item, own in zip(items, facts[at], strict=True):
            if own not in seen and not any(own < each for each in beside):
                joined.append(item)
        seen.update(facts[at])
    return joined
