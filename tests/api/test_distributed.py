"""Runs under torchrun, with gloo on this machine's loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from hfrecipes.train import runner
from tests import tiny
from tests.api import launched
from tests.api.test_faults import assert_same_run, weights

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
SCRATCH = ["model.width=32", "model.depth=2", "model.heads=2", "model.dropout=0"]
SHORT = ["objective.generation.max_new_tokens=24"]
CASES = {
    "causal_lm": ("gpt2", SHORT),
    "mlm": ("bert", ["--lora"]),
    "keywords2text": ("t5", SHORT),
    "chat": ("llama", SHORT),
    "prefer": ("llama", SHORT),
    "prune": ("distilbert", ["load_best_model_at_end=false"]),
    "electra": (None, []),
    "songnet": (None, []),
    "keywords2text_reformer": (None, [*SHORT, "objective.metrics="]),
    "coherence": ("bert", ["objective.train_encoder=true", "load_best_model_at_end=false"]),
    "next_sentence": ("bert", ["load_best_model_at_end=false"]),
    "text2text": ("gpt2", [*SHORT, "data.streaming=true", "data.limit=none", "max_steps=3", "objective.metrics="]),
    "embed": ("bert", ["data.eval_size=5"]),
    "causal_lm sharded": ("gpt2", [*SHORT, "gradient_accumulation_steps=2", "eval_steps=1"]),
    "chat sharded": ("llama", [*SHORT, "--lora", "objective.metrics=", "load_best_model_at_end=true"]),
    "keywords2text sharded": ("t5", [*SHORT, "objective.metrics="]),
    "tag sharded": ("bert", []),
}
RESEARCH = ["electra", "songnet", "keywords2text_reformer", "coherence", "next_sentence"]
SELDOM = [*RESEARCH, "causal_lm", "keywords2text sharded", "tag sharded"]


@pytest.mark.parametrize(
    "cases", [[name for name in CASES if name not in SELDOM], pytest.param(SELDOM, marks=pytest.mark.slow)]
)
def test_two_processes_equal_one_for_every_objective(cases, cli, tiny_model, tmp_path, monkeypatch):
    """Eleven rows are trained on and five scored, so that neither divides evenly."""

    def command(recipe, name, batch):
        family, extra = CASES[recipe]
        words = [
            "run",
            recipe.split()[0],
            "--output",
            f"{name}/{recipe}",
            *(["--model", tiny_model(family)] if family else SCRATCH),
        ]
        words += [
            "data.limit=11",
            "data.eval_limit=5",
            "num_train_epochs=1",
            "optim=sgd",
            "learning_rate=0.05",
            "warmup_steps=1",
        ]
        return [
            *words,
            "bf16=false",
            "use_cpu=true",
            "per_device_eval_batch_size=2",
            f"per_device_train_batch_size={batch}",
            *extra,
            *["fsdp=true"] * (name == "two" and "sharded" in recipe),
        ]

    # FSDP casts a head that LoRA trains whole, also to validate. Rounding rules out a comparison with one process.
    half = ["run", "classify", "--model", tiny_model("bert"), "--output", "half", "--lora", "fsdp=true", "bf16=true"]
    half += ["use_cpu=true", "max_steps=2", "eval_steps=1", "data.limit=24", "data.eval_limit=4"]
    (tmp_path / "commands.json").write_text(json.dumps([*(command(recipe, "two", 2) for recipe in cases), half]))
    launch = [
        *TORCHRUN,
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
        launched.__file__,
        "commands.json",
    ]
    done = subprocess.run(launch, capture_output=True, text=True, timeout=400, env=os.environ | ENVIRONMENT)
    assert done.returncode == 0, "\n".join(line for line in done.stderr.splitlines() if line.startswith("[rank"))
    assert done.stdout.count("The model is in") == len(cases) + 1
    assert len(list(tmp_path.glob("two/*/checkpoints/*/pytorch_model_fsdp.bin"))) >= sum(
        "sharded" in name for name in cases
    )
    monkeypatch.setattr(runner, "load_for_training", launched.without_dropout)
    for recipe in cases:
        assert cli(*command(recipe, "one", 4)).code == 0
        torch.testing.assert_close(
            weights(f"two/{recipe}"),
            weights(f"one/{recipe}"),
            rtol=1e-3,
            atol=2e-5,
            msg=lambda text, recipe=recipe: recipe + text,
        )
        one, two = (json.loads(Path(name, recipe, "metrics.json").read_text()) for name in ("one", "two"))
        assert two["tuned"] == pytest.approx(one["tuned"], rel=1e-3, abs=1e-5), recipe
        assert (two["scoring"], two["data"], two["train"]["processes"]) == (one["scoring"], one["data"], 2)


@pytest.mark.slow
def test_two_nodes_resume_after_one_is_killed(tiny_model, tmp_path, monkeypatch):
    """The killed run is sharded. A run that is not goes on from its own end."""
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "notes.jsonl", tiny.sample_rows("notes.jsonl")[:40])
    words = ["run", "mlm", "--model", tiny_model("bert", hidden_dropout_prob=0.1), "--data", "notes.jsonl"]
    words += ["per_device_train_batch_size=2", "save_steps=2", "save_total_limit=20", "logging_steps=3"]
    plain = [*words, "lr_scheduler_type=constant", "warmup_steps=0", "eval_strategy=no"]
    words += ["fsdp=true", "max_steps=12"]

    def start(*program):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            cluster = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
        options = {"env": os.environ | ENVIRONMENT, "stdout": subprocess.DEVNULL}
        return [subprocess.Popen([*TORCHRUN, *cluster, f"--node-rank={rank}", *program], **options) for rank in (0, 1)]

    nodes = start("-m", "hfrecipes", *words, "--output", "broken")
    while not Path("broken/checkpoints/checkpoint-4").exists() and nodes[0].poll() is None:
        time.sleep(0.005)
    for process in [*psutil.Process(nodes[1].pid).children(), nodes[1]]:
        process.kill()
    assert all(node.wait(120) for node in nodes)
    assert json.loads(Path("broken/run.json").read_text())["status"] == "failed"
    commands = [[*words, "--output", "whole"], [*words, "--output", "broken", "--resume"]]
    commands += [[*plain, "--output", "plain", "max_steps=6"], [*plain, "--output", "parts", "max_steps=3"]]
    Path("commands.json").write_text(json.dumps([*commands, [*plain, "--output", "parts", "max_steps=6", "--resume"]]))
    Path("both.py").write_text(
        "import json\nfrom hfrecipes.cli import main\nassert not any(map(main, json.load(open('commands.json'))))"
    )
    assert [node.wait(200) for node in start("both.py")] == [0, 0]
    assert_same_run("whole", "broken")
    torch.testing.assert_close(weights("parts"), weights("plain"), rtol=0, atol=0)
