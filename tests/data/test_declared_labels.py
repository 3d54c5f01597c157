"""Labels that the user declares, and rows that have none."""

import json

import openpyxl
import pytest

from hfrecipes import UserError
from hfrecipes.api.request import resolve
from hfrecipes.api.sources import read_source, read_unlabelled
from hfrecipes.data.declared import declared_labels, with_declared_labels
from hfrecipes.data.inputs import read_inputs
from hfrecipes.data.spec import Label
from hfrecipes.data.workbooks import as_workbook
from hfrecipes.recipe.settings import flatten

NAMES = (Label("billing"), Label("late parcel"))
DESCRIBED = (Label("billing", "Money, and bills"), Label("late parcel"))


def classify(**data):
    return resolve("classify", flatten({"data": data}))


def declared(labels):
    return declared_labels(classify(labels=labels).recipe.data)


def test_labels_come_from_words_a_list_or_a_dict():
    assert declared("billing, late parcel") == declared(["billing", "late parcel"]) == NAMES
    assert declared({"billing": "Money, and bills", "late parcel": ""}) == DESCRIBED
    assert declared("several") == declared(None) == ()


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a, b.txt", "\ufeffbilling\r\n\r\nlate parcel \r\n", NAMES),
        ("a.txt", "bills, and fees\nlabel\n", (Label("bills, and fees"), Label("label"))),
        ("a.csv", "billing\nlate parcel\n", NAMES),
        ("a.csv", "label\nbilling\nlate parcel\n", NAMES),
        ("a.csv", "Description;Label\nMoney, and bills;billing\n;late parcel\n", DESCRIBED),
        ("a.txt", "label\tdescription\nbilling\tMoney, and bills\nlate parcel\t\n", DESCRIBED),
        ("a.json", '["billing", "late parcel"]', NAMES),
        ("a.json", '{"billing": "Money, and bills", "late parcel": ""}', DESCRIBED),
        ("a.jsonl", '{"label": "billing", "description": "Money, and bills"}\n{"label": "late parcel"}', DESCRIBED),
    ],
)
def test_labels_come_from_a_file(save, name, content, expected):
    assert declared(save(name, content)) == expected


def test_labels_come_from_a_sheet_with_no_header(tmp_path):
    book = openpyxl.Workbook()
    for label in NAMES:
        book.active.append([label.name])
    book.save(tmp_path / "a.xlsx")
    assert declared(tmp_path / "a.xlsx") == NAMES


def test_bad_labels_are_refused(save):
    for labels, message in [
        ("a,b,A", '"A" twice'),
        (save("empty.txt", "\n"), "empty.txt has no labels"),
        ("gone.txt", "gone.txt is no file"),
        (save("a.csv", "label,description\n,Money\n"), "line 2 has a description and no label"),
    ]:
        with pytest.raises(UserError, match=message):
            declared(labels)


def test_stored_labels_outlive_their_file(save):
    path = save("a.txt", "billing\nlate parcel\n")
    stored = json.loads(json.dumps(with_declared_labels(classify(labels=path).recipe.data).declared_labels))
    path.unlink()
    assert declared_labels(classify(labels=path, declared_labels=stored).recipe.data) == NAMES


def test_a_label_is_read_as_declared_or_refused_with_the_nearest(save):
    resolved = classify(labels=["billing", "late parcel", "bills, and fees"])
    path = save("a.csv", 'text,intent\nA,Billing \nB,1\nC,"bills, and fees"\n')
    assert list(read_source(path, resolved).table.rows["label"]) == ["billing", "late parcel", "bills, and fees"]
    with pytest.raises(UserError, match=r'a.csv, line 3 has the label "late parcle".*"late parcel".*add it'):
        read_source(save("a.csv", "text,label\nA,billing\nB,late parcle\n"), resolved)


def test_rows_with_no_label_are_set_apart(save):
    source = read_source(save("a.csv", "text,label\nA,\nB,billing\nC,\nD,\n"), classify())
    assert list(source.table.rows["text"]) == ["B"] and not source.table.dropped
    assert source.unlabelled.rows.to_dict().keys() == {"text", "_place", "_group"}
    assert list(source.unlabelled.rows["text"]) == ["A", "C", "D"]


@pytest.mark.parametrize(("name", "content"), [("a.csv", "id,text\n1,Hi\n2,Yo\n"), ("a.txt", "Hi\nYo\n")])
def test_a_file_needs_no_label_column_where_labels_are_declared(save, name, content):
    source = read_source(save(name, content), classify(labels="a,b"))
    assert list(source.table.rows["label"]) == [] and list(source.unlabelled.rows["text"]) == ["Hi", "Yo"]
    with pytest.raises(UserError):
        read_source(save(name, content), classify())


def test_a_workbook_offers_the_labels_and_is_read_as_one_sheet(save, caplog):
    path = save("a.xlsx", as_workbook([["text", "intent"], ["Hi", "=a"], ["Yo", ""]], {1: ["=a", "text", "label"]}))
    book = openpyxl.load_workbook(path)
    [offer] = book["Results"].data_validations.dataValidation
    assert "B2" in offer.sqref and "B1" not in offer.sqref and not offer.showErrorMessage
    assert offer.formula1 == "Labels!$A$1:$A$3" and book["Labels"]["A1"].data_type == "s"
    spec = with_declared_labels(classify(labels=["=a", "text", "label"]).recipe.data)
    assert [each.columns for each in read_inputs(path, spec)] == [{"text": "text", "label": "intent"}] * 2
    assert "sheet" not in caplog.text


def test_an_empty_label_column_is_like_none(save):
    source = read_source(save("a.csv", "text,label\nHi,\nYo,\n"), classify(labels="a,b"))
    assert list(source.table.rows["label"]) == [] and list(source.unlabelled.rows["text"]) == ["Hi", "Yo"]


def test_the_columns_that_audit_adds_are_neither_guessed_nor_unused(save, caplog):
    header = "Ticket words,label,suggested,confidence,label_next,label_round,label_reason,label_group"
    path = save("a.csv", f'{header}\nA,"a, b",b,1,1,1,random,1\nB,,a,1,,,,1\nC,a,a,1,,,,\nD,None,a,1,,,,\n')
    source = read_source(path, classify(labels="a,b", columns={"text": "Ticket words"}))
    rows = source.table.rows.select_columns(["label", "_label_round", "_label_reason"])
    assert [list(row.values()) for row in rows] == [['["a", "b"]', "1", "random"], ["a", "", ""], ["[]", "", ""]]
    assert list(source.unlabelled.rows["text"]) == ["B"]
    assert "Not used" not in caplog.text


@pytest.mark.parametrize(
    ("recipe", "column", "value"),
    [
        ("classify", "text", "Hi, you"),
        ("embed", "query", "Hi, you"),
        ("extract", "text", "Hi, you"),
        ("text2text", "source", "Hi, you"),
        ("chat", "messages", [{"role": "user", "content": "Hi, you"}]),
    ],
)
def test_any_recipe_reads_unlabelled_lines(save, recipe, column, value):
    source = read_unlabelled(resolve(recipe, {"data.unlabelled": save("a.txt", "Hi, you\n\nBye\n")}))
    assert source.table.rows[0][column] == value and len(source.table.rows) == 2
    assert source.table.rows.column_names == [column, "_place", "_group"]
