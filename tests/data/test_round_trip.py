"""What we write as a sheet is read back as it was."""

import csv
import random
import re

import pytest

from hfrecipes.api.sheets import write_sheet
from hfrecipes.data.inputs import InputRow, read_inputs
from hfrecipes.data.records import Reading
from hfrecipes.data.table import read_table
from hfrecipes.generate.batches import Generation
from hfrecipes.generate.bulk import OutputFile
from tests.data.specs import LABELS

PIECES = [*"'''=+-@ \t\n\",;|5a", "é", "好", "cmd", "SUM(A1)", "007", "1.5"]


def generated(path, header, rows):
    cells = [dict(zip(header, row, strict=True)) for row in rows]
    output = OutputFile(path, header, 1)
    output.write([Generation("", "=1+1", "ok", columns=each) for each in cells])
    assert output.resume(InputRow(each, {}, "", None) for each in cells) == len(rows)


def audited(path, header, rows):
    write_sheet(path, [header, *rows], mark_utf8=True)


@pytest.mark.parametrize(
    ("write", "name"), [(generated, "t.csv"), (generated, "t.tsv"), (audited, "t.csv"), (audited, "t.xlsx")]
)
def test_no_cell_changes_and_none_is_a_formula(write, name, tmp_path):
    header = ["text", "label", "@note"]
    for seed in range(40):
        rng, path = random.Random(seed), tmp_path / f"{seed}{name}"
        rows = [["".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in header] for _ in range(rng.choice([1, 9]))]
        rows = [row for row in rows if all(cell.strip() for cell in row)] or [["@a", "+ve", "'=b"]]
        write(path, header, rows)
        assert [[row.cells[column] for column in header] for row in read_inputs(path, LABELS)] == rows, seed
        if name != "t.xlsx":
            with path.open(newline="", encoding="utf-8-sig") as file:
                cells = [cell for row in csv.reader(file, delimiter="," if name == "t.csv" else "\t") for cell in row]
            assert not [cell for cell in cells if re.match(r"\s*([=@]|[-+].*[a-zA-Z(])", cell)]


def test_training_reads_our_sheet_as_it_was_and_a_stored_run_as_it_began(tmp_path):
    audited(tmp_path / "t.csv", ["text", "label"], [["@support it is late", "+ve"], ["'tis fine", "-ve"]])
    rows = read_table(tmp_path / "t.csv", LABELS).rows
    assert (list(rows["text"]), list(rows["label"])) == (["@support it is late", "'tis fine"], ["+ve", "-ve"])
    assert list(read_table(tmp_path / "t.csv", LABELS, reading=Reading(4)).rows["label"]) == ["'+ve", "'-ve"]
