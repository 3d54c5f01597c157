"""A run as the model of another recipe, and a run that a YAML file describes whole."""

import json

import openpyxl
import pytest

import hfrecipes
from hfrecipes import UserError
from tests import tiny

QUICK = {"max_steps": 2, "data.limit": 8, "data.eval_limit": 2, "disable_tqdm": True}
RANDOM_HEAD = {"objective.head": "random"}


def test_a_masked_run_becomes_a_classifier_and_is_refused_by_a_causal_recipe(tiny_model, tmp_path, caplog):
    caplog.set_level("INFO")
    adapted = hfrecipes.run("mlm", model=tiny_model("bert"), output=tmp_path / "mlm", **QUICK)
    classifier = hfrecipes.run("classify", model=adapted.path, output=tmp_path / "classify", **QUICK, **RANDOM_HEAD)
    assert "gets a new head" in caplog.text
    assert classifier.generate("my parcel is late")[0].output in ("account", "billing", "delivery", "returns")
    with pytest.raises(UserError, match=r"is a masked model.*or the recipe classify, prune, mlm"):
        hfrecipes.run("chat", model=adapted.path, **QUICK)


@pytest.mark.slow
def test_a_gpt_from_scratch_becomes_a_poet(tmp_path, caplog):
    caplog.set_level("INFO")
    base = hfrecipes.run("pretrain_gpt", model={"width": 32, "depth": 1}, output=tmp_path / "gpt", **QUICK)
    assert "random weights" in caplog.text
    couplets = [poem for poem in tiny.sample_rows("poems.jsonl") if len(poem["lines"]) == 2]
    poet = hfrecipes.run("poetry", couplets, model=base.path, output=tmp_path / "poet", **QUICK)
    assert poet.metrics["tuned"]["form_valid"] == 1
    with pytest.raises(UserError, match=r"is a causal model.*or the recipe causal_lm"):
        hfrecipes.run("coherence", model=base.path, **QUICK)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_yaml_file_drives_text2text_from_a_sheet(family, tiny_model, tmp_path, cli):
    (job := tmp_path / "job").mkdir()
    book = openpyxl.Workbook()
    sheet = book.create_sheet("scenes")
    sheet.append(["Scene", "Colours"])
    for row in tiny.sample_rows("scenes.jsonl")[:30]:
        sheet.append([row["source"], row["target"]])
    book.save(job / "scenes.xlsx")
    (job / "job.yaml").write_text(
        f"model: {tiny_model(family)}\noutput: out\nmax_steps: 4\neval_steps: 2\n"
        "data:\n  file: scenes.xlsx\n  sheet: scenes\n  prompt: 'Colours of {Scene}'\n  columns:\n    target: Colours\n"
    )
    result = cli("run", "text2text", "--config", job / "job.yaml", "--json")
    assert result.code == 0, result.err
    assert {"exact_match", "set_f1", "bleu"} <= json.loads(result.out)["tuned"].keys()
    log = [json.loads(line) for line in (tmp_path / "out" / "log.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in log if "eval_loss" in entry] == [2, 4, 4]
    assert json.loads(cli("generate", "out", "a red barn", "--json").out)["input"] == "Colours of a red barn"
