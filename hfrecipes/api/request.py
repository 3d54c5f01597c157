"""Gathers what `run` and `check` were asked for, from their arguments and the YAML file."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hfrecipes.api.resolving import RecipeSource, ResolvedRecipe, configured, open_recipe
from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted
from hfrecipes.recipe.catalog import RecipeFile, bundled_folder
from hfrecipes.recipe.spec import Lora
from hfrecipes.recipe.values import Settings, flatten, read_config
from hfrecipes.report.push import check_can_push
from hfrecipes.runs.writing import to_json

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class RunRequest:
    file: RecipeFile
    settings: Settings
    data: Any
    eval_data: Any
    test_data: Any
    output: PathLike | None

    def command(self, changes: Settings | None = None) -> str:
        """The words after `hfrecipes` that ask for the same run, but for `changes`."""
        bundled = self.file.folder == bundled_folder().resolve()
        words = ["run", self.file.name if bundled else f"{self.file.name}.py"]
        settings = self.settings | (changes or {})
        flags = {"data": self.data, "eval-data": self.eval_data, "test-data": self.test_data}
        flags |= {part: settings.pop(f"{part}.name", None) for part in ("model", "teacher")}
        for flag, value in flags.items():
            if value is not None:
                words += [f"--{flag}", os.fspath(value) if isinstance(value, str | os.PathLike) else "ROWS_FROM_PYTHON"]
        words += [f"{key}={value if isinstance(value, str) else to_json(value)}" for key, value in settings.items()]
        return " ".join(map(quoted, words))

    def resolved(self) -> ResolvedRecipe:
        return ResolvedRecipe(self.file, configured(self.file, self.settings), self.settings)


def gather_request(
    recipe: RecipeSource,
    settings: Mapping[str, Any],
    *,
    model: PathLike | Mapping[str, Any] | None = None,
    config: PathLike | None = None,
    lora: bool | Mapping[str, Any] = False,
    qlora: bool = False,
    teacher: PathLike | Mapping[str, Any] | None = None,
    trust_remote_code: bool = False,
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
    if "model.trust_remote_code" in given:
        raise UserError(f"{config} cannot allow a model's own code to run. Only --trust-remote-code can.")
    given |= flatten(settings)
    for part, value in {"model": model, "teacher": teacher}.items():
        if value is not None:
            given |= flatten({part: value}) if isinstance(value, Mapping) else {f"{part}.name": str(value)}
    if trust_remote_code:
        given["model.trust_remote_code"] = True
    if qlora:
        given["lora.quantized"] = True
    if lora or qlora:
        given |= flatten({"lora": lora}) if isinstance(lora, Mapping) else {}
        given.setdefault("lora.r", (file.recipe.lora or Lora()).r)
    names = ("data", "eval_data", "test_data", "output")
    return RunRequest(file, given, *(in_file.get(name) if places.get(name) is None else places[name] for name in names))
