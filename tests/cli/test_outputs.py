"""No command writes over a file of the user's, and one that cannot write says where and why."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import openpyxl
import pytest

import hfrecipes

TEXTS = ["the parcel is late", "charged twice", "the van never came", "refund my card", "lost in the post", "a bad fee"]
LABELLED = "text,label\n" + "".join(f"{text} {n},{'ab'[n % 2]}\n" for n, text in enumerate(TEXTS * 4))


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    (folder / "rows.csv").write_text(LABELLED)
    return hfrecipes.run("classify", folder, model=tiny_model("bert"), output=folder / "run", max_steps=1).path


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("in/new.csv", "in/new.csv"),
        ("in/new.csv", "in/../in/new.csv"),
        ("in/new.csv", "soft.csv"),
        ("soft.csv", "in/new.csv"),
        ("in/new.csv", "hard.csv"),
        ("in", "hard.csv"),
        ("in", "in/out.csv"),
        ("in/*.csv", "in/out.csv"),
    ],
)
def test_no_output_is_an_input(data, output, resume, run, cli):
    Path("in").mkdir()
    Path("in/new.csv").write_bytes(b"id,text\r1,late\r2,lost\r")
    Path("soft.csv").symlink_to("in/new.csv")
    os.link("in/new.csv", "hard.csv")
    before = files()
    result = cli("generate", run, "--data", data, "--output", output, *resume)
    assert (result.code, "read as an input" in result.err, "--resume" in result.err) == (2, True, False)
    assert files() == before


@pytest.mark.parametrize("command", ["audit", "eval"])
def test_a_sheet_is_written_neither_over_its_data_nor_among_it(command, run, cli):
    Path("in").mkdir()
    Path("in/rows.csv").write_text(LABELLED)
    before = files()
    for output in ("in/rows.csv", "in/sheet.csv"):
        assert cli(command, run, "--data", "in", "--output", output).code == 2
    assert files() == before


def test_a_run_in_the_folder_of_its_data_is_not_read_as_data(run, cli):
    assert cli("generate", run, "--data", run.parent, "--json").out.count("\n") == 24


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.xlsx"])
@pytest.mark.parametrize("had_a_job", [False, True])
def test_only_what_a_job_wrote_is_resumed(name, had_a_job, run, cli):
    command = ["generate", run, "late", "--output", name]
    if had_a_job:
        assert cli(*command).code == 0
    Path(name).write_text('{"text": "late"}')
    before = files()
    assert cli(*command, "--resume").code == 2
    assert files() == before
    assert had_a_job or "--resume" not in cli(*command).err


def test_what_the_user_added_to_an_output_is_never_cut(run, cli):
    cli("generate", run, "late", "--output", "out.csv")
    cli("generate", run, "late", "--output", "out.xlsx")
    with Path("out.csv").open("a") as file:
        file.write("my own note")
    book = openpyxl.load_workbook("out.xlsx")
    book.active["B2"] = "corrected"
    book.save("out.xlsx")
    before = files()
    for name in ("out.csv", "out.xlsx"):
        for inputs in (["late"], ["late", "lost"]):
            assert cli("generate", run, *inputs, "--output", name, "--resume").code == 2
    assert files() == before


def test_a_comparison_replaces_only_another(run, cli):
    Path("notes.html").write_text("mine")
    assert cli("compare", run, run, "--output", "notes.html").code == 2
    assert Path("notes.html").read_text() == "mine"
    assert [cli("compare", run, run, "--output", "new.html").code for _ in range(2)] == [0, 0]


@contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # A late import would leave half a .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "words",
    [
        "copy classify out.py",
        "compare RUN RUN --output out.html",
        "generate RUN --data wide.csv --output out.csv",
        "generate RUN --data wide.csv --output out.xlsx",
        "audit RUN --data wide.csv --output out.csv",
        "audit RUN --data wide.csv --output out.xlsx",
    ],
)
def test_a_file_past_the_size_limit_is_named_with_the_cause(words, run, cli):
    Path("wide.csv").write_text("note," + LABELLED.replace("\n", f"\n{'x' * 9000},", 24))
    with files_of_at_most(100_000 if "wide" in words else 500):
        result = cli(*words.replace("RUN", str(run)).split())
    assert result.code == 2
    assert words.split()[-1] in result.err and "File too large" in result.err


def test_a_temporary_file_past_the_size_limit_is_named_too(run, cli):
    cli("audit", run)  # The rows are then in the cache, and only their tokens are written.
    with files_of_at_most(1000):
        result = cli("audit", run)
    assert (result.code, tempfile.gettempdir() in result.err, "File too large" in result.err) == (2, True, True)


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_an_export_past_the_size_limit_is_named_with_the_cause(cli, tiny_model):
    settings = ["data.limit=4", "data.eval_limit=1", "max_steps=1", "objective.max_length=16"]
    assert cli("run", "causal_lm", "--model", tiny_model("llama"), "--output", "run", *settings).code == 0
    with files_of_at_most(30_000):
        result = cli("export", "run", "--to", "gguf", "--quantize", "f16")
    assert (result.code, "gguf-f16: File too large" in result.err) == (2, True), result.err
    assert not list(Path("run/exports").iterdir())
