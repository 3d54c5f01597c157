"""Extraction: what is inferred, and that every output is valid whatever the model would rather write."""

import csv
import json
import random
from dataclasses import replace

import jsonschema
import pytest

import hfrecipes
from hfrecipes import UserError
from hfrecipes.generate.json import accepts, completed, grammar_for
from hfrecipes.language.schemas import copied_fields, fault, infer_schema, leaves
from hfrecipes.tasks.extract.writer import _valid
from hfrecipes.tasks.objective import open_task
from tests import tiny
from tests.tasks.helpers import plan_for

SCHEMA = {
    "type": "object",
    "$defs": {
        "line": {
            "type": "object",
            "properties": {"item": {"type": "string"}, "count": {"type": "integer", "minimum": 17}},
            "required": ["count"],
        }
    },
    "properties": {
        "note": {"type": ["string", "null"]},
        "name": {"type": "string"},
        "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]+$"},
        "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 2, "maxItems": 3},
        "kind": {"enum": ["a", "b", 3]},
        "day": {"type": "string", "format": "date"},
        "paid": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    },
    "required": ["lines", "kind", "day", "paid"],
}
ROW = {
    "text": 'Zoë "Z" wants tea, ref AB-12',
    "fields": {
        "note": "hi",
        "name": 'Zoë "Z"',
        "code": "AB-12",
        "lines": [{"item": "tea", "count": 20}, {"count": 30}],
        "kind": "a",
        "day": "2024-02-03",
        "paid": None,
    },
}
INPUTS = ["", " \n", "the dog " * 150, "我要订两个蛋糕，周五 😀", 'a "quote" \\ {\x01}\t</s> XY-7', ROW["text"]]
QUICK = {"max_steps": 1, "learning_rate": 0, "disable_tqdm": True, "objective.max_length": 200}


@pytest.fixture(scope="module", params=["llama", "t5"])
def untrained(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extract")
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    settings = {"objective.schema": str(folder / "schema.json"), "objective.generation.max_new_tokens": 30, **QUICK}
    run = hfrecipes.run(
        "extract", [ROW], eval_data=[ROW], model=tiny_model(request.param), output=folder / "run", **settings
    )
    (folder / "schema.json").unlink()  # The model keeps it.
    return hfrecipes.load(run.path)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 1},
        {"max_new_tokens": 12},
        {"beams": 2},
        {"temperature": 3.0, "samples": 4, "max_new_tokens": 100, "seed": 0},
    ],
    ids=str,
)
@pytest.mark.slow_except("^llama")
def test_every_output_of_an_untrained_model_is_valid_and_invents_no_copied_field(untrained, options):
    found = untrained.generate(INPUTS, **options)
    for text, each in zip([text for text in INPUTS for _ in range(options.get("samples", 1))], found, strict=True):
        fields = json.loads(each.output)
        jsonschema.validate(fields, SCHEMA, format_checker=jsonschema.FormatChecker())
        assert each.fields == fields
        assert all(value in text for name, value in leaves(fields) if name in ("name", "code", "lines.item"))
    if options == {"max_new_tokens": 1}:
        assert {(each.status, *each.fields) for each in found} == {("cut_off", *SCHEMA["required"])}
    assert untrained.metrics["base"]["valid"] == 1


def test_json_that_is_cut_anywhere_keeps_its_whole_values_and_no_half_one():
    fields = {"name": 'Zoë, "Z"', "count": 123, "tags": [{"a": "x"}, {"a": "yy", "b": 1.25}], "sure": True}
    schema, written = infer_schema([fields], ["name"]), json.dumps(fields, ensure_ascii=False).encode()
    grammar, kept = grammar_for(schema, ["name"], 'I am Zoë, "Z".'), []
    for end in range(len(written) + 1):
        jsonschema.validate(value := json.loads("".join(completed(grammar, written[:end]))), schema)
        assert list(leaves(value)) == list(leaves(fields))[: len(list(leaves(value)))]
        kept.append(len(list(leaves(value))))
    assert (kept == sorted(kept), kept[-1]) == (True, 6)


def test_a_copy_is_any_stretch_of_whole_words():
    text = "Ann catalogued 7pm 北京市"
    grammar = grammar_for({"properties": {"x": {"type": "string"}}}, ["x"], text)
    tried = ["Ann", "Ann catalogued", "7", "7pm", "北京", "cat", "Ann ", "", "ann", "Ann 7pm"]
    assert [each for each in tried if accepts(grammar, f'{{"x": "{each}"}}'.encode())] == tried[:5]


def test_the_inferred_schema_accepts_its_rows_and_knows_what_is_copied():
    rows = tiny.sample_rows("orders.jsonl")
    copied = copied_fields((row["text"], row["fields"]) for row in rows)
    schema = infer_schema([row["fields"] for row in rows], copied)
    assert sorted(copied) == ["day", "item", "name"]
    assert schema["properties"]["delivery"]["enum"] == ["collect", "deliver"]
    assert (schema["properties"]["quantity"], "required" in schema) == ({"type": "integer"}, False)
    for row in random.Random(0).sample(rows, 30):
        jsonschema.validate(row["fields"], schema)


def test_fields_come_from_a_sheets_columns_with_context_and_go_back_as_columns(tiny_model, tmp_path, cli):
    table = "id,message,asked,time,people,status\n1,13,time,13,,new\n2,13,people,,13,new\n3,hello,time,,,old\n"
    (tmp_path / "in.csv").write_text(table)
    settings = {"objective.fields": ["time", "people", "status"], "max_steps": 60, "learning_rate": 1e-2}
    data, model = tmp_path / "in.csv", tiny_model("llama")
    run = hfrecipes.run("extract", data, eval_data=data, model=model, output=tmp_path / "run", **QUICK | settings)
    assert run.metrics["tuned"]["field_f1"] == run.metrics["tuned"]["exact_match"] == 1
    assert cli("generate", run.path, "--data", data, "--output", "out.csv").code == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [(row["time"], row["people"], row["field_status"]) for row in rows] == [
        (row["input_time"], row["input_people"], row["input_status"]) for row in rows
    ]
    assert json.loads(rows[2]["output"]) == {"status": "old"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "no JSON Schema"),
        ({"type": "array"}, "must describe an object"),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {"a": {"$ref": "#"}}}, "refers to itself"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "not in it"),
        ({"properties": {"name": {"type": "integer"}}}, "the schema refuses its name"),
        ({"properties": {"name": {"type": "string", "format": "date"}}}, "the schema refuses its name"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused(schema, message, tiny_model, tmp_path):
    (path := tmp_path / "schema.json").write_text(schema if isinstance(schema, str) else json.dumps(schema))
    with pytest.raises(UserError, match=message):
        plan_for("extract", [ROW], **{"model.name": tiny_model("llama"), "objective.schema": str(path)})


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
def test_every_price_is_a_multiple_of_a_cent(draft, tiny_model, tmp_path):
    schema = {**draft, "type": "object", "properties": {"price": {"type": "number", "multipleOf": 0.01}}}
    assert [cents for cents in range(-50, 1000) if fault({"price": cents / 100}, schema)] == []
    assert fault({"price": 4.475}, schema) == "price: 4.475 is not a multiple of 0.01"
    (path := tmp_path / "schema.json").write_text(json.dumps(schema))
    rows = [{"text": f"It costs {price}.", "fields": {"price": price}} for price in (4.47, 0.28, 2)]
    plan = plan_for("extract", rows, **{"model.name": tiny_model("llama"), "objective.schema": str(path)})
    assert len(plan.train) == 3
    resumed = open_task(plan.recipe, replace(plan.spec, reading=4))
    assert resumed.encode(rows[0], scoring=False).dropped == "the schema refuses its price"


@pytest.mark.parametrize("written", [b'{"price": 5e999}', b'{"price": -5e999, "cou'])
def test_a_number_past_a_floats_range_is_refused_and_not_passed_on_as_infinity(written):
    schema = {"type": "object", "properties": {"price": {"type": "number"}, "count": {"type": "integer"}}}
    assert _valid(grammar_for(schema, [], ""), schema, written).status == "refused"
    assert all(fault(json.loads(f'{{"price": {each}}}'), schema) for each in ("5e999", "NaN", "-Infinity"))


def test_rows_without_fields_say_how_to_name_them(tiny_model):
    with pytest.raises(UserError, match=r"objective\.fields=city"):
        plan_for("extract", [{"text": "In Rome", "city": "Rome"}], **{"model.name": tiny_model("llama")})
