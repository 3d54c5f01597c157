"""Resolves what a command was asked for, a run or a recipe, to a recipe with its settings and its model."""

import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from hfrecipes.data.records import READING_VERSION, Reading
from hfrecipes.errors import UserError
from hfrecipes.invocation import quoted
from hfrecipes.modeling.hardware import best_device
from hfrecipes.modeling.opening import open_model
from hfrecipes.modeling.spec import ModelSpec
from hfrecipes.recipe.catalog import RecipeFile, bundled_folder, find_recipe, load_recipe
from hfrecipes.recipe.settings import Settings, apply_settings, coerce, flatten, read_config
from hfrecipes.recipe.source import as_file
from hfrecipes.recipe.spec import Lora, Pretrained, Recipe, Scratch
from hfrecipes.report.push import check_can_push
from hfrecipes.runs.exports import Export, find_export
from hfrecipes.runs.folder import RunFolder, RunRecord
from hfrecipes.runs.writing import to_json
from hfrecipes.train.arguments import TRAINING_TYPES, refuse_owned

logger = logging.getLogger("hfrecipes")

RecipeSource = str | os.PathLike[str] | Recipe

# These follow the training data, so a run keeps them.
_FITTED = ("objective.generation.", "objective.constraint.usual_tokens")
# How the training file was saved says nothing about the next file.
_ABOUT_ONE_FILE = ("data.encoding", "data.separator", "data.sheet", "data.quoted", "data.cut_at")
_FLAG_SETTINGS = {
    "model": "model.name",
    "teacher": "teacher.name",
    "labels": "data.labels",
    "unlabelled": "data.unlabelled",
}

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class ResolvedRecipe:
    file: RecipeFile
    recipe: Recipe
    """With the settings applied."""
    settings: Settings
    """What the user set for this command."""
    folder: RunFolder | None = None
    reading: int = READING_VERSION
    base: Pretrained | Scratch | None = None
    """The model that a run starts from, where the recipe now has another in its place."""
    export: Export | None = None
    """What to generate with, in place of the run's `model/`."""
    encodings: Mapping[Path, str] = dataclasses.field(default_factory=dict)
    """What a resumed run took these files for when it started."""

    @property
    def read_as(self) -> Reading:
        return Reading(self.reading, encodings=self.encodings, answer_columns=self.recipe.objective.answer_columns)

    @property
    def seed(self) -> int:
        return int(self.recipe.training.get("seed", 42))

    @property
    def device(self) -> torch.device:
        return best_device(bool(self.recipe.training.get("use_cpu")))

    @property
    def trusts_code(self) -> bool:
        """Only this command can allow a model's code to run, and no run's stored settings can."""
        return bool(coerce("model.trust_remote_code", self.settings.get("model.trust_remote_code", False), bool))

    def with_settings(self, settings: Settings) -> "ResolvedRecipe":
        recipe = apply_settings(self.recipe, settings, TRAINING_TYPES)
        return dataclasses.replace(self, recipe=recipe, settings=self.settings | settings)

    def with_model(self, name: str | os.PathLike[str]) -> "ResolvedRecipe":
        """Another model under the same recipe. A run's export already has its tokenizer and new tokens."""
        own = self.recipe.model if isinstance(self.recipe.model, Pretrained) else Pretrained("")
        keeps_revision = str(name) == own.name or "model.revision" in self.settings
        model = dataclasses.replace(own, name=str(name), revision=own.revision if keeps_revision else None)
        if self.folder:
            model = dataclasses.replace(model, tokenizer=None, new_tokens=(), trust_remote_code=self.trusts_code)
        recipe = dataclasses.replace(self.recipe, model=model)
        return dataclasses.replace(self, recipe=recipe, base=self.base or self.recipe.model)

    def with_export(self, name: str | os.PathLike[str]) -> "ResolvedRecipe":
        if not self.folder:
            raise UserError("--engine names an export of a run. Give that run's folder, and no recipe.")
        for key in (key for key in self.settings if key.startswith("objective.generation.")):
            raise UserError(f"An export has its own {key}. Use --set {key.rpartition('.')[2]}=VALUE.")
        return dataclasses.replace(self, export=find_export(self.folder, Path(name)))

    def open_base(self) -> ModelSpec:
        model = self.base or self.recipe.model
        if self.folder and isinstance(model, Pretrained):
            model = dataclasses.replace(model, trust_remote_code=self.trusts_code)
        return open_model(model)

    def pinned(self, record: RunRecord) -> "ResolvedRecipe":
        """With the folders, the commit of the base and the template's date that the run had when it started."""
        parts = {
            name: _anchored(part, name, record, self.settings)
            for name in ("model", "objective", "teacher")
            if (part := getattr(self.recipe, name))
        }
        if self.recipe.pruning and not self.recipe.pruning.speedup:  # A record without the setting had no dense model.
            from_dense = record.settings.get("pruning.from_dense", False)
            parts["pruning"] = dataclasses.replace(self.recipe.pruning, from_dense=from_dense)
        others = {"mix": record.mix_data, "unlabelled": record.unlabelled_data}
        locations: Settings = {name: source.location for name, source in others.items() if source}
        parts["data"] = dataclasses.replace(self.recipe.data, **locations)
        self = dataclasses.replace(self, recipe=dataclasses.replace(self.recipe, **parts))
        model = self.recipe.model
        if not isinstance(model, Pretrained):
            return self
        revision = record.settings.get("model.revision") or model.revision
        day = model.template_date or record.settings.get("model.template_date") or record.started[:10]
        model = dataclasses.replace(model, revision=revision, template_date=day)
        return dataclasses.replace(self, recipe=dataclasses.replace(self.recipe, model=model))


def _anchored(part: Any, prefix: str, record: RunRecord, settings: Settings) -> Any:
    """A model that the run named by a relative path is where it was then, unless it is gone from there."""
    changes = {}
    for name in (each.name for each in dataclasses.fields(part) if each.type in (str, str | None)):
        value, key = getattr(part, name), f"{prefix}.{name}"
        if value and key != "teacher.model" and settings.get(key, value) == record.overrides.get(key, value):
            folder = Path(record.working_folder or ".", value)
            files = (folder / each for each in ("config.json", "run.json", "tokenizer_config.json"))
            if any(map(os.path.isfile, files)) and folder.resolve() != Path(value).resolve():
                changes[name] = str(folder.resolve())
    return dataclasses.replace(part, **changes) if changes else part


def open_recipe(source: RecipeSource) -> RecipeFile:
    return as_file(source) if isinstance(source, Recipe) else load_recipe(find_recipe(Path(source)))


def configured(file: RecipeFile, settings: Settings) -> Recipe:
    refuse_owned({**file.recipe.training, **settings})
    return apply_settings(file.recipe, settings, TRAINING_TYPES)


def stored_recipe(folder: RunFolder) -> RecipeFile:
    record = folder.read_record()
    if not folder.recipe.is_file():
        raise UserError(f"{folder.recipe} is missing. Put the recipe {record.recipe} back under that name.")
    return load_recipe(folder.recipe, record.recipe, Path(record.recipe_folder))


def resolve(target: RecipeSource, settings: Settings, model: str | None = None) -> ResolvedRecipe:
    """A run stands for its own recipe, settings and tuned model."""
    if isinstance(target, Recipe) or not RunFolder(Path(target)).exists():
        file = open_recipe(target)
        resolved = ResolvedRecipe(file, configured(file, settings), settings)
        return resolved.with_model(model) if model else resolved
    folder = RunFolder(Path(target))
    record, file = folder.read_record(), stored_recipe(folder)
    fitted = {key: value for key, value in record.settings.items() if key.startswith(_FITTED)}
    stored = {key: value for key, value in record.overrides.items() if key not in _ABOUT_ONE_FILE}
    resolved = ResolvedRecipe(file, configured(file, stored | fitted | settings), settings, folder)
    if "model.revision" not in settings:
        resolved = resolved.pinned(record)
    return resolved.with_model(model or folder.finished_model())


def check_window(resolved: ResolvedRecipe, spec: ModelSpec) -> None:
    """A preset's window shrinks to fit the model, but one that the user asked for is honoured or refused."""
    wanted = resolved.recipe.objective.max_length
    if wanted and spec.positions and wanted > spec.positions:
        if "objective.max_length" in resolved.settings:
            raise UserError(
                f"objective.max_length={wanted} is more than {spec.name} takes. Use at most {spec.positions}."
            )
        logger.info(f"{spec.name} takes {spec.positions} tokens, so that is the window.")


@dataclass(frozen=True)
class RunRequest:
    file: RecipeFile
    settings: Settings
    data: Any = None
    eval_data: Any = None
    test_data: Any = None
    output: PathLike | None = None
    callbacks: Sequence[TrainerCallback] = ()
    earlier: RunRecord | None = None
    """That of the run which is resumed."""

    def command(self, changes: Settings | None = None) -> str:
        """The words after `hfrecipes` that ask for the same run, but for `changes`."""
        bundled = self.file.folder == bundled_folder().resolve()
        words = ["run", self.file.name if bundled else f"{self.file.name}.py"]
        settings = self.settings | (changes or {})
        flags = {"data": self.data, "eval-data": self.eval_data, "test-data": self.test_data}
        for flag, key in _FLAG_SETTINGS.items():
            if isinstance(settings.get(key), str | os.PathLike):
                flags[flag] = settings.pop(key)
        for flag, value in flags.items():
            if value is not None:
                words += [f"--{flag}", os.fspath(value) if isinstance(value, str | os.PathLike) else "ROWS_FROM_PYTHON"]
        words += [f"{key}={value if isinstance(value, str) else to_json(value)}" for key, value in settings.items()]
        return " ".join(map(quoted, words))

    def resolved(self) -> ResolvedRecipe:
        reading = self.earlier.reading if self.earlier else READING_VERSION
        resolved = ResolvedRecipe(self.file, configured(self.file, self.settings), self.settings, reading=reading)
        return resolved.pinned(self.earlier) if self.earlier else resolved


def gather_request(recipe: RecipeSource, settings: Mapping[str, Any], **flags: Any) -> RunRequest:
    """`flags` are any of the options of `hfrecipes.run`."""
    if flags.get("public") and not flags.get("push"):
        raise UserError("--public is about the repository that --push REPO makes. Add that, or leave it out.")
    if flags.get("push"):
        check_can_push(flags["push"])
    file, config = open_recipe(recipe), flags.get("config")
    in_file, given = read_config(Path(config)) if config else ({}, {})
    if "model.trust_remote_code" in given:
        raise UserError(f"{config} cannot allow a model's own code to run. Only --trust-remote-code can.")
    given |= flatten(settings)
    for flag, key in _FLAG_SETTINGS.items():
        value = flags.get(flag)
        if isinstance(value, Mapping):  # The settings of a model, or labels with their descriptions.
            given |= flatten({key.removesuffix(".name"): value})
        elif value is not None:
            given[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    if flags.get("trust_remote_code"):
        given["model.trust_remote_code"] = True
    if flags.get("qlora"):
        given["lora.quantized"] = True
    if (lora := flags.get("lora")) or flags.get("qlora"):
        given |= flatten({"lora": lora}) if isinstance(lora, Mapping) else {}
        given.setdefault("lora.r", (file.recipe.lora or Lora()).r)
    names = ("data", "eval_data", "test_data", "output")
    places: Settings = {name: in_file.get(name) if flags.get(name) is None else flags[name] for name in names}
    return RunRequest(file, given, **places, callbacks=flags.get("callbacks", ()))
