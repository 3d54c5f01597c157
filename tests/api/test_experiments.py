"""Findings, and the commands that look at runs."""

import csv
import io
import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import transformers as tf
from huggingface_hub import ModelCard

import hfrecipes
from hfrecipes.api import sweep
from tests import tiny

NOTES = tiny.sample_rows("notes.jsonl")[:60]
QUICK = {"max_steps": 6, "warmup_steps": 0, "disable_tqdm": True, "objective.generation.max_new_tokens": 8}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, rate, scored in (("still", 0, NOTES[30:]), ("moved", 3e-3, NOTES[30:]), ("leaky", 3e-3, NOTES[20:50])):
        settings = QUICK | {"learning_rate": rate, "save_steps": 2, "save_total_limit": 3}
        hfrecipes.run(
            "causal_lm", NOTES[:30], eval_data=scored, model=tiny_model("gpt2"), output=root / name, **settings
        )
    return root


def test_the_unigram_baseline_equals_a_direct_count(runs, tiny_model):
    tokenizer = tf.AutoTokenizer.from_pretrained(tiny_model("gpt2"))
    counts = Counter(
        token for row in NOTES[:30] for token in [*tokenizer(row["text"])["input_ids"][1:], tokenizer.eos_token_id]
    )
    scored = [token for row in NOTES[30:] for token in tokenizer(row["text"])["input_ids"][1:]]
    shares = [(counts[token] + len(counts) / len(tokenizer)) / (counts.total() + len(counts)) for token in scored]
    metrics = hfrecipes.load(runs / "still").metrics
    assert metrics["base"]["baseline_perplexity"] == pytest.approx(math.exp(-sum(map(math.log, shares)) / len(shares)))
    assert (metrics["verdict"]["result"], metrics["verdict"]["rivals"][0]["result"]) == ("unclear", "worse")


def test_the_score_is_that_of_the_rows_that_did_not_leak(runs):
    run = hfrecipes.load(runs / "leaky")
    clean, alone = run.metrics["tuned"], run.evaluate(NOTES[30:50])
    assert (run.metrics["data"]["leaked"], run.metrics["data"]["eval_rows"]) == (10, 20)
    assert clean == pytest.approx({name: alone[name] for name in clean}, rel=1e-5)


def test_memorising_is_reported_as_copying_and_overfitting(tiny_model, tmp_path):
    rows = [{"source": f"note {at}", "target": "the bees came home to the old hive before the rain"} for at in range(4)]
    scored = [{"source": "note 9", "target": row["text"]} for row in NOTES[:2]]
    settings = {"num_train_epochs": 40, "learning_rate": 2e-2, "disable_tqdm": True}
    run = hfrecipes.run(
        "text2text", rows, eval_data=scored, model=tiny_model("llama"), output=tmp_path / "r", **settings
    )
    assert run.metrics["copying"]["share"] > 0.8
    assert run.metrics["verdict"]["warnings"][0].startswith("Overfitting")


def test_runs_lists_and_sorts(runs, cli):
    table = cli("runs", runs, "--sort", "loss", "--reverse").out.splitlines()
    assert ("learning_rate" in table[0], "max_steps" in table[0], "still" in table[1]) == (True, False, True)
    listed, rows = (
        json.loads(cli("runs", runs, "--json").out),
        list(csv.DictReader(io.StringIO(cli("runs", runs, "--csv").out))),
    )
    assert [float(row["bits_per_byte"]) for row in rows] == [run["tuned"]["bits_per_byte"] for run in listed]
    assert "Did you mean loss" in cli("runs", runs, "--sort", "los").err


def test_compare_ranks_runs_on_the_same_rows_and_no_others(runs, cli):
    found = json.loads(cli("compare", runs / "still", runs / "moved", "--json", "--output", "c.html").out)
    assert (found["settings"], found["verdict"]["result"]) == ({"learning_rate": [0, 3e-3]}, "better")
    assert found["verdict"]["difference"] == pytest.approx(
        found["tuned"][1]["bits_per_byte"] - found["tuned"][0]["bits_per_byte"]
    )
    assert Path("c.html").read_text().count("stroke-width: 1.5") == 2 * 4  # Each line, and its key.
    refused = cli("compare", runs / "moved", runs / "leaky")
    assert (refused.code, "different data" in refused.err, "--eval-data" in refused.out) == (2, True, True)


@pytest.mark.parametrize("documents", [1, 30])
def test_models_with_different_tokenizers_are_ranked_by_bits_per_byte(documents, runs, cli, tmp_path):
    other = tmp_path / "characters"
    hfrecipes.run(
        "pretrain_gpt", NOTES, model={"width": 16, "depth": 1, "vocabulary": "characters"}, output=other, **QUICK
    )
    rows = NOTES[30:] if documents > 1 else [{"text": "\n\n".join(row["text"] for row in NOTES[30:])}]
    words = [
        "eval",
        "wiki_ppl",
        "--data",
        tiny.write_rows(tmp_path / "a.jsonl", rows),
        "objective.max_length=64",
        "--json",
    ]
    models = [word for model in (other, runs / "still", runs / "moved") for word in ("--model", model)]
    result = cli(*words, *models, "--output", "rows.csv")
    best, *rest = json.loads(result.out)["models"]
    assert "different tokenizers" in result.err
    for each in rest:
        assert each["verdict"]["difference"] == pytest.approx(each["bits_per_byte"] - best["bits_per_byte"])
        assert each["verdict"]["interval"][0] < each["verdict"]["difference"] < each["verdict"]["interval"][1]
    assert rest[-1]["verdict"]["result"] == "worse"
    assert len(Path("rows.csv").read_text().splitlines()) == 1 + 3 * documents


def test_replay_adds_a_curve_on_new_data_and_with_a_new_metric(runs, cli, tmp_path):
    run = shutil.copytree(runs / "moved", tmp_path / "run")
    recipe = run / "recipe.py"
    recipe.write_text(recipe.read_text().replace('["bits_per_byte"]', '["word_perplexity"]'))
    for _ in range(2):
        curve = json.loads(
            cli("replay", run, "--data", tiny.write_rows(tmp_path / "new.jsonl", NOTES[:5]), "--json").out
        )
    assert [each["step"] for each in curve] == [2, 4, 6]
    assert curve[0]["word_perplexity"] > curve[2]["word_perplexity"]
    assert (run / "log.jsonl").read_text().count('"replay": "new.jsonl"') == 3
    assert "word_perplexity" in (run / "report.html").read_text()


@pytest.mark.slow
def test_a_sweep_survives_a_failed_member_and_resumes(cli, tiny_model, monkeypatch):
    words = [
        "sweep",
        "mlm",
        "--model",
        tiny_model("bert"),
        "max_steps=3",
        "data.eval_limit=12",
        "warmup_steps=0",
        "--json",
    ]
    statuses = [run["status"] for run in json.loads(cli(*words, "learning_rate=1e30,1e-3").out)]
    assert statuses == ["failed", "done"]
    assert cli(*words, "learning_rate=1e30,1e-3").code == 2
    monkeypatch.setattr(sweep, "_run", lambda words: cli("run", *words).code)  # The same, without the wait.
    before = Path("runs/mlm-sweep/learning_rate=1e-3/run.json").stat().st_mtime_ns
    table = cli(*words[:-1], "learning_rate=1e-3,0,-1", "--resume").out.splitlines()
    assert [line.split()[2] for line in table[1:3]] == ["done", "done"]
    assert "failed" in table[3]
    assert Path("runs/mlm-sweep/learning_rate=1e-3/run.json").stat().st_mtime_ns == before


def test_tensorboard_gets_the_logs_figures_and_the_card_the_bases_licence(tiny_model, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    base = Path(shutil.copytree(tiny_model("gpt2"), tmp_path / "base"))
    (base / "README.md").write_text("---\nlicense: mit\n---\n")
    run = hfrecipes.run(
        "causal_lm", NOTES, model=base, output=tmp_path / "run", report_to="tensorboard", logging_steps=2, **QUICK
    )
    log = [json.loads(line) for line in (run.path / "log.jsonl").read_text().splitlines()]
    board = events.EventAccumulator(str(next(run.path.rglob("events.out.*")).parent)).Reload()
    assert [each.value for each in board.Scalars("train/perplexity")] == pytest.approx(
        [e["perplexity"] for e in log[:3]]
    )
    assert ModelCard.load(run.path / "model" / "README.md").data.license == "mit"
