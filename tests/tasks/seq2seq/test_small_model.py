"""When the rows choose a small T5, and what is said of an input that its vocabulary lacks."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import hfrecipes
from hfrecipes import UserError
from hfrecipes.recipe.catalog import find_recipe, load_recipe
from hfrecipes.recipe.spec import Teacher
from hfrecipes.tasks.extract import task as extract
from tests import tiny
from tests.tasks.helpers import plan_for

T5 = "google/flan-t5-small"
FILES = ("tokenizer.json", "tokenizer_config.json")
TEXT2TEXT, EXTRACT = (load_recipe(find_recipe(name)).recipe for name in ("text2text", "extract"))


def pairs(source="the dog is in the park", target="it is a dog", count=200):
    return [{"source": f"{source} {number}", "target": target} for number in range(count)]


def model_for(recipe, rows):
    suggestion = recipe.objective.data_defaults(recipe, rows, None)
    return suggestion and suggestion.settings.get("model.name")


@pytest.mark.parametrize(
    ("rows", "model"),
    [
        (pairs(), T5),
        (pairs(source="Dear all,\n\nit is at the café."), T5),
        (pairs(source="dog, ball", target="The dog has a ball."), T5),
        (pairs(target="one line\nand another"), None),
        (pairs(target='{"it": "is a dog"}'), None),
        (pairs(target="it is in C:\\dogs"), None),
        (pairs(source="it is for Peña"), None),
        (pairs(source="the dog " * 200), None),
        (pairs(source="triggering", target="T R IH1 G ER0 IH0 NG"), None),
        (pairs(source="Hund sitzt im Park", target="ein Hund"), None),
        (pairs() + pairs(target="it is a 🐕", count=2), T5),
        (pairs() + pairs(target="it is a 🐕", count=3), None),
        (pairs() + pairs(source="it is a 🐕", count=10), T5),
        (pairs(count=5000) + pairs(target="it is a 🐕", count=60), None),
    ],
)
def test_short_english_rows_that_it_can_spell_choose_it(rows, model):
    assert model_for(TEXT2TEXT, rows) == model


def test_many_such_rows_choose_it_as_the_writer_of_fields(monkeypatch):
    monkeypatch.setattr(extract, "MANY_ROWS", 10)
    rows = [{"text": "it is for the two of us", "fields": {"people": 2}}] * 10
    assert model_for(EXTRACT, rows) == T5
    assert model_for(EXTRACT, rows[:9]) is None
    assert model_for(EXTRACT, [row | {"text": "it is for Peña"} for row in rows]) is None
    assert model_for(replace(EXTRACT, teacher=Teacher("a/model")), rows) is None


def test_a_teacher_that_shares_its_tokens_and_a_wide_window_keep_the_recipes_model():
    assert model_for(replace(TEXT2TEXT, teacher=Teacher("a/model")), pairs()) is None
    assert model_for(replace(TEXT2TEXT, objective=replace(TEXT2TEXT.objective, max_length=1024)), pairs()) is None


def test_a_run_takes_it_at_its_own_rate_unless_the_user_says_otherwise(tiny_model):
    small = {"objective.small_model": str(tiny_model("t5"))}
    recipe = plan_for("text2text", pairs(), **small).recipe
    assert recipe.model.name == str(tiny_model("t5"))
    assert (recipe.training["learning_rate"], recipe.training["num_train_epochs"]) == (1e-3, 15)
    training = plan_for("text2text", pairs(), learning_rate=1e-4, num_train_epochs=1, **small).recipe.training
    assert (training["learning_rate"], training["num_train_epochs"]) == (1e-4, 1)
    with pytest.raises(UserError, match="a guarantee keeps the recipe's model"):
        plan_for("keywords2text", [{"keywords": ["dog"], "text": "A dog."}] * 4, **small)


@pytest.fixture(scope="module")
def without_accents(tmp_path_factory):
    """A T5 whose vocabulary lacks the first byte of é and ñ."""
    folder = Path(tiny.save_model("t5", tmp_path_factory.mktemp("t5")))
    tokenizer, config = (json.loads((folder / name).read_bytes()) for name in FILES)
    tokenizer["model"]["vocab"]["<a>"] = tokenizer["model"]["vocab"].pop("Ã")
    tokenizer["model"]["unk_token"] = config["unk_token"] = "<mask>"
    for name, content in zip(FILES, (tokenizer, config), strict=True):
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(
    ("recipe", "row"),
    [("text2text", {"source": "I am Ann", "target": "Ann"}), ("extract", {"text": "I am Ann", "fields": {"a": "Ann"}})],
)
def test_an_answer_to_an_input_that_the_model_cannot_read_is_unsure(recipe, row, without_accents, tmp_path):
    settings = {"num_train_epochs": 40, "learning_rate": 1e-2, "bf16": False, "objective.metrics": []}
    run = hfrecipes.run(recipe, [row], eval_data=[row], model=without_accents, output=tmp_path / "run", **settings)
    plain, accented = run.generate(["I am Ann", "I am José Peña"])
    assert (plain.status, plain.note) == ("ok", "")
    assert accented.status == "unsure"
    assert accented.note.endswith("the model cannot read all of José, Peña")
