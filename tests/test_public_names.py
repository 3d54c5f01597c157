"""What users' programs may rely on. A name may be added to `public_names.json`, and never taken out."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import hfrecipes
from hfrecipes import constraints, models, objectives
from hfrecipes.cli.commands import COMMANDS
from hfrecipes.recipe.catalog import bundled_names, find_recipe, load_recipe
from hfrecipes.recipe.settings import settings_of


def public_names(cli, metrics):
    names = {module.__name__: sorted(module.__all__) for module in (hfrecipes, constraints, models, objectives)}
    names["run()"] = list(inspect.signature(hfrecipes.run).parameters)
    names["Run"] = [name for name in vars(hfrecipes.Run) if not name.startswith("_")]
    for part in (hfrecipes.Recipe, hfrecipes.Lora, hfrecipes.Pruning, hfrecipes.Teacher):
        names[part.__name__] = [field.name for field in dataclasses.fields(part)]
    for command in COMMANDS:
        names[f"hfrecipes {command}"] = sorted(
            set(re.findall(r"^  (--[\w-]+)", cli(command, "--help").out, re.MULTILINE))
        )
    names["recipes"] = bundled_names()
    settings = (settings_of(load_recipe(find_recipe(name)).recipe) for name in bundled_names())
    names["settings"] = sorted({key for each in settings for key in each if "." in key})
    return names | {f"metrics.json {name}": list(section) for name, section in metrics.items() if name != "advice"}


def test_the_public_names_are_those_on_the_list(cli, tiny_model):
    settings = {"max_steps": 1, "data.limit": 8, "data.eval_limit": 2, "objective.generation.max_new_tokens": 2}
    metrics = hfrecipes.run("causal_lm", model=tiny_model("gpt2"), **settings).metrics
    assert public_names(cli, metrics) == json.loads(Path(__file__).with_name("public_names.json").read_text())


def test_a_recipe_fits_on_one_screen():
    assert max(len(find_recipe(name).read_text().splitlines()) for name in bundled_names()) <= 40


def test_a_shell_gets_its_completion(cli):
    assert "--eval-data" in cli("--completion", "bash").out
