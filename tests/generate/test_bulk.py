import csv
import json

import openpyxl
import pytest

from hfrecipes.generate.bulk import column_names
from hfrecipes.terminal import as_cell

ROWS = [
    {"id": "007", "keywords": "dog, ball", "brand": 'Acme, "Ltd"\nLeeds', "status": "new"},
    {"id": "008", "keywords": "", "brand": "NA", "status": ""},
    {"id": "009", "keywords": "rain", "brand": "Café", "status": "old"},
    {"id": "010", "keywords": ", ".join(f"zq{n}x" for n in range(30)), "brand": "-5", "status": ""},
    {"id": "011", "keywords": "cat, roof", "brand": "", "status": ""},
]


@pytest.fixture
def job(cli, tiny_model, tmp_path):
    with (tmp_path / "new.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(ROWS[0]))
        writer.writeheader()
        writer.writerows(ROWS)
    words = ["keywords2text", "--model", tiny_model("t5"), "--data", "new.csv", "--max-new-tokens", "12"]
    return lambda *more: cli("generate", *words, "--batch-size", "2", *more)


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file)) if path.suffix == ".csv" else [json.loads(line) for line in file]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_every_row_and_column_comes_back_in_order_with_a_status(name, job, tmp_path):
    assert job("--output", name).code == 0
    written = read(tmp_path / name)
    assert [[row[key] for key in ("id", "keywords", "brand", "input_status")] for row in written] == [
        list(row.values()) for row in ROWS
    ]
    assert [row["status"] == "refused" for row in written] == [False, True, False, True, False]
    assert all(bool(row["note"]) and not row["output"] for row in written if row["status"] == "refused")
    assert "rain" in written[2]["output"].lower()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_job_cut_at_any_byte_resumes_to_the_same_file(name, job, tmp_path):
    job("--output", name, "--samples", "2", "--beams", "2")
    whole = (tmp_path / name).read_bytes()
    for size in (5, whole.index(b"Leeds"), whole.index("é".encode()) + 1, len(whole) - 1, len(whole)):
        (tmp_path / name).write_bytes(whole[:size])
        result = job("--output", name, "--samples", "2", "--beams", "2", "--resume")
        assert (tmp_path / name).read_bytes() == whole
        assert "4 refused" in result.out


def test_rows_are_on_disk_before_the_job_ends_and_sampling_resumes_alike(job, tmp_path, monkeypatch):
    from hfrecipes.objectives import TextToText

    job("--output", "whole.csv", "--temperature", "1", "--seed", "1")
    predict = TextToText.predict

    def interrupted(self, model, spec, rows, options):
        if rows[0]["keywords"] == ["cat", "roof"]:
            raise KeyboardInterrupt
        return predict(self, model, spec, rows, options)

    with monkeypatch.context() as patch:
        patch.setattr(TextToText, "predict", interrupted)
        assert job("--output", "out.csv", "--temperature", "1", "--seed", "1").code == 130
    assert len(read(tmp_path / "out.csv")) == 4
    job("--output", "out.csv", "--temperature", "1", "--seed", "1", "--resume")
    assert read(tmp_path / "out.csv") == read(tmp_path / "whole.csv")


def test_an_existing_file_is_neither_overwritten_nor_resumed_with_other_rows(job, tmp_path):
    job("--output", "out.csv")
    before = (tmp_path / "out.csv").read_bytes()
    assert "already exists" in job("--output", "out.csv").err
    (tmp_path / "new.csv").write_bytes((tmp_path / "new.csv").read_bytes().replace(b"009", b"099"))
    assert "does not match the input at row 3" in job("--output", "out.csv", "--resume").err
    assert (tmp_path / "out.csv").read_bytes() == before


def test_a_prompt_from_other_columns_reaches_the_model(job):
    lines = [json.loads(line) for line in job("--json", "data.prompt={id}: {keywords}").out.splitlines()]
    assert (lines[0]["input"], lines[0]["id"]) == ("007: dog, ball", "007")
    assert lines[0]["output"] != json.loads(job("--json").out.splitlines()[0])["output"]


def test_a_number_that_the_input_lacks_is_flagged():
    from hfrecipes.constraints import Keywords

    row = {"source": "Bottle: 500 ml", "keywords": ["500 ml"]}
    assert Keywords().note("Holds 500 ml for 24 hours.", row) == "not in the input: 24"


def test_formulas_stay_text_and_numbers_stay_numbers():
    assert [as_cell(text) for text in ("=1+1", "@x", "-cmd", "-5", "+44 20", "007")] == [
        "'=1+1",
        "'@x",
        "'-cmd",
        "-5",
        "+44 20",
        "007",
    ]


def test_no_column_is_lost_to_a_name_that_the_results_need():
    assert column_names(["output", "input_output"], ["output"]) == {
        "output": "input_input_output",
        "input_output": "input_output",
    }


@pytest.mark.parametrize("name", ["out.csv", "out.xlsx"])
def test_a_second_writer_is_refused(name, job, monkeypatch, tmp_path):
    from hfrecipes.generate.bulk import OutputFile

    write, second = OutputFile.write, []

    def meanwhile(self, batch):
        if not second:
            second.extend([None, job("--output", name), job("--output", name, "--resume")])
        write(self, batch)

    monkeypatch.setattr(OutputFile, "write", meanwhile)
    assert job("--output", name).code == 0
    assert [(each.code, "Another process" in each.err) for each in second[1:]] == [(2, True)] * 2


def test_only_the_same_job_resumes(job, tiny_model, tmp_path):
    job("--output", "out.csv", "--beams", "2")
    before = (tmp_path / "out.csv").read_bytes()
    for words, said in [
        (["--beams", "3"], "--beams=2, not 3"),
        (["--beams", "2", "--model", tiny_model("bart")], "another model"),
        (["--beams", "2", "data.prompt={brand}"], "data.prompt=None"),
    ]:
        assert said in job("--output", "out.csv", "--resume", *words).err
    assert job("--output", "out.csv", "--resume", "--beams", "2", "--batch-size", "1").code == 0
    assert (tmp_path / "out.csv").read_bytes() == before


def test_a_workbook_gets_the_users_cells_back_and_survives_a_full_disk(job, tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    for row in [["sku", "keywords", "cut", "say"], ["007", "dog", 0.15, "x"], [8, "cat", None, "a_x001B_b"]]:
        book.active.append(row)
    book.active["C2"].number_format = "0%"
    book.active["D2"].value, book.active["D2"].data_type = "=1+1", "s"
    book.save(tmp_path / "new.xlsx")
    words = ["--data", "new.xlsx", "--output", "out.xlsx"]

    write_bytes = type(tmp_path).write_bytes

    def full(self, content):
        if content.startswith(b"PK"):
            raise OSError(28, "No space left on device")
        write_bytes(self, content)

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "write_bytes", full)
        failed = job(*words)
    assert (failed.code, "No space left" in failed.err, (tmp_path / "out.xlsx").exists()) == (2, True, False)
    assert "2 of the 2 rows" in job(*words, "--resume").err
    header, first, second = openpyxl.load_workbook(tmp_path / "out.xlsx").active.iter_rows()
    assert [cell.value for cell in header] == ["sku", "keywords", "cut", "say", "output", "status", "note"]
    assert [cell.value for cell in (*first[:4], *second[:4])] == [
        "007",
        "dog",
        0.15,
        "=1+1",
        8,
        "cat",
        None,
        "a_x001B_b",
    ]
    assert (first[2].number_format, first[3].data_type, "dog" in first[4].value.lower()) == ("0%", "s", True)
    assert "already exists" in job(*words).err
    (tmp_path / "out.xlsx").unlink()
    assert job(*words).code == 0


def test_a_template_from_a_page_is_never_a_files_name(tiny_model, tmp_path):
    from hfrecipes.api.demo import _answer
    from hfrecipes.api.generating import open_generator
    from hfrecipes.api.request import resolve
    from hfrecipes.generate.options import GenerationOptions

    (tmp_path / "private.txt").write_text("my secret _")
    generator = open_generator(resolve("poetry", {}, tiny_model("llama")))
    assert "secret" not in str(_answer(generator, {}, GenerationOptions(template=str(tmp_path / "private.txt")), ""))
