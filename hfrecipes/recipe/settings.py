"""Reads settings from `key=value` words and YAML, and applies them to a recipe."""

import dataclasses
import difflib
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
from hfrecipes.recipe.spec import Lora, Pretrained, Pruning, Recipe, RejectionSampling, Teacher, name_of

Settings = dict[str, Any]
"""Dotted keys and their values."""

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_FLAG_KEYS = {"data": "data", "data.file": "data", "data.eval_file": "eval_data", "data.test_file": "test_data"}
_MAY_BE_FILES = ("data.labels", "data.unlabelled")
_NOTHING = ("none", "null", "~")

_OPTIONAL: dict[str, Any] = {
    "lora": Lora(),
    "pruning": Pruning(),
    "teacher": Teacher(),
    "rejection_sampling": RejectionSampling(),
}
PARTS = ("model", "data", "objective", *_OPTIONAL)
_TAKE_FUNCTIONS = ("objective.metrics", "objective.checker", "objective.loss")

# Names that users know from elsewhere, and what to type here.
_ELSEWHERE = {
    "evaluation_strategy": "eval_strategy",
    "warmup_ratio": "warmup_steps, where a value below 1 is a ratio",
    "group_by_length": "train_sampling_strategy=group_by_length",
    "no_cuda": "use_cpu",
    "lr": "learning_rate",
    "epochs": "num_train_epochs",
    "batch_size": "per_device_train_batch_size",
    "model": "--model",
    "data": "--data",
    "lora": "--lora",
    "teacher": "--teacher",
    "overwrite_output_dir": "--output with a new folder, since a run is never overwritten",
}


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
        found = os.path.exists(path.parent / str(name)) or glob.glob(pattern, recursive=True)  # noqa: PTH110, PTH207
        return str(path.parent / str(name) if found else name)

    settings = read_yaml(path)
    flags = {flag: beside(settings.pop(key)) for key, flag in _FLAG_KEYS.items() if key in settings}
    settings |= {key: beside(settings[key]) for key in _MAY_BE_FILES if isinstance(settings.get(key), str)}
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


def apply_settings(recipe: Recipe, settings: Settings, training_types: Mapping[str, Any]) -> Recipe:
    """The recipe with `settings`. A bare key is one of `training_types`, and a key such as `lora.r` adds its part."""
    for part, default in _OPTIONAL.items():
        if any(key.startswith(f"{part}.") for key in settings):
            recipe = dataclasses.replace(recipe, **{part: getattr(recipe, part) or default})
    if "model.name" in settings and not isinstance(recipe.model, Pretrained):
        recipe = dataclasses.replace(recipe, model=Pretrained(""))
    if isinstance(recipe.model, Pretrained) and settings.get("model.name", recipe.model.name) != recipe.model.name:
        recipe = dataclasses.replace(recipe, model=dataclasses.replace(recipe.model, revision=None))
    known = [*training_types, *settings_of(dataclasses.replace(recipe, training={}, **_OPTIONAL))]
    training: dict[str, Any] = {}
    changes: dict[str, Settings] = {part: {} for part in PARTS}
    for key, value in {**recipe.training, **settings}.items():
        head, _, rest = key.partition(".")
        if head in PARTS and rest:
            changes[head][rest] = value
        elif head not in training_types or key.endswith("."):
            raise _unknown(key, known)
        elif rest:  # An entry of a dict field, such as lr_scheduler_kwargs.
            training[head] = coerce(head, _with_entry(training.get(head) or {}, rest, value), training_types[head])
        else:
            training[key] = coerce(key, value, training_types[key])
    # A column's kind is the recipe's own; `data.columns.NAME` gives the user's name for it.
    for key in [key for key in changes["data"] if key.startswith("columns.")]:
        changes["data"][key.replace("columns.", "names.", 1)] = changes["data"].pop(key)
        if key.removeprefix("columns.") not in recipe.data.columns:
            raise UserError(f"data.{key} names no column of this recipe, which has: {', '.join(recipe.data.columns)}.")
    parts = {part: _changed(getattr(recipe, part), changes[part], f"{part}.", known) for part in PARTS}
    return dataclasses.replace(recipe, training=training, **parts)


def _changed(value: Any, changes: Settings, prefix: str, known: list[str]) -> Any:
    if not changes:
        return value
    hints = typing.get_type_hints(type(value))
    names = {field.name for field in dataclasses.fields(value)}
    updates: dict[str, Any] = {}
    for key, given in changes.items():
        name, _, rest = key.partition(".")
        if name not in names or prefix + name == "data.columns":
            raise _unknown(prefix + key, known)
        current = updates.get(name, getattr(value, name))
        if prefix + key in _TAKE_FUNCTIONS:
            updates[name] = _with_functions(prefix + key, given, current)
        elif prefix + key == "data.labels":  # Text may be a path, and so is not cut at its commas.
            updates[name] = coerce(prefix + key, given, str | None) if isinstance(given, str | Path) else given
        elif not rest:
            updates[name] = coerce(prefix + key, given, hints[name])
        elif dataclasses.is_dataclass(current):
            updates[name] = _changed(current, {rest: given}, f"{prefix}{name}.", known)
        elif entry_type := _entry_type(hints[name]):
            entries = current if isinstance(current, Mapping) else {}
            updates[name] = {**entries, rest: coerce(prefix + key, given, entry_type)}
        else:
            raise _unknown(prefix + key, known)
    return dataclasses.replace(value, **updates)


def _entry_type(hint: Any) -> Any:
    """The type of a value in this mapping, or in the mapping among these alternatives. None if there is none."""
    mappings = (each for each in (hint, *typing.get_args(hint)) if typing.get_origin(each) in (dict, Mapping))
    return next((typing.get_args(each)[1] for each in mappings), None)


def _with_functions(key: str, given: Any, current: Any) -> Any:
    """A setting only names functions, since a run keeps their code in its recipe file."""
    is_list = key == "objective.metrics"
    names = coerce(key, given, list[str]) if is_list else [given]
    if not all(name is None or isinstance(name, str) for name in names):
        raise UserError(f"{key} takes names. Put a function of your own into the recipe's objective.")
    own = {name_of(each): each for each in (current if is_list else [current]) if each and not isinstance(each, str)}
    if is_list:
        return [own.get(name, name) for name in names]
    name = coerce(key, given, str | None)
    if name and name not in own:
        raise UserError(f"{key}={name} names no function of the recipe's objective. Put it there, in the recipe file.")
    return own.get(name)


def _with_entry(mapping: Any, path: str, value: Any) -> Settings:
    name, _, rest = path.partition(".")
    mapping = mapping if isinstance(mapping, Mapping) else {}
    return {**mapping, name: _with_entry(mapping.get(name, {}), rest, value) if rest else guess(value)}


def settings_of(recipe: Recipe) -> Settings:
    """Every setting of the recipe, as plain values."""
    parts = {part: dataclasses.asdict(value) for part in PARTS if (value := getattr(recipe, part)) is not None}
    objective = recipe.objective
    parts["objective"] |= {
        "metrics": [each if isinstance(each, str) else name_of(each) for each in objective.metrics],
        "checker": objective.checker and name_of(objective.checker),
        "loss": objective.loss and name_of(objective.loss),
    }
    names = parts["data"].pop("names")
    parts["data"]["columns"] = {column: names.get(column) for column in recipe.data.columns}
    flat = {**recipe.training, **flatten(parts)}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in flat.items()}


def _unknown(key: str, known: list[str]) -> UserError:
    if key in _ELSEWHERE:
        return UserError(f"There is no setting {key}. Use {_ELSEWHERE[key]}.")
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else "A bare key is a TrainingArguments field."
    return UserError(f"There is no setting {key}. {hint}")
