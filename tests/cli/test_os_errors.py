"""Pipes, disks and folders that fail."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.api.test_faults import at_step


@pytest.fixture
def words(tiny_model):
    return ["run", "causal_lm", "--model", tiny_model("gpt2"), "data.limit=8", "data.eval_limit=2", "max_steps=3"]


@pytest.mark.slow
def test_a_run_goes_on_when_its_reader_leaves(words, tmp_path):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": tmp_path}
    with subprocess.Popen([sys.executable, "-m", "hfrecipes", *words, "--output", "run"], **options) as process:
        process.stdout.close()
    assert (process.returncode, json.loads((tmp_path / "run/run.json").read_text())["status"]) == (141, "done")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_standard_output_is_named():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "hfrecipes", "list"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr) == (
        2,
        "Error: Standard output: No space left on device. Make room, and try again.\n",
    )


def test_a_folder_that_cannot_be_written_is_named_before_any_work(cli, words, monkeypatch):
    cli(*words, "--output", "locked")
    opened, made = os.open, os.mkdir

    def refuse(path):
        if "locked" in Path(path).parts:
            raise PermissionError(errno.EACCES, "Permission denied", os.fspath(path))

    # Permissions do not hold for root, which tests often run as.
    monkeypatch.setattr(
        os, "open", lambda path, flags, *a, **k: (flags & os.O_CREAT and refuse(path)) or opened(path, flags, *a, **k)
    )
    monkeypatch.setattr(Path, "write_bytes", lambda path, *a, **k: refuse(path))
    monkeypatch.setattr(os, "mkdir", lambda path, *a, **k: refuse(path) or made(path, *a, **k))
    for command in (
        ["eval", "locked", "--output", "locked/scores.csv"],
        ["generate", "locked", "a", "--output", "locked/out.csv", "--resume"],
        ["replay", "locked"],
        ["copy", "chat", "locked/new/mine.py"],
    ):
        result = cli(*command)
        assert (result.code, "Permission denied" in result.err, "Scoring" in result.err) == (2, True, False), command


def test_a_damaged_export_is_made_again(cli, words):
    cli(*words, "--output", "run")
    path = Path("run/model/model.safetensors")
    whole = path.read_bytes()
    for damaged in (whole[:-100], whole[:-4] + b"four"):
        path.write_bytes(damaged)
        assert "is damaged" in cli(*words, "--output", "run", "--resume").err
        assert path.read_bytes() == whole
    assert "already finished" in cli(*words, "--output", "run", "--resume").err


@pytest.mark.parametrize("again", [[], ["--model", "../base"]])
@pytest.mark.slow_except("again1")
def test_a_run_on_a_relative_path_resumes_from_another_folder(again, cli, words, tmp_path, monkeypatch):
    import shutil
    import signal

    shutil.copytree(words[3], "base")
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
        assert cli(*words, "--model", "./base", "--lora", "--output", "run").code == 143
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "Resuming from step 2" in cli("run", "causal_lm", "--output", "../run", "--resume", *again).err
    assert load_file("../run/model/model.safetensors") and cli("replay", "../run").code == 0
