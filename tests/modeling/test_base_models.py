"""Base models that come from the Hub."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.api.test_faults import assert_same_run, at_step

FIRST, SECOND = "1" * 40, "2" * 40


@pytest.mark.slow
def test_a_run_records_its_bases_commit_and_resumes_on_it(hub, cli, tiny_model, monkeypatch):
    commits = hub.models["acme/pinned"] = {FIRST: Path(tiny_model("llama"))}
    words = ["run", "causal_lm", "--model", "acme/pinned", "--lora", "max_steps=3", "data.limit=8"]
    assert cli(*words, "--output", "whole").code == 0
    with monkeypatch.context() as patch:
        at_step(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
        cli(*words, "--output", "broken")
    commits[SECOND] = Path(tiny_model("llama", initializer_range=0.3))
    assert cli(*words, "--output", "broken", "--resume").code == 0
    assert_same_run("whole", "broken")
    assert json.loads(Path("broken/run.json").read_text())["settings"]["model.revision"] == FIRST
    assert json.loads(Path("broken/adapter/adapter_config.json").read_text())["revision"] == FIRST
    assert cli(*words, "--output", "named", f"model.revision={FIRST}").code == 0
    assert_same_run("whole", "named")
    assert "has no revision v9" in cli(*words, "model.revision=v9").err


def test_pickled_weights_are_refused_without_asking_the_hub_to_convert_them(hub, cli, tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model("gpt2"), tmp_path / "pickled"))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    hub.models["acme/pickled"] = {FIRST: folder}
    result = cli("run", "causal_lm", "--model", "acme/pickled")
    assert (result.code, "has no safetensors weights" in result.err) == (2, True)
    assert not [each for each in hub.requests if each.startswith("POST") or "discussions" in each or "commits" in each]


@pytest.mark.parametrize(("status", "said"), [(429, "limiting your requests"), (503, "failing (HTTP 503)")])
def test_a_hub_that_is_busy_is_not_taken_for_a_wrong_name(status, said, hub, cli):
    hub.answers["acme/busy"] = status, b"<html>Later</html>"
    result = cli("run", "causal_lm", "--model", "acme/busy")
    assert (result.code, said in result.err) == (2, True), result.err


def test_an_adapter_on_the_hub_is_a_starting_point(hub, cli, tiny_model):
    tiny.write_rows(Path("notes.jsonl"), tiny.sample_rows("notes.jsonl")[:12])
    words = ["run", "causal_lm", "--data", "notes.jsonl", "max_steps=2", "learning_rate=1e-2"]
    cli(*words, "--model", tiny_model("llama"), "--lora", "--output", "first")
    hub.models["acme/adapter"] = {SECOND: Path("first/adapter").absolute()}
    assert cli(*words, "--model", "acme/adapter", "--output", "second").code == 0
    first, second = (json.loads(Path(name, "metrics.json").read_text()) for name in ("first", "second"))
    assert second["base"]["loss"] == pytest.approx(first["tuned"]["loss"], rel=1e-5)
