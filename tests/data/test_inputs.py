import json
from dataclasses import replace

import openpyxl
import pytest

from hfrecipes.data.inputs import parse_input, read_inputs, row_from_cells
from hfrecipes.data.records import TrainedColumns
from hfrecipes.data.spec import Data
from hfrecipes.errors import UserError
from tests.data.specs import DOCUMENTS, KEYWORDS, LABELS, POEMS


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


def cells_and_problems(path, spec=LABELS):
    return [(*row.cells.values(), bool(row.problem)) for row in read_inputs(path, spec)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.csv", 'text\nlate\n""\n\nlost\n\n\n', [("late", False), ("", True), ("", True), ("lost", False)]),
        ("t.csv", "id,text\n1,late\n,\n\n3,lost\n", [("1", "late", False), ("", "", True), ("3", "lost", False)]),
        ("t.csv", "id;text\n1;Hi; late; very\n2;lost\n", [("1", "Hi; late; very", True), ("2", "lost", False)]),
        (
            "t.csv",
            'id,text\n1,"late, very"\n2,"it broke\n3,lost\n4,gone\n',
            [("1", "late, very", False), ("2", '"it broke', True), ("3", "lost", False), ("4", "gone", False)],
        ),
        ("t.jsonl", '{"text": "late"}\n{"text": ""}\n{}\n', [("late", False), ("", True), (None, True)]),
    ],
)
def test_each_row_of_a_table_comes_back_whole(name, content, expected, save):
    assert cells_and_problems(save(name, content)) == expected


def test_a_sheets_empty_rows_and_late_cells_come_back(tmp_path):
    book = openpyxl.Workbook()
    for row in [["text"], *[["late"]] * 250, [], ["lost", "a note"]]:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    found = cells_and_problems(tmp_path / "t.xlsx")
    assert (len(found), found[-2:]) == (252, [("", "", True), ("lost", "a note", False)])


@pytest.mark.parametrize(
    ("spec", "cells", "said"),
    [
        (LABELS, {"id": "A-17"}, "no column for text"),
        (LABELS, {"email": "ann@example.org"}, "no column for text"),
        (DOCUMENTS, {"order_id": "A-17"}, "no column for text"),
        (replace(LABELS, names={"text": "1"}), {"id": "A-17"}, "no column for text"),
        (replace(LABELS, names={"text": "Complaint"}), {"comment": "seen"}, '"Complaint" in training'),
    ],
)
def test_another_column_never_stands_in_for_the_input(spec, cells, said):
    with pytest.raises(UserError, match=said):
        row_from_cells(cells, spec)


FACTS = Data(columns={"facts": dict, "text": str})
TRAINED = TrainedColumns(used=["name", "colour"], unused=["sku"])


def test_a_column_that_training_had_may_be_empty_and_not_absent(save):
    (row,) = read_inputs(save("t.csv", "Name,colour,shelf\nOrley,,B\n"), FACTS, TRAINED)
    assert (row.row, row.problem) == ({"facts": [["Name", "Orley"], ["shelf", "B"]]}, None)
    with pytest.raises(UserError, match="lacks the column colour,"):
        list(read_inputs(save("t.csv", "name,shade\nOrley,red\n"), FACTS, TRAINED))
    with pytest.raises(UserError, match="lacks the column colour,"):
        row_from_cells({"name": "Orley"}, FACTS, TRAINED)


def test_typed_facts_may_leave_one_out_and_not_rename_it():
    assert parse_input("sku: 7 | name: Orley", FACTS, TRAINED) == {"facts": [["sku", "7"], ["name", "Orley"]]}
    with pytest.raises(UserError, match="trained with the column colour, and not with shade"):
        parse_input("name: Orley | shade: red", FACTS, TRAINED)
