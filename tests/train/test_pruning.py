import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import hfrecipes
from hfrecipes import Pruning, UserError
from hfrecipes.train.pruning import _zero_smallest, schedule
from tests import tiny

TICKETS = tiny.sample_rows("tickets.jsonl")[:40]
QUICK = {"max_steps": 20, "learning_rate": 3e-3, "disable_tqdm": True, "per_device_train_batch_size": 4}


def zeros(folder):
    return {name: weight == 0 for name, weight in load_file(folder / "model.safetensors").items() if weight.ndim == 2}


def test_sparsity_rises_on_a_cubic_to_its_final_value():
    rounds = schedule(Pruning(sparsity=0.8, start=0.2, end=0.6), 1000)
    assert (min(rounds), rounds[400], max(rounds), rounds[600]) == (210, pytest.approx(0.8 * 7 / 8), 600, 0.8)
    assert schedule(Pruning(sparsity=0.5), 1) == {1: 0.5}


def test_the_smallest_weights_go():
    weight = torch.tensor([[-3.0, 0.1, 2.0], [-0.2, 0.5, -1.0]])
    _zero_smallest(weight, 3)
    assert weight.tolist() == [[-3, 0, 2], [0, 0, -1]]


@pytest.mark.parametrize(
    ("recipe", "family", "body"), [("prune", "distilbert", ".layer."), ("causal_lm", "gpt2", ".h.")]
)
@pytest.mark.slow_except("prune")
def test_the_export_has_real_zeros_in_its_body_alone(recipe, family, body, tiny_model, tmp_path):
    # A fitted head has zeros of its own, for the units that no row lights.
    settings = QUICK | {"pruning.sparsity": 0.6} | ({"objective.head": "random"} if recipe == "prune" else {})
    run = hfrecipes.run(recipe, TICKETS, model=tiny_model(family), output=tmp_path / "run", **settings)
    shares = {name: float(mask.float().mean()) for name, mask in zeros(run.path / "model").items()}
    assert [share for name, share in shares.items() if body in name] == pytest.approx(
        [0.6] * (12 if recipe == "prune" else 8), abs=2e-3
    )
    assert max(share for name, share in shares.items() if body not in name) < 0.01
    assert (run.metrics["base"]["sparsity"], run.metrics["tuned"]["sparsity"]) == pytest.approx((0, 0.6), abs=2e-3)
    assert "no faster" in (run.path / "model" / "README.md").read_text()


def test_a_denser_checkpoint_is_never_kept_as_the_best(tiny_model, tmp_path):
    # The worst training loss comes first, so that is what this run would like to keep.
    settings = QUICK | {"eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    run = hfrecipes.run(
        "prune", TICKETS, eval_data=TICKETS, model=tiny_model("bert"), output=tmp_path / "r", **settings
    )
    state = json.loads((run.path / "checkpoints" / "checkpoint-20" / "trainer_state.json").read_text())
    assert state["best_global_step"] >= 14
    assert run.metrics["tuned"]["sparsity"] == pytest.approx(0.7, abs=2e-3)


@pytest.mark.parametrize("step", [8, 16])
@pytest.mark.slow
def test_the_mask_survives_a_resume(step, tiny_model, tmp_path):
    settings = QUICK | {
        "save_steps": 4,
        "save_total_limit": 9,
        "load_best_model_at_end": False,
        "model": tiny_model("bert"),
    }
    whole = hfrecipes.run("prune", TICKETS, output=tmp_path / "whole", **settings)
    broken = shutil.copytree(whole.path, tmp_path / "broken")
    for path in [broken / "model", *(broken / "checkpoints" / f"checkpoint-{at}" for at in range(step + 4, 21, 4))]:
        shutil.rmtree(path)
    (broken / "run.json").write_text((broken / "run.json").read_text().replace('"done"', '"stopped"'))
    hfrecipes.run("prune", TICKETS, output=broken, resume=True, **settings)
    weights = [load_file(folder / "model" / "model.safetensors") for folder in (whole.path, broken)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_pruning_with_lora_is_refused(tiny_model):
    with pytest.raises(UserError, match="fill the pruned zeros"):
        hfrecipes.run("prune", TICKETS, model=tiny_model("bert"), lora=True)
