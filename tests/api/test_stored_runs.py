"""Runs that release e91596c stored. It wrote each one unbroken, and two of them stopped at step 3 as well.

The tickets come twice, once with "Re:", and one of them is longer than the model's window.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hfrecipes

STORED = Path(__file__).parents[1] / "fixtures" / "reading_4"


@pytest.fixture(autouse=True)
def stored_runs(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def validation_losses(run):
    entries = map(json.loads, Path(run, "log.jsonl").read_text().splitlines())
    return {each["step"]: each["eval_loss"] for each in entries if "eval_loss" in each and "export" not in each}


@pytest.mark.parametrize("name", ["classify", "several_labels", "tag"])
def test_a_finished_run_gives_the_outputs_and_scores_that_it_gave(cli, name):
    run, expected = hfrecipes.load(name), json.loads(Path("outputs.json").read_text())[name]
    for found, stored in zip(run.generate([each["input"] for each in expected]), expected, strict=True):
        assert (found.output, found.status) == (stored["output"], stored["status"])
        if name != "tag":  # That release gave a tagger none.
            assert found.confidence == pytest.approx(stored.get("confidence"), abs=1e-3)
    scores = run.evaluate()
    assert {key: scores[key] for key in run.metrics["tuned"]} == pytest.approx(run.metrics["tuned"], rel=1e-4)
    assert cli("compare", name, name).code == 0


@pytest.mark.parametrize("name", ["classify", "tag"])
def test_a_stopped_run_resumes_on_its_own_rows_to_the_same_weights(cli, name):
    stopped = f"{name}_stopped"
    resumed = cli("run", f"{stopped}/recipe.py", "--output", stopped, "--resume")
    assert (resumed.code, "Resuming from step 3." in resumed.err) == (0, True), resumed.err
    assert Path(stopped, "held_out.jsonl").read_text() == Path(name, "held_out.jsonl").read_text()
    # The export is of an early checkpoint, so the curve stands for the steps after it.
    assert validation_losses(stopped) == pytest.approx(validation_losses(name), abs=1e-3)
    found, unbroken = (load_file(f"{run}/model/model.safetensors") for run in (stopped, name))
    assert found.keys() == unbroken.keys()
    for key in unbroken:
        if not key.endswith("key.bias"):  # It has no gradient but rounding, which Adam scales up.
            torch.testing.assert_close(found[key], unbroken[key], rtol=0, atol=1e-3)
