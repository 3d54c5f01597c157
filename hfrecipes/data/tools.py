"""Reads tools and calls to them, as OpenAI, transformers and ShareGPT write them."""

import json
from collections.abc import Mapping
from typing import Any

from hfrecipes.data.records import Unusable
from hfrecipes.data.values import is_empty, read_object

Call = dict[str, Any]
"""As chat templates take one: `{"type": "function", "function": {"name": …, "arguments": {…}}}`, maybe with an `id`."""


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
