"""Gathers what `run` and `check` were asked for, from their arguments and the YAML file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfrecipes.api.subject import RecipeSource, Subject, configured, open_recipe
from hfrecipes.errors import UserError
from hfrecipes.hub.push import check_can_push
from hfrecipes.recipe.catalog import RecipeFile
from hfrecipes.recipe.spec import Lora
from hfrecipes.recipe.values import Settings, flatten, read_config

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class RunRequest:
    file: RecipeFile
    settings: Settings
    data: Any
    eval_data: Any
    test_data: Any
    output: PathLike | None

    def subject(self) -> Subject:
        return Subject(self.file, configured(self.file, self.settings), self.settings)


def gather_request(
    recipe: RecipeSource,
    settings: Mapping[str, Any],
    *,
    model: PathLike | Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    lora: bool | Mapping[str, Any] = False,
    push: str | None = None,
    public: bool = False,
    **places: Any,
) -> RunRequest:
    """`places` are `data`, `eval_data`, `test_data` and `output`."""
    if public and not push:
        raise UserError("--public is about the repository that --push REPO makes. Add that, or leave it out.")
    if push:
        check_can_push(push)
    file = open_recipe(recipe)
    in_file, given = read_config(Path(config)) if config else ({}, {})
    given |= flatten(settings)
    if model is not None:
        given |= flatten({"model": model}) if isinstance(model, Mapping) else {"model.name": str(model)}
    if lora:
        given |= flatten({"lora": lora}) if isinstance(lora, Mapping) else {}
        given.setdefault("lora.r", (file.recipe.lora or Lora()).r)
    names = ("data", "eval_data", "test_data", "output")
    return RunRequest(file, given, *(in_file.get(name) if places.get(name) is None else places[name] for name in names))
