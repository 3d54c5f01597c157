"""Finds, describes and loads recipe files."""

import ast
import difflib
import json
import logging
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from types import ModuleType
from typing import Any

from hfrecipes.data.spec import Data
from hfrecipes.errors import UserError
from hfrecipes.recipe.spec import Recipe
from hfrecipes.runs.writing import write_atomically

logger = logging.getLogger("hfrecipes")

_PUBLIC = ("hfrecipes", "hfrecipes.objectives", "hfrecipes.constraints", "hfrecipes.models")

# Listed first, in this order. The others are for research, and follow by name.
EVERYDAY = (
    "keywords2text",
    "table2text",
    "text2text",
    "chat",
    "prefer",
    "causal_lm",
    "wiki_ppl",
    "poetry",
    "classify",
    "extract",
    "tag",
    "embed",
    "mlm",
    "prune",
)


@dataclass(frozen=True)
class RecipeFile:
    """A recipe and the code that it came from."""

    name: str
    source: str
    recipe: Recipe
    folder: Path
    """Where its sample is looked for before the bundled ones."""


@dataclass(frozen=True)
class Summary:
    name: str
    purpose: str
    columns: tuple[str, ...]
    optional: tuple[str, ...]


def bundled_folder() -> Path:
    return Path(str(files("hfrecipes.recipes")))


def bundled_names() -> list[str]:
    names = {path.stem for path in bundled_folder().glob("[!_]*.py")}
    return [*EVERYDAY, *sorted(names - set(EVERYDAY))]


def find_recipe(name: str | Path) -> Path:
    """The file behind a bundled name or a path."""
    path, names = Path(name).expanduser(), bundled_names()
    if str(name) in names:
        return bundled_folder() / f"{name}.py"
    if path.suffix == ".py" and path.is_file():
        return path
    if path.parent == Path("recipes") and path.stem in names:
        logger.info(f"There is no {path} here, so the bundled recipe {path.stem} is used.")
        return bundled_folder() / f"{path.stem}.py"
    nearest = difflib.get_close_matches(path.stem, names, n=1)
    problem = f"There is no recipe file {path}." if path.suffix == ".py" else f"There is no recipe or run '{name}'."
    raise UserError(
        f"{problem} " + (f"Did you mean {nearest[0]}?" if nearest else "`hfrecipes list` shows the recipes.")
    )


def describe(name: str) -> Summary:
    """Read a bundled recipe's purpose and columns without running it, which would import torch."""
    purpose = ast.get_docstring(ast.parse(find_recipe(name).read_bytes())) or ""
    data = written_data(name)
    assert data is not None
    return Summary(name, purpose.partition("\n")[0], tuple(data.columns), data.optional)


def written_data(name: str) -> Data | None:
    """The `Data` of a file that ends in `RECIPE = Recipe(data=Data(…), …)`, where it holds only plain values."""
    with suppress(Exception):  # Running the file tells what is wrong with it, if anything.
        last: Any = ast.parse(find_recipe(name).read_bytes()).body[-1]
        [call] = [keyword.value for keyword in last.value.keywords if keyword.arg == "data"]
        names = {kind.__name__: kind for kind in (Data, str, list, dict, object)}
        return eval(compile(ast.Expression(call), name, "eval"), {"__builtins__": names})
    return None


def copy_recipe(name: str, destination: Path | None) -> Path:
    source = find_recipe(name)
    destination = destination or Path(f"my_{source.name}")
    if destination.is_dir():
        destination /= source.name
    if destination.suffix != ".py":
        raise UserError(f"A recipe is a Python file: name it {destination.with_suffix('.py')}.")
    if destination.exists():
        raise UserError(f"{destination} already exists. Give another name: hfrecipes copy {name} FILE.py")
    destination.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(destination, source.read_bytes())
    return destination


def load_recipe(path: Path, name: str | None = None, folder: Path | None = None) -> RecipeFile:
    """Run a recipe file, which may import the modules beside it, or those in `folder`."""
    try:
        source = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8. Save it as UTF-8.") from error
    folder = folder or path.resolve().parent
    sys.path.append(str(folder))
    try:
        return RecipeFile(name or path.stem, source, execute(source, str(path)), folder)
    finally:
        sys.path.remove(str(folder))


def execute(source: str, filename: str) -> Recipe:
    module = ModuleType(f"hfrecipes_recipe_{Path(filename).stem}")
    module.__file__ = filename
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        exec(compile(_with_public_imports(source), filename, "exec"), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
        raise UserError(f"{filename}, line {line}: {kind}{error}") from error
    recipe = getattr(module, "RECIPE", None)
    if not isinstance(recipe, Recipe):
        raise UserError(f"{filename} does not set RECIPE = Recipe(...). `hfrecipes copy causal_lm` writes an example.")
    return recipe


def public_package(name: str) -> str | None:
    return next((package for package in _PUBLIC if name in import_module(package).__all__), None)


def _with_public_imports(source: str) -> str:
    """A recipe that a release wrote out from Python may name the module that a class was in then."""

    def public(match: re.Match[str]) -> str:
        return f"from {public_package(match[2]) or match[1]} import {match[2]}"

    return re.sub(r"^from (hfrecipes\.\w+\.[\w.]+) import (\w+)$", public, source, flags=re.MULTILINE)


def bundled_rows(name: str) -> list[dict[str, Any]]:
    lines = (bundled_folder() / "samples" / name).read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))


def is_sample(data: object) -> bool:
    """Whether `--data` names the recipe's sample, or another bundled one as `sample:NAME`."""
    return isinstance(data, str) and data.partition(":")[0] == "sample"


def find_sample(file: RecipeFile, data: str = "sample") -> Path:
    if name := data.partition(":")[2]:
        bundled = {path.stem: path for path in sorted((bundled_folder() / "samples").glob("*.jsonl"))}
        if name not in bundled:
            raise UserError(f"There is no sample {name}. The samples are: {', '.join(bundled)}.")
        return bundled[name]
    sample = file.recipe.data.sample
    if sample is None:
        raise UserError(f"The recipe {file.name} has no sample. Give it data with --data FILE.")
    for path in (file.folder / sample, bundled_folder() / "samples" / sample):
        if path.exists():
            return path
    raise UserError(f"The sample {sample} is neither beside the recipe nor bundled. Give data with --data FILE.")
