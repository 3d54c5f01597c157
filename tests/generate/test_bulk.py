import csv
import json

import pytest

from hfrecipes.escaping import as_cell
from hfrecipes.generate.output_file import column_names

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
