"""A run says when it will end, and `--minutes` fits its schedule into a budget. The clock is the tests' own."""

import json
import logging
import re
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

import hfrecipes
from hfrecipes import UserError, clock, threads
from hfrecipes.api import budget, finetune, plan
from hfrecipes.api.request import gather_request
from hfrecipes.data.split import size_of
from hfrecipes.evaluate.cost import JudgingCost
from hfrecipes.modeling.hardware import standing_in_for_gpu
from hfrecipes.runs.folder import RunFolder
from hfrecipes.stages.probe import fit_heads
from hfrecipes.terminal import progress_bar
from tests import tiny

ROWS = [{"source": " ".join(row["keywords"]), "target": row["text"]} for row in tiny.sample_rows("sentences.jsonl")]
QUICK = {"learning_rate": 1e-3, "warmup_steps": 0, "logging_steps": 1, "disable_tqdm": True, "bf16": False}
QUICK |= {"objective.metrics": "", "objective.generation.max_new_tokens": 2, "per_device_train_batch_size": 4}


class Steps(TrainerCallback):
    """Each takes a second, and two from `slow_from` on."""

    def __init__(self, time, slow_from=1000, stop_at=None):
        self.time, self.slow_from, self.stop_at = time, slow_from, stop_at

    def on_step_begin(self, args, state, control, **kwargs):
        self.time.now += 1 if state.global_step < self.slow_from else 2
        if state.global_step == self.stop_at:
            raise KeyboardInterrupt


@pytest.fixture
def time(monkeypatch):
    own = SimpleNamespace(now=0.0, thread_time=lambda: 0.0)
    own.monotonic = lambda: own.now
    monkeypatch.setattr(clock, "time", own)
    monkeypatch.setattr(budget, "judging_cost", lambda model, scored: JudgingCost(1e-5, 0.1, 0, None, None))
    return own


@pytest.fixture
def train(tiny_model, tmp_path):
    return lambda name, **more: hfrecipes.run(
        "text2text", ROWS, model=tiny_model("gpt2"), output=tmp_path / name, **QUICK, **more
    )


def rates(run):
    return [entry["learning_rate"] for entry in RunFolder(run.path).read_lines("log.jsonl") if "learning_rate" in entry]


def test_the_rate_has_decayed_within_the_budget_though_the_machine_slows(train, time):
    run = train("run", minutes=2, callbacks=[Steps(time, slow_from=30)])
    assert 108 < time.now <= 120 and run.metrics["train"]["steps"] < 80
    assert rates(run) == sorted(rates(run), reverse=True) and rates(run)[-1] < 0.05 * rates(run)[0]


def test_a_gpus_slow_first_steps_do_not_hurry_the_schedule(train, time):
    class Compiling(Steps):
        def on_step_begin(self, args, state, control, **kwargs):
            self.time.now += 20 if state.global_step < 2 else 0.1

    with standing_in_for_gpu():
        fitted = train("fitted", minutes=2, max_steps=20, callbacks=[Compiling(time)])
    assert rates(fitted) == pytest.approx([1e-3 * (1 - step / 20) for step in range(20)])


def test_a_resume_on_a_gpu_keeps_the_pace_of_the_schedule(train, time):
    with standing_in_for_gpu():
        with pytest.raises(KeyboardInterrupt):
            train("run", minutes=1, max_steps=200, save_steps=10, callbacks=[Steps(time, stop_at=25)])
        found = rates(train("run", minutes=1, max_steps=200, save_steps=10, resume=True))
    falls = [before - after for before, after in pairwise(found[18:25])]
    assert len(found) < 60 and falls == pytest.approx([falls[0]] * 6, rel=0.05)


def test_an_ample_budget_changes_nothing_and_the_end_is_announced(train, time, caplog):
    with caplog.at_level(logging.INFO, "hfrecipes"):
        runs = [
            train(name, max_steps=20, callbacks=[Steps(time)], **more)
            for name, more in [("a", {}), ("b", {"minutes": 9})]
        ]
    torch.testing.assert_close(*(load_file(run.path / "model" / "model.safetensors") for run in runs), rtol=0, atol=0)
    assert re.findall(r"end in about (\d+) seconds", caplog.text) == ["19", "19"]  # 16 steps, and 3 s to finish.


@pytest.mark.parametrize(
    ("settings", "fewest", "most"),
    [
        ({}, 45, 45),
        ({"minutes": 1.5}, 80, 90),
        ({"minutes": 9}, 135, 135),
        ({"minutes": 9, "num_train_epochs": 1}, 15, 15),
    ],
)
def test_a_tagger_spends_spare_minutes_on_more_epochs(settings, fewest, most, tiny_model, tmp_path, time, monkeypatch):
    monkeypatch.setattr("hfrecipes.tasks.tag.task._STEPS", 45)
    rows = tiny.sample_rows("diary.jsonl")
    given = {"eval_data": rows[60:66], "model": tiny_model("bert"), "output": tmp_path / "run", **settings}
    run = hfrecipes.run(
        "tag", rows[:60], per_device_train_batch_size=4, logging_steps=1, callbacks=[Steps(time)], **given
    )
    assert fewest <= run.metrics["train"]["steps"] <= most and rates(run)[-1] < 0.1 * max(rates(run))


def test_a_resumed_run_goes_on_to_the_step_that_the_clock_chose(train, time, tmp_path):
    whole = train("whole", minutes=0.5, callbacks=[Steps(time)])
    with pytest.raises(KeyboardInterrupt):
        train("parts", minutes=0.5, save_steps=10, callbacks=[Steps(time, stop_at=12)])
    resumed = train("parts", resume=True, callbacks=[Steps(time, slow_from=0)])
    assert resumed.metrics["train"]["steps"] == whole.metrics["train"]["steps"] < 30
    assert rates(resumed) == pytest.approx(rates(whole))


def test_the_rows_are_cut_to_the_budget_and_too_little_says_the_least(train, time, monkeypatch):
    monkeypatch.setattr(budget, "judging_cost", lambda model, scored: JudgingCost(0.01, 16, 0, None, None))
    with pytest.raises(UserError, match=r"Give at least ([\d.]+),") as refusal:
        train("no", minutes=0.5)
    least = float(re.search(r"at least ([\d.]+),", str(refusal.value))[1])
    run = train("run", minutes=least, callbacks=[Steps(time)])
    chosen = json.loads((run.path / "run.json").read_text())["overrides"]
    assert run.metrics["data"]["eval_rows"] == chosen["data.eval_limit"] < 40
    assert run.metrics["data"]["train_rows"] == chosen["data.limit"] < 150
    assert train("run", resume=True).metrics == run.metrics


def test_a_tight_budget_scores_ten_passages_of_a_document(tiny_model, tmp_path, time, monkeypatch):
    """Each takes 3 s to score, so that thirty would not fit."""
    monkeypatch.setattr(
        budget, "judging_cost", lambda model, scored: JudgingCost(1e-6, 3 * size_of(scored.table), 0, None, None)
    )
    (path := tmp_path / "book.txt").write_text(" ".join(f"{row['target']} {at}." for at in range(40) for row in ROWS))
    request = gather_request("causal_lm", {"minutes": 1}, data=path, model=tiny_model("gpt2"))
    assert plan.Planner(request).plan().chosen["data.eval_limit"] == 10


@pytest.mark.parametrize(("given", "inputs"), [({}, 30), ({"data.eval_size": 0.5}, None)])
def test_a_tight_budget_scores_thirty_inputs_or_the_size_that_was_given(given, inputs, tiny_model, time, monkeypatch):
    """Each input has four references, and takes a second to answer."""
    monkeypatch.setattr(
        budget,
        "judging_cost",
        lambda model, scored: JudgingCost(1e-6, len(set(scored.table.column("source"))), 0, None, None),
    )
    rows = [row | {"target": f"{row['target']} {at}"} for row in ROWS for at in range(4)]
    request = gather_request("text2text", {"minutes": 1, **given}, data=rows, model=tiny_model("gpt2"))
    if inputs:
        assert len(set(plan.Planner(request).plan().scored.table.column("source"))) == inputs
    else:
        with pytest.raises(UserError, match="too little"):
            plan.Planner(request).plan()


def test_the_budget_reckons_with_the_length_that_replies_may_have(tiny_model, time, monkeypatch):
    limits = []

    def cost(model, scored):
        limits.append(model.generation_config.max_new_tokens)
        return JudgingCost(1e-6, 1, 0, None, None)

    monkeypatch.setattr(budget, "judging_cost", cost)
    monkeypatch.setattr("hfrecipes.objectives.Prefer.least_reply_tokens", 512)
    planned = plan.Planner(gather_request("prefer", {"minutes": 1}, model=tiny_model("gpt2"))).plan()
    assert limits == [planned.recipe.objective.generation["max_new_tokens"]] == [512]


def test_a_classifier_whose_rows_were_cut_resumes_on_the_same_rows(tiny_model, monkeypatch):
    monkeypatch.setattr(plan, "row_limits", lambda *_: {"data.limit": 40})
    settings = {"minutes": 1, "objective.tune": True}
    request = gather_request("classify", settings, data=tiny.sample_rows("tickets.jsonl"), model=tiny_model("bert"))
    first = plan.Planner(request).plan()
    record = finetune._record(request, first)
    again = plan.Planner(replace(request, settings=record.overrides, earlier=record)).plan()
    assert len(first.train) == 40 and first.train.table.rows.to_list() == again.train.table.rows.to_list()


def test_a_classifier_keeps_its_head_where_no_time_is_left_to_tune(tiny_model, tmp_path, time, monkeypatch):
    def slowly(state, folder):
        time.now += 100
        return fit_heads(state, folder)

    monkeypatch.setattr("hfrecipes.stages.pipeline.fit_heads", slowly)
    settings = {"minutes": 1, "objective.head": "fitted", "objective.tune": True, "disable_tqdm": True}
    run = hfrecipes.run(
        "classify",
        tiny.sample_rows("tickets.jsonl")[:60],
        model=tiny_model("bert"),
        output=tmp_path / "run",
        **settings,
    )
    kept = [stage for stage in run.metrics["stages"] if stage["kept"]]
    assert run.metrics["train"]["steps"] == 0 and kept[-1]["score"] == run.evaluate()["accuracy"]


def test_a_part_shows_the_time_left_of_the_whole(time):
    with clock.timed_run(), progress_bar("Tuned model", 10) as bar:
        time.now, clock.run_clock().expected = 60, 239
        assert re.fullmatch(r"Tuned model 0/10 +25%\|.*\| 02:59 left in all", str(bar))


@pytest.mark.parametrize(
    ("quota", "own", "expected"),
    [
        ("max 100000", {}, {"GOMP_SPINCOUNT": str(threads.SPINS)}),
        ("150000 100000", {"GOMP_SPINCOUNT": "7"}, {"GOMP_SPINCOUNT": "7", "OMP_NUM_THREADS": "2"}),
        ("150000 100000", {"OMP_WAIT_POLICY": "ACTIVE", "OMP_NUM_THREADS": "5"}, {}),
    ],
)
def test_threads_follow_a_quota_and_the_users_own_settings(quota, own, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu.max").write_text(quota + "\n")
    monkeypatch.setattr(threads, "QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(threads.os, "cpu_count", lambda: 64)
    monkeypatch.setattr(threads.os, "environ", dict(own))
    threads.share_the_cores()
    found = threads.os.environ
    monkeypatch.undo()
    assert found == own | expected | {"OPENBLAS_THREAD_TIMEOUT": "20"}
