"""Made-up words are planted in every column and in the file's name. Only labels and plain choices may ship."""

import json
import logging
import shutil
from pathlib import Path

import pytest

import hfrecipes
from hfrecipes import UserError
from hfrecipes.export.catalog import FORMATS
from hfrecipes.language.lexicon import is_ordinary_phrase
from hfrecipes.modeling.opening import open_model
from hfrecipes.recipe.catalog import bundled_names, find_recipe, find_sample, load_recipe
from tests import tiny
from tests.shared_runs import needs_llama_cpp

STORED = Path(__file__).parents[1] / "fixtures" / "training_values"
PLANTED = ("zorblat", "quuxfile", "5550199")
LABEL = "xylolabel"
FAMILIES = dict.fromkeys(["causal_lm", "wiki_ppl", "poetry", "chat", "prefer", "text2text", "extract"], "llama")
FAMILIES |= dict.fromkeys(["mlm", "classify", "prune", "coherence", "next_sentence", "tag", "embed"], "bert")
FAMILIES |= dict.fromkeys(["keywords2text", "table2text"], "t5")
FAMILIES |= dict.fromkeys(["pretrain_gpt", "songnet", "keywords2text_reformer", "electra"])
QUICK = {"max_steps": 1, "per_device_train_batch_size": 2, "disable_tqdm": True}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """It never ships, and its plots take long."""
    for module in ("lifecycle", "exporting"):
        monkeypatch.setattr(f"hfrecipes.api.{module}.write_report", lambda folder: None)


def planted(value, name=""):
    """At a text's end, so that its spans keep their places."""
    if isinstance(value, dict):
        return {key: planted(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [planted(each, name) for each in value]
    if not isinstance(value, str) or name == "role":
        return value
    if name == "label":
        return value + LABEL
    return f"{value} Zorblat 5550199" if value.isascii() or name == "tune" else f"Zorblat{value}"


def leaks(files):
    return [(name, word) for name, content in files.items() for word in PLANTED if word.encode() in content.lower()]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("way", ["push", "export"])
@pytest.mark.parametrize("recipe", bundled_names())
@pytest.mark.slow_except("push", "^classify")
def test_no_recipe_ships_a_cell_or_a_files_name(recipe, way, tiny_model, hub, tmp_path, caplog):
    file = load_recipe(find_recipe(recipe))
    rows = [
        row
        for row in tiny.sample_rows(find_sample(file, "").name)
        if all(row.get(name, 1) for name in file.recipe.data.columns)
    ]
    rows = [planted(row) for row in sorted(rows, key=lambda row: len(str(row)))[:8]]
    if recipe == "table2text":
        rows = tiny.sample_rows(STORED / "quuxfile_letters.jsonl")
    if recipe == "extract":
        rows = tiny.sample_rows(STORED / "quuxfile_orders.jsonl")
    data, scored = (tiny.write_rows(tmp_path / f"quuxfile{len(each)}.jsonl", each) for each in (rows, rows[:2]))
    model = tiny_model(FAMILIES[recipe]) if FAMILIES[recipe] else {"width": 16, "depth": 1, "heads": 2}
    settings = dict(QUICK)
    if hasattr(file.recipe.objective, "generation"):  # What a random model writes is not worth the wait.
        settings |= {"objective.generation.max_new_tokens": 2, "objective.metrics": []}
    if recipe in ("keywords2text", "poetry", "table2text", "songnet"):
        settings["objective.constrained"] = False
    run = hfrecipes.run(recipe, data, eval_data=scored, model=model, output=tmp_path / "run", **settings)
    spec = open_model(hfrecipes.Pretrained(str(run.path / "model")))
    for name, each in FORMATS.items() if way == "export" else ():
        if not each.unfit(spec) and (name != "gguf" or shutil.which("llama-server")):
            run.push("me/model", export=run.export(name).name)
            assert leaks(files_in(run.path / "exports")) == leaks(hub.files) == []
    with caplog.at_level(logging.INFO, "hfrecipes"):
        run.push("me/model")
    assert leaks(files_in(run.path)) and "config.json" in hub.files
    assert leaks(hub.files) == leaks(files_in(run.path / "model")) == []
    for label in json.loads(hub.files["config.json"]).get("id2label", {}).values():
        assert LABEL not in label or label in caplog.text.partition("goes with the weights")[2]


@pytest.fixture
def stored(tmp_path):
    """Runs that e91596c made of the files beside them."""
    return shutil.copytree(STORED, tmp_path / "stored")


def stored_outputs(stored, name):
    expected = json.loads((stored / "outputs.json").read_text())[name]
    if name == "extract":  # No training row has Eve, so the model writes that only when it is made to copy.
        expected[1]["result"][1:] = ["unsure", "the model wanted words that are not in the text for name"]
    return expected


@pytest.mark.parametrize("name", ["table2text", "extract"])
def test_a_stored_run_ships_no_value_and_generates_as_before(name, stored, hub):
    run, before = hfrecipes.load(stored / name), files_in(stored / name / "model")
    assert {name for name, _ in leaks(before)} == {"config.json", "README.md"}
    run.push("me/model")
    assert leaks(hub.files) == []
    assert files_in(stored / name / "model") == before
    expected = stored_outputs(stored, name)
    found = run.generate([each["input"] for each in expected])
    assert [[each.output, each.status, each.note] for each in found] == [each["result"] for each in expected]


@pytest.mark.parametrize(
    ("name", "to"),
    [
        ("extract", "ctranslate2"),
        pytest.param("table2text", "ctranslate2", marks=pytest.mark.slow),
        pytest.param("extract", "gguf", marks=[pytest.mark.slow, needs_llama_cpp]),
    ],
)
def test_a_stored_runs_export_has_no_value(name, to, stored, hub):
    run = hfrecipes.load(stored / name)
    export = run.export(to)
    assert files_in(export.path) and leaks(files_in(export.path)) == []
    shutil.copy(run.path / "model" / "config.json", export.path)  # As in an export that was stored with the run.
    run.push("me/model", export=export.name)
    assert f"{export.name}/config.json" in hub.files and leaks(hub.files) == []


def test_push_lists_the_choices_before_it_uploads_and_withholds_addresses(stored, hub, cli):
    hub.refuse_with = 403
    said = cli("push", stored / "extract", "me/model").err
    assert "Choices of delivery: collect, deliver" in said
    assert "No choices of handler" in said


def test_a_stored_vocabulary_that_spells_a_private_word_is_not_pushed(stored, hub):
    with pytest.raises(UserError, match="Zorblat"):
        hfrecipes.load(stored / "pretrain_gpt").push("me/model")
    assert not hub.requests


@pytest.mark.parametrize(("name", "key"), [("table2text", "wording"), ("extract", "extraction")])
def test_a_run_keeps_its_values_and_a_copy_of_its_model_works_without_them(name, key, stored, tmp_path, cli):
    """It trains on from a stored run, whose own config has the values."""
    data = next(stored.glob("*letters*" if name == "table2text" else "*orders*"))
    rows = tiny.sample_rows(data)
    settings = QUICK | {"learning_rate": 0, "eval_data": rows[:2], "model": stored / name}
    run = hfrecipes.run(name, data, output=tmp_path / "run", **settings)
    assert leaks(files_in(run.path / "model")) == []
    assert "zorblat" in getattr(run._generator().spec.config, key).lower()
    expected = stored_outputs(stored, name)
    inputs = [each["input"] for each in expected]
    for each, (output, status, note) in zip(run.generate(inputs), (each["result"] for each in expected), strict=True):
        own_note, _, claims = each.note.partition("; in no column")  # A new run also chooses its text by these.
        assert (each.status, own_note) == (status, note) and (claims or each.output == output)
    shutil.copytree(run.path / "model", tmp_path / "shipped")
    shipped = cli("generate", name, "--model", tmp_path / "shipped", inputs[0])
    assert (shipped.code, shipped.out.strip()) == (0, expected[0]["result"][0])


def test_names_and_addresses_are_not_taken_for_choices():
    choices = ["collect", "Urgent", "out of stock", "IN_PROGRESS", "no", "B", "3", "Thai", "12", "18-25", "65+"]
    choices += ["5 out of 5", "less than £20", "£20-25", "3 stars", "over 50%"]
    others = ["Ann", "fenwick", "Bill Baker", "4 high street", "High Street", "bill@shop.net", "555 0199", "王芳"]
    others += ["555 019 912", "4 Zorblat", "bill42", "10.0.0.12", "12/03/85", "4821", "Ann 2", "Germany Smith"]
    assert list(filter(is_ordinary_phrase, choices + others)) == choices
