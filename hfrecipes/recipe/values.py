"""Reads settings from `key=value` words and YAML, and turns their text into the type that a field wants."""

import glob
import json
import math
import os
import types
import typing
from collections.abc import Mapping, Sequence
from datetime import date
from enum import Enum
from pathlib import Path
from typing import Any, Literal

import yaml

from hfrecipes.errors import UserError
from hfrecipes.limits import MAX_CONFIG_BYTES, MAX_CONFIG_VALUES, MAX_NESTING

Settings = dict[str, Any]
"""Dotted keys and their values."""

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_FLAG_KEYS = {"data": "data", "data.file": "data", "data.eval_file": "eval_data", "data.test_file": "test_data"}
_NOTHING = ("none", "null", "~")


def parse_pairs(words: Sequence[str]) -> Settings:
    for word in words:
        if "=" not in word.lstrip("="):
            raise UserError(f"'{word}' is not a setting. Write key=value with no spaces, as in learning_rate=1e-4.")
        if word.partition("=")[0].count(".") > MAX_NESTING:
            raise UserError(f"The setting {word[:40]}… is nested more than {MAX_NESTING} levels deep, the limit.")
    return {key.strip(): value for key, _, value in (word.partition("=") for word in words)}


def read_config(path: Path) -> tuple[dict[str, str], Settings]:
    """A run's YAML file, as the flags that it stands in for and its settings. Paths may be relative to the file."""

    def beside(name: Any) -> str:
        pattern = os.path.join(glob.escape(str(path.parent)), str(name))  # noqa: PTH118
        found = (path.parent / str(name)).exists() or glob.glob(pattern, recursive=True)  # noqa: PTH207
        return str(path.parent / str(name) if found else name)

    settings = read_yaml(path)
    flags = {flag: beside(settings.pop(key)) for key, flag in _FLAG_KEYS.items() if key in settings}
    if "output" in settings:
        flags["output"] = str(settings.pop("output"))
    if "model" in settings:
        settings["model.name"] = settings.pop("model")
    return flags, settings


def read_yaml(path: Path) -> Settings:
    """Every scalar stays text until its field's type is known, so `5e-5` is a number and `no` a strategy."""
    try:
        with path.open("rb") as file:
            if len(text := file.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
                raise UserError(f"{path} is larger than {MAX_CONFIG_BYTES:,} bytes, the limit for settings.")
        _check_size(path, text)
        content = yaml.load(text, Loader=_TextLoader)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path after --config.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Write one `key: value` a line, indent with plain spaces, and put text that has : or { in quotes."
        raise UserError(f"{path}, line {line}: {error.problem}. {fix}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not isinstance(content or {}, dict):
        raise UserError(f"{path} must hold `key: value` lines, as in `learning_rate: 1e-4`.")
    return flatten(content or {})


def _check_size(path: Path, text: bytes) -> None:
    """From the parser's events, before anything is built: an alias counts for all that it stands for."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, Loader=_TextLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values))
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_NESTING or values > MAX_CONFIG_VALUES:
            raise UserError(
                f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1} is past the limit for settings: "
                f"{MAX_NESTING} levels, and {MAX_CONFIG_VALUES:,} values with each alias written out."
            )


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in nested.items():
        if prefix.count(".") >= MAX_NESTING:
            raise UserError(f"The setting {prefix[:40]}… is nested more than {MAX_NESTING} levels deep, the limit.")
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def coerce(key: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or an error that names `key`."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    options = typing.get_args(hint) if is_union else (hint,)
    if type(None) in options and (value is None or (isinstance(value, str) and value.lower() in _NOTHING)):
        return None
    # Text fits anything that takes `str`, so that comes last. Next to an enum it only stands for the enum's values.
    if any(isinstance(option, type) and issubclass(option, Enum) for option in options):
        options = tuple(option for option in options if option is not str)
    for option in sorted(options, key=lambda option: option is str):
        try:
            return _convert(value, option)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            continue
    wanted = " or ".join(_describe(option) for option in options if option is not type(None))
    raise UserError(f"{key}={value} is not valid: it takes {wanted}.")


def _convert(value: Any, kind: Any) -> Any:
    origin = typing.get_origin(kind) or kind
    if kind is Any:
        return guess(value)
    if choices := _choices(kind):
        return {str(choice).lower(): choice for choice in choices}[str(getattr(value, "value", value)).lower()]
    if kind is bool:
        return _TRUTH[str(value).lower()]
    if kind in (int, float) and not isinstance(value, bool):
        number = float(value)
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            raise ValueError(value)
        return int(number) if number.is_integer() and (kind is int or str(value).isdigit()) else number
    if kind is str and isinstance(value, str | int | Path | date):
        return str(value)
    if origin in (list, tuple, Sequence):
        if isinstance(value, str):
            value = _split_list(value)
        return tuple(value) if origin is tuple else list(value)
    if origin in (dict, Mapping):
        return dict(json.loads(value) if isinstance(value, str) else value)
    raise TypeError(kind)


def _split_list(text: str) -> list[str]:
    parsed = guess(text)
    return parsed if isinstance(parsed, list) else [item.strip() for item in text.split(",") if item.strip()]


def guess(value: Any) -> Any:
    """Text as the JSON value that it spells, for a field with no declared type."""
    if isinstance(value, list):
        return [guess(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        return json.loads({"True": "true", "False": "false", "None": "null", "none": "null"}.get(value, value))
    except (ValueError, RecursionError):
        return value


def _choices(kind: Any) -> list[Any]:
    if typing.get_origin(kind) is Literal:
        return list(typing.get_args(kind))
    return [member.value for member in kind] if isinstance(kind, type) and issubclass(kind, Enum) else []


def _describe(kind: Any) -> str:
    if choices := _choices(kind):
        return "one of " + ", ".join(map(str, choices[:12])) + (", …" if len(choices) > 12 else "")
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a JSON object"}
    return names.get(typing.get_origin(kind) or kind, "a comma-separated list")
