import csv
import json
import random
import re
from types import SimpleNamespace

import pytest
import transformers as tf

import hfrecipes
from hfrecipes import Data, UserError
from hfrecipes.data.inputs import parse_input
from hfrecipes.data.table import read_table
from hfrecipes.language.facts import Wording, learn_wording
from hfrecipes.objectives import TableToText
from tests import tiny

ROWS = tiny.sample_rows("catalogue.jsonl")
SPEC = Data(columns={"facts": dict, "text": str})
NEW = {"name": "Zyxwell", "kind": "mug", "material": "enamel", "price": "1234.5", "dishwasher": "no", "gift_box": "no"}
RIGHT = "The Zyxwell is an enamel mug. Wash it by hand. It costs £1234.50."


def facts_of(row):
    return {name: value for name, value in row.items() if value and name != "text"}


@pytest.fixture(scope="module")
def wording():
    learned = learn_wording([(facts_of(row), row["text"]) for row in ROWS])
    return Wording.from_json(json.loads(json.dumps(learned.as_json())))


def test_it_learns_how_each_column_is_expressed(wording):
    how = {column.name: column.how for column in wording.columns}
    assert list(how) == list(ROWS[0])[:-1]
    assert [name for name in how if how[name] != "quoted"] == ["sku", "dishwasher", "stock", "gift_box"]
    assert (how["sku"], how["stock"]) == ("unsaid", "worded")
    assert wording.to_say(NEW | {"SKU": "K1", "Colour": "-"}) == {
        "name": "Zyxwell", "kind": "mug", "material": "enamel", "price": "1234.50", "dishwasher": "no"
    }  # fmt: skip


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [
        ("", "", ""),
        ("Wash it by hand.", "", "missing: dishwasher"),
        ("Wash it by hand.", "It is dishwasher safe.", "wrong: dishwasher"),
        ("enamel", "porcelain", "wrong: material"),
        ("enamel", "navy enamel", "not in the row: colour"),
        ("hand.", "hand. Only a few are left.", "not in the row: stock"),
        ("hand.", "hand. It comes in a gift box.", "not in the row: gift_box"),
        ("hand.", "hand. It holds 300 ml.", "not in the row: 300"),
        ("1234.50", "1234.55", "missing: price; not in the row: 1234.55"),
        ("an enamel", "a handmade enamel", "in no column: handmade"),
        ("hand.", "hand. It holds 1,234.5 ml.", "more often than in the row: 1234.5"),
    ],
)
def test_a_note_names_the_column(wording, old, new, note):
    assert str(wording.check(RIGHT.replace(old, new), NEW)) == note


def test_a_claim_that_some_training_texts_make_still_belongs_to_no_column():
    aside = " It is made in Portugal."
    wording = learn_wording([(facts_of(row), row["text"] + aside * (at % 4 == 0)) for at, row in enumerate(ROWS)])
    assert wording.check(RIGHT + aside, NEW).claims == ["portugal"]
    assert wording.without_values().usual_words is None


def test_a_number_that_two_cells_have_or_a_name_with_digits_may_come_twice(wording):
    assert not str(wording.check(f"{RIGHT} It holds 1234.5 ml.", NEW | {"capacity_ml": "1234.5"}))
    twice = RIGHT.replace("Zyxwell", "Zyxwell 3").replace("It costs", "The Zyxwell 3 costs")
    assert not str(wording.check(twice, NEW | {"name": "Zyxwell 3"}))


@pytest.mark.parametrize("first", [0, 50, 100, 150])
def test_fifty_rows_lose_no_fact_that_their_texts_put_in_other_words(first):
    rng = random.Random(first)
    wording = learn_wording([(facts_of(row) | {"aisle": rng.choice("ABC")}, row["text"]) for row in ROWS[first:][:50]])
    for column, value in [("dishwasher", "yes"), ("dishwasher", "no"), ("gift_box", "yes"), ("stock", "full"),
                          ("stock", "low"), ("stock", "none")]:  # fmt: skip
        assert wording.to_say({column: value, "aisle": "A", "sku": "K1"}) == {column: value}


@pytest.mark.parametrize(("reading", "dropped"), [(4, [1, 10, 17, 20, 22, 23, 37, 43, 47]), (5, [1, 23])])
def test_few_texts_are_dropped_only_if_wrong_but_a_stored_run_keeps_its_rows(reading, dropped):
    """The first list is that of commit e91596c."""
    pairs = [(facts_of(row), row["text"]) for row in ROWS[:50]]
    wording = learn_wording(pairs, reading)
    assert [at for at, (facts, text) in enumerate(pairs) if wording.check(text, facts).invented] == dropped


def test_another_models_text_is_not_learned_if_it_uses_a_number_twice(wording):
    spec = SimpleNamespace(config=SimpleNamespace(wording=json.dumps(wording.as_json())))
    texts = [RIGHT, f"{RIGHT} It holds 1234.5 ml."]
    assert [TableToText().output_faults(text, {"facts": NEW}, spec) for text in texts] == [[], ["1234.5"]]


def test_cells_as_people_and_programs_write_them(wording):
    assert wording.to_say({"Capacity ML": "750.0", "name": "007"}) == {"name": "007", "capacity_ml": "750"}
    assert not wording.check(RIGHT, NEW | {"dishwasher": "No.", "gift_box": "NO"}).faults


def test_a_value_with_no_known_wording_is_noted(wording):
    assert str(wording.check(RIGHT, NEW | {"stock": "pre-order"})) == "a value that training did not have: stock"


def test_a_fact_is_not_guessed_from_one_that_goes_with_it():
    rows = []
    for at in range(200):
        dear, good = at % 2, (at % 2) ^ (at % 25 == 0)
        text = f"It is {['a bargain', 'costly'][dear]}." + f" Guests {['grumble', 'rave'][good]}." * (at % 5 > 0)
        rows.append(({"price": "ab"[dear], "rating": "cd"[good]}, text))
    assert learn_wording(rows).check("It is costly.", {"price": "b", "rating": "d"}).missing == ["rating"]


def test_lists_units_and_chinese_are_quoted():
    rows = [
        (
            {"名称": f"杯{at}号", "size": str(200 + at), "uses": "tea, soup"},
            f"这是杯{at}号。 {200 + at}ml, for soup and tea.",
        )
        for at in range(20)
    ]
    quotes = learn_wording(rows).quotes({"名称": "新壶", "size": "75", "uses": "jam, honey"})
    assert quotes == {"名称": ["新壶"], "size": ["75ml"], "uses": ["jam", "honey"]}


@pytest.mark.parametrize(
    "typed",
    ["name: A: B | near: Café", "name[A: B], near[Café], area[]", '{"name": "A: B", "near": "Café", "x": null}'],
)
def test_facts_in_one_cell(typed):
    assert parse_input(typed, SPEC) == {"facts": [["name", "A: B"], ["near", "Café"]]}


def test_the_other_columns_are_the_facts_unless_some_are_named(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "Name;Description;Price;Cost\nJug;A jug.;12,50;\nMug;A mug.;#N/A;3\nPot;A pot.;;2\n"
    )
    table = read_table(tmp_path / "rows.csv", SPEC)
    assert list(table.rows["facts"]) == [[["Name", "Jug"], ["Price", "12,50"]], [["Name", "Pot"], ["Cost", "2"]]]
    assert table.dropped == {"Price is the spreadsheet error #N/A": 1}
    named = Data(columns=SPEC.columns, inputs=("name",))
    assert [len(each) for each in read_table(tmp_path / "rows.csv", named).rows["facts"]] == [1, 1, 1]
    with pytest.raises(UserError, match="no column 'size'"):
        read_table(tmp_path / "rows.csv", Data(columns=SPEC.columns, inputs=("size",)))


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """It has hardly learned to write, so whatever holds is held by the constraint."""
    settings = {"max_steps": 12, "learning_rate": 5e-3, "disable_tqdm": True, "data.eval_limit": 2}
    settings["objective"] = {"candidates": 2, "generation": {"num_beams": 1, "max_new_tokens": 48}}
    return hfrecipes.run("table2text", model=tiny_model("t5"), output=tmp_path_factory.mktemp("t") / "run", **settings)


@pytest.mark.slow
def test_texts_that_contradict_their_row_are_counted_and_not_learned(run):
    said = {"no": "by hand|not dishwasher|out of the dishwasher", "yes": "is dishwasher|in the dishwasher"}
    held_out = {json.loads(line)["text"] for line in (run.path / "held_out.jsonl").read_text().splitlines()}
    wrong = [
        row
        for row in ROWS
        if row["text"] not in held_out
        and any(re.search(pattern, row["text"]) for value, pattern in said.items() if value != row["dishwasher"])
    ]
    assert run.metrics["data"]["dropped"] == {"the text states a fact that its row does not have": len(wrong)}
    assert run.metrics["verdict"]["metric"] == "faithful"
    assert tf.AutoModelForSeq2SeqLM.from_pretrained(run.path / "model").config.wording


@pytest.mark.parametrize("options", [{}, {"samples": 2, "seed": 0}, {"avoid": "the", "words": "6-9"}])
def test_quoted_values_are_there_and_no_other_rows_or_numbers(run, options):
    for each in run.generate([NEW | dict.fromkeys(["colour", "capacity_ml", "stock"], "")], **options):
        assert all(word in each.output for word in ("Zyxwell", "1234.50")), each
        assert set(re.findall(r"\d[\d.]*\d|\d", each.output)) == {"1234.50"}
        assert not re.search(r"\b(navy|teapot|porcelain|Yarhurst)\b", each.output)
        assert "dishwasher" in each.note
        assert "words" not in options or 6 <= len(each.output.split()) <= 9


def test_a_sheet_comes_back_with_its_columns_and_notes(run, cli, tmp_path):
    (tmp_path / "new.csv").write_text(
        "Shelf,NAME,kind,material,colour,capacity_ml,price,dishwasher,stock,gift_box\n7,Zyxwell,mug,,,,,,,\n8,,,,,,,,,\n"
    )
    result = cli("generate", run.path, "--data", "new.csv", "--output", "out.csv")
    assert "Training had no column Shelf" in result.err
    first, second = csv.DictReader((tmp_path / "out.csv").open(encoding="utf-8"))
    assert (first["Shelf"], "Zyxwell" in first["output"]) == ("7", True)
    assert (second["status"], "none of the facts" in second["note"]) == ("refused", True)
