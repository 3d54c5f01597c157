"""A label column is read as a whole."""

import csv
import io
import random

import datasets
import openpyxl
import pytest

from hfrecipes import UserError
from hfrecipes.data.records import READING_VERSION, Reading
from hfrecipes.data.table import read_table
from hfrecipes.tasks.label_map import as_quantity
from tests.data.specs import LABELS, read

LOCALES = {
    "en": (",", "."),
    "de": (".", ","),
    "fr": ("\u202f", ","),
    "ch": ("'", "."),
    "plain": ("", "."),
    "pl": ("", ","),
}


def labels(cells, **settings):
    return [label for _, label in read([{"text": "t", "label": cell} for cell in cells], LABELS, **settings)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["950", "1,200", "1,250.5"], ["950", "1200", "1250.5"]),
        (["950", "1.200", "1.250,5"], ["950", "1200", "1250.5"]),
        (["1,200", "3,500,000"], ["1200", "3500000"]),
        (["3.800", "0.500"], ["3.800", "0.500"]),
        (["3,8", "0,05"], ["3.8", "0.05"]),
        (["$1,200.50", "$15"], ["$1200.50", "$15"]),
        (["12,34,567.5"], ["1234567.5"]),
        (["007", "1.2.3", "Food, Drink"], ["007", "1.2.3", "Food, Drink"]),
        ([1.25, ["chair"], "['desk']"], ["1.25", "chair", "desk"]),
    ],
)
def test_the_column_decides(cells, expected):
    assert labels(cells) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["950", "1,200"], r'"1,200" may be the number 1200 .*decimal_point.*1\.200 .*decimal_comma.*1 and 200'),
        (["950", "1.200"], r"1\.200 .*decimal_point.* 1200 .*decimal_comma"),
        (["27", "4,27"], r"4\.27 .*several labels, 4 and 27"),
        (["4,27", "8,20,3"], r"may be one class .*several labels, 4 and 27"),
    ],
)
def test_two_readings_are_both_shown(cells, message):
    with pytest.raises(UserError, match=message):
        labels(cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([["kettle", "chair"], [], ["Chair"], None], ['["chair", "kettle"]', "[]", "chair", "[]"]),
        (["[4, 27]", "[]", "[4]"], ['["27", "4"]', "[]", "4"]),
        (["", "chair", "chair; kettle"], ["[]", "chair", '["chair", "kettle"]']),
        (["kettle|chair", "chair|kettle"], ['["chair", "kettle"]'] * 2),
        (["['a', 'b']", "a, b"], ['["a", "b"]'] * 2),
    ],
)
def test_a_column_with_several_labels_in_a_cell_may_also_have_none(cells, expected):
    assert labels(cells) == expected


def test_where_each_row_has_one_label_an_empty_cell_is_dropped():
    assert labels(["a", "", "b", []]) == ["a", "b"]


def test_a_column_for_each_label(save):
    path = save("t.csv", "id,text,Urgent,billing,never\n1,Pay now,x,TRUE,0\n2,Hello,,0,0\n3,Bill,no,1,0\n")
    assert read(path, LABELS) == [("Pay now", '["Urgent", "billing"]'), ("Hello", "[]"), ("Bill", "billing")]


def test_a_stray_cell_under_a_label_drops_its_row_and_not_the_label(save):
    path = save("t.csv", "text,a,b\n" + "t,1,１\n" * 10 + "odd,n/a,1\n")
    assert read(path, LABELS) == [("t", '["a", "b"]')] * 10


def test_the_setting_chooses():
    assert labels(["4,27", "3", ""], labels="several") == ['["27", "4"]', "3", "[]"]
    assert labels(["a/b", "c"], labels="several", list_separator="/") == ['["a", "b"]', "c"]
    assert labels(["950", "1,200"], labels="decimal_point") == ["950", "1200"]
    assert labels(["950", "1,200"], labels="decimal_comma") == ["950", "1.200"]
    assert labels(["4,27", ["b", "a"], ["a", "b"]], labels="as_written") == ["4,27", "a, b", "a, b"]


def test_a_list_of_class_numbers_gets_its_names(tmp_path):
    features = {"text": datasets.Value("string"), "label": datasets.List(datasets.ClassLabel(names=["a", "b", "c"]))}
    dataset = datasets.Dataset.from_dict({"text": ["t"], "label": [[0, 2]]}, datasets.Features(features))
    dataset.to_parquet(tmp_path / "t.parquet")
    for source in (dataset, tmp_path / "t.parquet"):
        assert read(source, LABELS) == [("t", '["a", "c"]')]


@pytest.mark.parametrize("seed", range(200))
def test_numbers_in_one_locale_come_back_equal_or_are_refused(seed, save):
    rng = random.Random(seed)
    (thousands, decimal), places = LOCALES[rng.choice(list(LOCALES))], rng.choice([0, 1, 2, 3, None])
    numbers = [rng.choice([1, 1, -1]) * rng.random() * 10 ** rng.randint(0, 7) for _ in range(rng.randint(1, 5))]
    cells = [f"{each:,.{rng.randint(0, 3) if places is None else places}f}" for each in numbers]
    written = [cell.translate(str.maketrans({",": thousands, ".": decimal})) for cell in cells]
    csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t")).writerows(
        [["text", "label"], *(["t", each] for each in written)]
    )
    try:
        found = [as_quantity(label) for _, label in read(save("t.csv", text.getvalue()), LABELS)]
    except UserError as error:
        assert "data.labels=" in str(error)
    else:
        assert found == [float(cell.replace(",", "")) for cell in cells]


def test_fasttext_lines_are_read(save):
    path = save("cooking.train", "__label__soup How much salt?\n\nIs it done? __label__bread\n")
    assert read(path, LABELS) == [("How much salt?", "soup"), ("Is it done?", "bread")]
    assert read(save("t.txt", "__label__soup __label__salt Salt?\n"), LABELS) == [("Salt?", '["salt", "soup"]')]


def labels_of(save, cells, version=READING_VERSION):
    path = save("t.tsv", "text\tlabel\n" + "".join(f"text {at}\t{cell}\n" for at, cell in enumerate(cells)))
    return list(read_table(path, LABELS, reading=Reading(version)).rows["label"])


@pytest.mark.parametrize(
    ("cell", "beside", "number"),
    [
        ("(27.74)", "3.5", -27.74),
        ("27.74-", "3.5", -27.74),
        ("−27.74", "3.5", -27.74),
        ("–27.74", "3.5", -27.74),
        ("- 27.74", "3.5", -27.74),
        ("（27.74）", "3.5", -27.74),
        ("\u200e-27.74", "3.5", -27.74),
        ("($1,200.50)", "$3.50", -1200.5),
        (" $ (1,200.50)", "$3.50", -1200.5),
        (" $ -   ", "$3.50", 0),
        ("(1,200)", "3.5", -1200),
        ("1.200,50- €", "3,50 €", -1200.5),
        ("−1 200,5", "3,5", -1200.5),
        ("(15%)", "3%", -0.15),
        ("(120)", "340", -120),
        ("3,500", "(1,200.50)", 3500),
    ],
)
def test_a_negative_number_is_read_as_sheets_show_it(cell, beside, number, save):
    assert as_quantity(labels_of(save, [cell, beside])[0]) == number


@pytest.mark.parametrize("classes", [["(1)", "(2)", "other"], ["2-", "2", "2+"], ["-", "+"], ["1-2", "3-4"]])
def test_classes_that_look_negative_keep_their_names(classes, save):
    assert labels_of(save, classes) == classes


def test_a_stored_run_keeps_its_reading_of_a_negative_number(save):
    assert labels_of(save, ["(27.74)", "3.5"], version=4) == ["(27.74)", "3.5"]


@pytest.mark.parametrize(
    "shown", ["#,##0.00;(#,##0.00)", "0.00;[Red]0.00", "0.00;0.00-", '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)']
)
def test_a_workbooks_negative_number_keeps_its_sign_in_any_format(shown, tmp_path):
    book = openpyxl.Workbook()
    for row in [["text", "label"], ["loss", -1200.5], ["gain", 3.5]]:
        book.active.append(row)
    book.active["B2"].number_format = book.active["B3"].number_format = shown
    book.save(tmp_path / "t.xlsx")
    assert [as_quantity(label) for label in read_table(tmp_path / "t.xlsx", LABELS).rows["label"]] == [-1200.5, 3.5]
