"""Cells are read as the sheet shows them."""

import datetime
import zipfile

import openpyxl
import pytest

from hfrecipes import UserError
from hfrecipes.data.inputs import read_inputs
from hfrecipes.data.table import read_table
from hfrecipes.data.workbooks import formatted
from tests.data.specs import LABELS, PAIRS, read


def workbook(path, rows, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(path)
    return path


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(changed := path.with_name("changed.xlsx"), "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return changed


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.15, "0%", "15%"),
        (0.1234, "0.0%", "12.3%"),
        (1200.5, '"$"#,##0.00', "$1,200.50"),
        (1200.5, "#,##0.00\\ [$€-407]", "1,200.50 €"),
        (-1200, "#,##0_);[Red](#,##0)", "(1,200)"),
        (-2.5, "0", "-3"),
        (7, "000", "007"),
        (2.5, '0.## "kg"', "2.5 kg"),
        (1.1 + 2.2, "General", "3.3"),
        (1234.5, "0.00E+00", "1234.5"),
        (0.5, "# ?/?", "0.5"),
    ],
)
def test_a_number_is_shown_in_its_format(value, number_format, shown):
    assert formatted(value, number_format) == shown


def test_errors_merged_cells_formats_and_unsaved_formulas(tmp_path):
    def change(sheet):
        sheet.merge_cells("B2:B3")
        sheet["B4"].number_format, sheet["B5"].number_format = "0%", "#,##0"

    rows = [
        ["a", "fruit"],
        ["b"],
        ["c", 0.15],
        ["d", 1200],
        ["e", "#N/A"],
        ["f", "=B2"],
        [datetime.date(2024, 1, 2), "x"],
    ]
    path = workbook(tmp_path / "t.xlsx", [["text", "label"], *rows], change)
    assert read(path, LABELS) == [("a", "fruit"), ("b", "fruit"), ("c", "15%"), ("d", "1200"), ("2024-01-02", "x")]
    error, formula = read_table(path, LABELS).dropped
    assert "spreadsheet error #N/A" in error and "formula with no saved value" in formula


def test_an_error_in_a_csv_file_is_no_text_either(save):
    assert read(save("t.csv", "source,target\na,b\nc,#REF!\n"), PAIRS) == [("a", "b")]


def test_far_cells_and_rows_cost_nothing(tmp_path):
    def change(sheet):
        sheet["XFD2"].number_format = "0%"

    path = workbook(tmp_path / "t.xlsx", [["source", "target"], ["a", "b"], ["c", "d"]], change)
    far = rewritten(path, b'<row r="3"', b'<row r="2000000000"')
    assert list(read_table(far, PAIRS).rows["_place"]) == ["changed.xlsx, row 2", "changed.xlsx, row 2000000000"]
    with pytest.raises(UserError, match=r"changed\.xlsx has a row 2,000,000,000"):
        list(read_inputs(far, PAIRS))


def test_a_strict_workbook_is_refused_by_name(tmp_path):
    path = workbook(tmp_path / "t.xlsx", [["source", "target"]])
    strict = rewritten(path, b"schemas.openxmlformats.org/officeDocument/2006", b"purl.oclc.org/ooxml/officeDocument")
    with pytest.raises(UserError, match="Strict Open XML"):
        read(strict, PAIRS)
