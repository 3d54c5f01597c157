"""An input that lacks a column of the training rows is refused by name, at every entry point."""

import csv
from pathlib import Path

import pytest

import hfrecipes
from hfrecipes.api.demo import _answer
from hfrecipes.generate.options import GenerationOptions
from tests.serve.test_serve import serving

QUICK = {"max_steps": 1, "disable_tqdm": True, "data.eval_limit": 1, "objective.generation.max_new_tokens": 4}


@pytest.fixture(scope="module")
def extractor(tiny_model, tmp_path_factory):
    rows = [{"text": f"table for {n}", "asked": "people" if n % 2 else "", "size": str(n)} for n in range(12)]
    settings = QUICK | {"objective.fields": ["size"]}
    return hfrecipes.run("extract", rows, model=tiny_model("llama"), output=tmp_path_factory.mktemp("e"), **settings)


def test_a_missing_context_column_is_refused_by_name(extractor, cli):
    said = "lacks the column asked"
    Path("new.csv").write_text("text,question\ntable for 3,people\n")
    for words in (["--data", "new.csv", "--output", "out.csv"], ["--data", "new.csv"], ["table for 3"]):
        result = cli("generate", extractor.path, *words)
        assert (result.code, said in result.err) == (2, True)
    assert not Path("out.csv").exists()
    with pytest.raises(hfrecipes.UserError, match=said):
        extractor.generate({"text": "table for 3"})
    assert said in _answer(extractor._generator(), {"text": "table for 3"}, GenerationOptions(), "")[1].note
    with serving(extractor) as server:
        status, body = server.post({"inputs": [{"text": "table for 3"}]})
    assert (status, said in body["error"]["message"]) == (400, True)


def test_an_empty_context_cell_is_read_as_in_training(extractor, cli, monkeypatch):
    from hfrecipes.tasks.extract.fields import Extraction

    sources, source = set(), Extraction.source
    monkeypatch.setattr(Extraction, "source", lambda *args: sources.add(source(*args)) or source(*args))
    Path("new.csv").write_text("text,asked\ntable for 3,\ntable for 5,people\n")
    assert cli("generate", extractor.path, "--data", "new.csv", "--output", "out.csv").code == 0
    assert sources >= {"table for 3", "asked: people\ntable for 5"}
    with Path("out.csv").open() as file:
        assert [row["status"] == "refused" for row in csv.DictReader(file)] == [False, False]


def test_one_bad_input_fails_no_other(extractor):
    inputs = [{"text": "for 3", "asked": None}, {"id": "A-17"}, {"text": "for 4"}, {"text": "for 5", "asked": "#N/A"}]
    with serving(extractor) as server:
        status, body = server.post({"inputs": inputs})
    assert status == 200
    for outputs in (body["outputs"], [vars(each) for each in extractor.generate(inputs)]):
        assert [each["status"] == "refused" for each in outputs] == [False, True, True, True]
        assert "no column for text" in outputs[1]["note"] and "asked" in outputs[2]["note"]


def test_a_renamed_column_of_facts_is_refused_by_name(tiny_model, cli, tmp_path):
    names = ["Ann", "Bob", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ivy", "Jo", "Kit", "Lou"]
    rows = [{"who": name, "room": str(n), "text": f"{name} is in room {n}."} for n, name in enumerate(names, 100)]
    settings = QUICK | {"objective.candidates": 1, "objective.generation.num_beams": 1}
    hfrecipes.run("table2text", rows, model=tiny_model("t5"), output=tmp_path / "run", **settings)
    Path("new.csv").write_text("who,room no\nMax,7\n")
    for words in (["--data", "new.csv"], ["who: Max | room no: 7"]):
        result = cli("generate", "run", *words)
        assert (result.code, "the column room," in result.err) == (2, True)
