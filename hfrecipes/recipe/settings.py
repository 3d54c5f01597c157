"""Applies dotted settings to a recipe."""

import dataclasses
import difflib
import typing
from collections.abc import Mapping
from typing import Any

from hfrecipes.errors import UserError
from hfrecipes.recipe.spec import Lora, Pretrained, Pruning, Recipe, Teacher, name_of
from hfrecipes.recipe.values import Settings, coerce, flatten, guess

_OPTIONAL: dict[str, Any] = {"lora": Lora(), "pruning": Pruning(), "teacher": Teacher()}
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
