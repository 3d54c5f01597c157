"""What users' programs may rely on. A name may be added to `public_names.json`, and never taken out."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import hfrecipes
from hfrecipes import constraints, models, objectives
from hfrecipes.recipe.catalog import bundled_names, find_recipe, load_recipe
from hfrecipes.recipe.settings import settings_of


def public_names(cli, metrics):
    names = {module.__name__: sorted(module.__all__) for module in (hfrecipes, constraints, models, objectives)}
    names["run()"] = list(inspect.signature(hfrecipes.run).parameters)
    names["Run"] = [name for name in vars(hfrecipes.Run) if not name.startswith("_")]
    for part in (hfrecipes.Recipe, hfrecipes.Lora, hfrecipes.Pruning, hfrecipes.Teacher):
        names[part.__name__] = [field.name for field in dataclasses.fields(part)]
    for command in re.findall(r"^    (\w+)", cli("--help").out, re.MULTILINE):
        names[f"hfrecipes {command}"] = sorted(
            set(re.findall(r"^  (--[\w-]+)", cli(command, "--help").out, re.MULTILINE))
        )
    names["recipes"] = bundled_names()
    settings = (settings_of(load_recipe(find_recipe(name)).recipe) for name in bundled_names())
    names["settings"] = sorted({key for each in settings for key in each if "." in key})
    sections = metrics | {"stages": metrics["stages"][0]}
    return names | {f"metrics.json {name}": list(section) for name, section in sections.items() if name != "advice"}


@pytest.fixture(scope="module")
def fresh_run(tiny_model, tmp_path_factory):
    settings = {"max_steps": 1, "data.limit": 8, "data.eval_limit": 2, "objective.generation.max_new_tokens": 2}
    return hfrecipes.run(
        "causal_lm", model=tiny_model("gpt2"), output=tmp_path_factory.mktemp("fresh") / "run", **settings
    )


def test_the_public_names_are_those_on_the_list(cli, fresh_run):
    listed = json.loads(Path(__file__).with_name("public_names.json").read_text())
    assert public_names(cli, fresh_run.metrics) == listed


def test_a_fresh_run_has_the_files_sections_and_attributes_that_the_manual_shows(fresh_run):
    manual = (Path(__file__).parents[1] / "docs" / "commands.md").read_text(encoding="utf-8")
    listing = manual.partition("runs/keywords2text/\n")[2].partition("```")[0]
    files = set(re.findall(r"\w+\.(?:jsonl|json|py|html)\b", listing)) - {"training_values.json"}  # Only some have it.
    assert len(files) > 10 and files <= {path.name for path in fresh_run.path.iterdir()}
    always, optional = re.search(r"metrics.json +(.*), and where they apply (.*?)\n  \w", listing, re.DOTALL).groups()
    assert set(always.split(", ")) <= fresh_run.metrics.keys() <= set(re.findall(r"\w+", f"{always} {optional}"))
    attributes = re.findall(r"`(\w+)`", re.search(r"`Run` has (.*?)\.", manual, re.DOTALL)[1])
    assert attributes and all(hasattr(fresh_run, name) for name in attributes)
    assert set(re.findall(r"\beach\.(\w+)", manual)) <= vars(fresh_run.generate("The")[0]).keys()


def test_a_recipe_fits_on_one_screen():
    assert max(len(find_recipe(name).read_text().splitlines()) for name in bundled_names()) <= 40


def test_a_shell_gets_its_completion(cli):
    assert "--eval-data" in cli("--completion", "bash").out
