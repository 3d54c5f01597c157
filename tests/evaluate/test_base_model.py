"""The base model's cached scores are those that scoring it again would give."""

import shutil
import uuid
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import hfrecipes
from hfrecipes.api.plan import Planner
from hfrecipes.api.request import RunRequest, open_recipe
from hfrecipes.data import store
from hfrecipes.evaluate import base_model
from hfrecipes.runs import writing
from hfrecipes.tasks.base import load_for_use
from tests import tiny
from tests.shared_runs import QUIET

ROWS = tiny.sample_rows("sentences.jsonl")[::12]
TRAIN, SCORED = ROWS[:12], ROWS[12:15]
KEYWORDS = open_recipe("keywords2text").recipe


@pytest.fixture(autouse=True)
def scorings(monkeypatch):
    """One entry for each time that a base model is scored, from an empty cache."""
    calls, score = [], base_model.score
    monkeypatch.setattr(store, "SCORES", f"scores-{uuid.uuid4().hex}-")
    monkeypatch.setattr(base_model, "score", lambda *given, **named: calls.append(1) or score(*given, **named))
    return calls


@pytest.fixture
def cache_file(tiny_model):
    def of(recipe="keywords2text", train=TRAIN, scored=SCORED, **settings):
        settings = {"model.name": tiny_model("t5"), "use_cpu": True, **settings}
        plan = Planner(RunRequest(open_recipe(recipe), settings, train, scored)).plan()
        return base_model._cache_file(load_for_use(plan.task, plan.device), plan.splits)

    return of


@pytest.mark.parametrize(("recipe", "family"), [("keywords2text", "t5"), ("tag", "bert")])
def test_a_second_run_gives_the_same_files_without_scoring_the_base(recipe, family, scorings, tiny_model, tmp_path):
    settings = {"model": tiny_model(family), "max_steps": 2, "data.limit": 20, "data.eval_limit": 4, **QUIET}
    first, second = (hfrecipes.run(recipe, output=tmp_path / name, **settings) for name in "ab")
    assert len(scorings) == 1
    for name in ("base.json", "samples.jsonl", "scores.json", "model/model.safetensors"):
        assert (first.path / name).read_bytes() == (second.path / name).read_bytes()

    (stored,) = store.cache_folder().glob(f"{store.SCORES}*/base.json")
    stored.write_bytes(stored.read_bytes()[:100])
    third = hfrecipes.run(recipe, output=tmp_path / "c", **settings)
    assert len(scorings) == 2
    assert (third.path / "base.json").read_bytes() == (first.path / "base.json").read_bytes()


def test_a_run_goes_on_when_another_stores_the_same_scores_at_that_moment(tiny_model, tmp_path, monkeypatch):
    def sync(path):
        if path.parent.name.startswith(store.SCORES):
            path.replace(path.with_name("base.json"))

    monkeypatch.setattr(writing, "_sync", sync)
    run = hfrecipes.run("keywords2text", TRAIN, model=tiny_model("t5"), output=tmp_path / "a", max_steps=1, **QUIET)
    assert run.metrics["base"]["loss"] > 0


def test_how_a_run_trains_has_no_part_in_the_key(cache_file):
    assert cache_file() == cache_file(learning_rate=1.0, num_train_epochs=9, **{"lora.r": 4}) is not None


def test_all_else_has(cache_file, tiny_model, tmp_path, monkeypatch):
    def other_mapper(row):
        return KEYWORDS.mapper(row) | {"target": row["text"].upper()}

    folder = shutil.copytree(tiny_model("t5"), tmp_path / "model")
    files = [cache_file(), cache_file(**{"model.name": str(folder)})]
    weights = load_file(folder / "model.safetensors")
    weights["decoder.final_layer_norm.weight"][0] += torch.finfo(torch.float32).eps
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    files += [
        cache_file(**{"model.name": str(folder)}),
        cache_file(train=[*TRAIN[:-1], ROWS[16]]),
        cache_file(scored=[*SCORED[:-1], ROWS[16]]),
        cache_file(replace(KEYWORDS, mapper=other_mapper)),
        cache_file(seed=1),
        cache_file(label_smoothing_factor=0.1),
        cache_file(**{"objective.generation.num_beams": 2}),
        cache_file(**{"objective.constrained": False}),
    ]
    (tmp_path / "sacrebleu-9.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    files.append(cache_file())
    assert len(set(files) - {None}) == len(files)


@pytest.mark.parametrize(
    ("bundled", "own"),
    [
        ("=TextToText(", '=type("Own", (TextToText,), {"__module__": __name__})('),
        ("=Keywords(", '=type("Own", (Keywords,), {"__module__": __name__})('),
        ('"bleu"', "brevity"),
        ("metrics=", "checker=brevity, metrics="),
    ],
)
def test_a_score_that_a_users_code_has_a_part_in_is_never_cached(bundled, own, cache_file, tmp_path):
    source = open_recipe("keywords2text").source.replace(bundled, own)
    (path := tmp_path / "own.py").write_text("def brevity(output, row):\n    return len(output) < 20\n" + source)
    assert cache_file(path) is None
