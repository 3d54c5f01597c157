"""Kills, signals, full disks and other ways in which a run can end."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hfrecipes
from hfrecipes.api import finetune, lifecycle
from hfrecipes.runs.folder import RunFolder
from hfrecipes.train.callbacks import ProgressBar
from hfrecipes.train.trainer import RecipeTrainer
from tests import tiny

NOTES = tiny.sample_rows("notes.jsonl")[:27]


def weights(folder):
    return load_file(Path(folder) / "model" / "model.safetensors")


def record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


def assert_same_run(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)
    assert (Path(first) / "log.jsonl").read_text() == (Path(second) / "log.jsonl").read_text()


@pytest.fixture
def words(tiny_model, tmp_path):
    """Nine steps with dropout, three to an epoch, and the best of three evaluations kept."""
    tiny.write_rows(tmp_path / "notes.jsonl", NOTES)
    model = tiny_model("bert", hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1)
    settings = ["per_device_train_batch_size=8", "logging_steps=2", "load_best_model_at_end=true"]
    return ["run", "mlm", "--model", model, "--data", "notes.jsonl", *settings]


def at_step(monkeypatch, step, action):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step + 1 == step:
            action()

    monkeypatch.setattr(ProgressBar, "on_step_begin", on_step_begin, raising=False)


@pytest.mark.parametrize(
    ("step", "number", "code"), [(3, signal.SIGINT, 130), (5, signal.SIGTERM, 143), (9, signal.SIGINT, 130)]
)
@pytest.mark.slow_except("143")
def test_a_signal_saves_the_step_and_prints_the_command_that_resumes(step, number, code, cli, words, monkeypatch):
    cli(*words, "--output", "whole")
    with monkeypatch.context() as patch:
        at_step(patch, step, lambda: signal.raise_signal(number))
        stopped = cli(*words, "--output", "broken")
    assert (stopped.code, record("broken")["status"]) == (code, "stopped")
    assert "The run was stopped" in Path("broken/report.html").read_text()
    command = stopped.err.partition("To go on: ")[2].split()
    assert f"Resuming from step {step}." in cli(*command[command.index("run") :]).err
    assert_same_run("whole", "broken")


def test_a_second_ctrl_c_leaves_at_once(cli, words, monkeypatch):
    at_step(monkeypatch, 2, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert cli(*words, "--output", "run").code == 130
    assert not list(Path("run").glob("checkpoints/*"))


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.pt", "manifest.json"])
@pytest.mark.slow_except("optimizer")
def test_a_damaged_checkpoint_is_skipped_with_a_notice(name, cli, words):
    words = [*words, "save_total_limit=3"]
    cli(*words, "--output", "whole")
    shutil.copytree("whole", "broken")
    Path("broken/run.json").write_text(Path("whole/run.json").read_text().replace('"done"', '"running"'))
    assert RunFolder(Path("broken")).status() == "killed"
    damaged = Path("broken/checkpoints/checkpoint-9") / name
    content = damaged.read_bytes()
    damaged.write_bytes(content[:-9] + b"\7" * 9 if name == "model.safetensors" else content[: len(content) // 2])
    said = cli(*words, "--output", "broken", "--resume").err
    assert "checkpoint-9, which is damaged" in said
    assert "Resuming from step 6." in said
    assert_same_run("whole", "broken")


def test_a_run_killed_during_a_save_resumes_and_a_second_process_is_kept_out(cli, words, tmp_path):
    words = [*words, "eval_steps=1", "num_train_epochs=5"]
    command = [sys.executable, "-m", "hfrecipes", *words, "--output", "broken"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "broken/checkpoints/.checkpoint-4.partial").exists() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(signal.SIGSTOP)
        refusals = [cli(*words, "--output", "broken", *resume) for resume in ([], ["--resume"])]
        process.kill()
    assert [(each.code, "Another process" in each.err) for each in refusals] == [(2, True)] * 2
    assert cli(*words, "--output", "broken", "--resume").code == cli(*words, "--output", "whole").code == 0
    assert_same_run("whole", "broken")


@pytest.mark.parametrize(
    ("error", "said"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "is full. Step 3 is saved."),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Out of memory. Step 3 is saved."),
    ],
)
def test_a_fault_in_a_save_leaves_the_last_checkpoint_whole(error, said, cli, words, monkeypatch):
    save = RecipeTrainer._save_optimizer_and_scheduler

    def failing(self, folder):
        if self.state.global_step == 6:
            raise error
        save(self, folder)

    with monkeypatch.context() as patch:
        patch.setattr(RecipeTrainer, "_save_optimizer_and_scheduler", failing)
        result = cli(*words, "--output", "run")
    assert (result.code, said in result.err, record("run")["status"]) == (1, True, "failed")
    assert os.listdir("run/checkpoints") == ["checkpoint-3"]  # noqa: PTH208
    assert said in Path("run/report.html").read_text()
    assert "Resuming from step 3." in cli(*words, "--output", "run", "--resume").err


def test_a_real_write_error_is_reported_with_its_cause(cli, words, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # A late import would leave half a .pyc file.
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # The weights fit, and the optimizer does not.
    try:
        result = cli(*words, "--output", "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.code, "A file in run is too large" in result.err) == (1, True)


def test_a_failure_after_training_never_costs_the_model_or_shows_a_token(cli, words, monkeypatch, tmp_path):
    def fail(*args):
        raise RuntimeError(f"no luck with hf_{'a' * 30}")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(finetune, "write_findings", fail)
        cli(*words, "--output", "run")
    before = weights("run")
    assert record("run")["error"] == "no luck with hf_…"
    monkeypatch.setattr(lifecycle, "write_report", fail)
    monkeypatch.setenv("HF_TOKEN", f"hf_{'b' * 30}")
    assert (cli(*words, "--output", "run", "--resume").code, record("run")["status"]) == (0, "done")
    torch.testing.assert_close(weights("run"), before, rtol=0, atol=0)
    assert not [path for path in Path("run").rglob("*.*") if b"hf_bbbb" in path.read_bytes()]


@pytest.mark.parametrize(("schedule", "keeps_moments"), [("linear", False), ("constant", True)])
def test_a_finished_run_goes_on_for_longer(schedule, keeps_moments, cli, words):
    words = [*words, f"lr_scheduler_type={schedule}", "warmup_steps=0", "save_total_limit=3"]
    cli(*words, "--output", "run")
    moments = [torch.load(f"run/checkpoints/checkpoint-{step}/optimizer.pt")["state"] for step in (6, 9)]
    assert list(map(bool, moments)) == [True, keeps_moments]
    metrics = json.loads(cli(*words, "--output", "run", "--resume", "max_steps=11", "--json").out)
    assert metrics["train"]["steps"] == 11


def test_early_stopping_ends_the_run_and_keeps_the_best(tiny_model, tmp_path):
    settings = {
        "early_stopping_patience": 2,
        "eval_steps": 3,
        "max_steps": 90,
        "learning_rate": 3e-2,
        "warmup_steps": 0,
    }
    run = hfrecipes.run(
        "causal_lm", NOTES[:2], eval_data=NOTES[2:6], model=tiny_model("gpt2"), output=tmp_path / "r", **settings
    )
    effort = run.metrics["train"]
    assert effort["steps"] == effort["best_step"] + 6 < 90
    assert [each.step for each in RunFolder(run.path).checkpoints.all()] == [effort["best_step"], effort["steps"]]
    assert run.metrics["data"]["dropped"] == {"held out to pick the checkpoint": 1}


def test_running_out_of_gpu_memory_halves_the_budget_and_takes_the_same_step(cli, words, monkeypatch, tiny_model):
    words = [*words, "--model", tiny_model("bert"), "gradient_accumulation_steps=2", "optim=sgd", "learning_rate=0.1"]
    words += ["bf16=false"]  # In bf16, the two orders of adding would round differently.
    cli(*words, "--output", "whole")
    accumulate, calls = RecipeTrainer._accumulate, []

    def limited(self, model, batch, count):
        calls.append(accumulate(self, model, batch, count))
        if len(calls) == 2:  # After its gradient has been added, in the middle of a step.
            raise torch.OutOfMemoryError
        return calls[-1]

    monkeypatch.setattr(RecipeTrainer, "_accumulate", limited)
    assert "Going on with the same examples" in cli(*words, "--output", "halved").err
    torch.testing.assert_close(weights("halved"), weights("whole"), rtol=1e-4, atol=1e-6)
    assert RunFolder(Path("halved")).checkpoints.all()[-1].progress()["token_budget"] < 1000


def test_a_models_own_code_runs_only_with_the_flag(cli, tiny_model, tmp_path):
    folder = Path(shutil.copytree(tiny_model("gpt2"), tmp_path / "own"))
    (folder / "own.py").write_text(
        "import pathlib\nfrom transformers import GPT2Config, GPT2LMHeadModel\npathlib.Path('ran').touch()\n"
        "class Config(GPT2Config):\n    model_type = 'own'\nclass Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    words = ["run", "causal_lm", "--model", folder, "max_steps=1", "data.eval_limit=2"]
    refused = cli(*words)
    assert (refused.code, "--trust-remote-code" in refused.err, Path("ran").exists()) == (2, True, False)
    assert cli(*words, "--trust-remote-code").code == 0
    assert cli("generate", "runs/causal_lm", "The").code == 2
    assert cli("generate", "runs/causal_lm", "The", "model.trust_remote_code=false").code == 2


def test_a_run_of_format_1_opens_scores_generates_and_goes_on(cli, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1", "old")
    stored = hfrecipes.load("old").metrics
    assert json.loads(cli("eval", "old", "--json").out)["loss"] == pytest.approx(stored["tuned"]["loss"], rel=1e-4)
    assert json.loads(cli("replay", "old", "--json").out)[-1]["loss"] == pytest.approx(
        stored["tuned"]["loss"], rel=1e-4
    )
    assert cli("generate", "old", "The").code == cli("compare", "old", "old").code == cli("runs", ".").code == 0
    resumed = cli("run", "old/recipe.py", "--output", "old", "--resume", "max_steps=6")
    assert (resumed.code, "Resuming from step 4." in resumed.err) == (0, True), resumed.err
