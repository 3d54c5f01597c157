import json
from dataclasses import replace

import pytest

from hfrecipes.data.inputs import parse_input, read_inputs, row_from_cells
from hfrecipes.errors import UserError
from tests.data.specs import DOCUMENTS, KEYWORDS, POEMS


def test_every_row_comes_back_with_its_cells_untouched(save):
    path = save("t.csv", 'id,Concepts,note\n007,"dog, run", NA \n008,,x\n009,a,b,c\n010,cat,\n')
    rows = list(read_inputs(path, KEYWORDS))
    assert rows[0].cells == {"id": "007", "Concepts": "dog, run", "note": " NA "}
    assert [row.row["keywords"] for row in rows] == [["dog", "run"], None, None, ["cat"]]
    assert [row.problem and row.problem[:17] for row in rows] == [None, "keywords is empty", "does not parse: i", None]
    assert [row.place for row in rows] == [f"t.csv, line {line}" for line in (2, 3, 4, 5)]


def test_json_values_keep_their_types(save):
    cells = {"id": 7, "price": 2.5, "more": {"a": [None, True]}, "keywords": ["a"]}
    [row] = read_inputs(save("t.jsonl", json.dumps(cells)), KEYWORDS)
    assert json.dumps(row.cells) == json.dumps(cells)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (KEYWORDS, [{"keywords": ["words", "sea"]}, {"keywords": ["ice cream"]}]),
        (POEMS, [{"title": "words, sea"}, {"title": "ice cream"}]),
        (DOCUMENTS, [{"text": "words, sea"}, {"text": "ice cream"}]),
    ],
)
def test_each_line_of_a_text_file_is_an_input(save, spec, expected):
    assert [row.row for row in read_inputs(save("t.txt", "words, sea\r\n\r\nice cream\r\n"), spec)] == expected


def test_an_optional_input_column_is_needed(save):
    with pytest.raises(UserError, match="no column for keywords"):
        list(read_inputs(save("t.csv", "id,text\n1,A dog.\n"), KEYWORDS))


def test_a_lone_column_of_the_wrong_kind_is_not_taken_as_the_input(save):
    with pytest.raises(UserError, match="no column for keywords"):
        list(read_inputs(save("t.csv", "text\nA dog.\n"), KEYWORDS))


def test_settings_of_the_training_file_do_not_bind_the_inputs(save):
    spec = replace(KEYWORDS, names={"keywords": "cues", "text": "copy"}, group_by="shop", prompt="{brand}: {cues}")
    [row] = read_inputs(save("t.csv", "brand,keywords\nAcme,a;b\n"), spec)
    assert row.row == {"keywords": ["a", "b"], "prompt": "Acme: a, b"}
    assert row_from_cells({"brand": "Acme", "cues": ["a", "b"]}, spec) == row.row
    with pytest.raises(UserError, match=r"no column 'brand'.*--data"):
        parse_input("a, b", spec)


def test_a_command_line_input_is_split_as_a_cell_is():
    assert parse_input("dog frisbee", KEYWORDS) == {"keywords": ["dog", "frisbee"]}
    assert parse_input("1,000 ml", KEYWORDS) == {"keywords": ["1,000 ml"]}
    assert parse_input("Once upon a ", DOCUMENTS) == {"text": "Once upon a "}
    with pytest.raises(UserError, match="keywords is empty"):
        parse_input(" , ", KEYWORDS)


@pytest.mark.parametrize("first", ["words, page, ink", "words,page,ink", "text, tags, ink", "keywords, text, ink"])
def test_a_first_line_of_keywords_is_no_header(first, save):
    rows = [each.row["keywords"] for each in read_inputs(save("t.txt", f"{first}\ndog, ball, park\n"), KEYWORDS)]
    assert rows == [first.replace(" ", "").split(","), ["dog", "ball", "park"]]


def test_a_text_file_with_the_recipes_own_header_is_a_table(save):
    (row,) = read_inputs(save("t.txt", 'id,keywords\n7,"dog, ball"\n'), KEYWORDS)
    assert row.cells == {"id": "7", "keywords": "dog, ball"}
