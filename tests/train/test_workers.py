"""The data loader's workers as macOS and Windows start them: new processes, which get everything by pickle."""

import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import hfrecipes
from benchmarks.gpu.check import FAMILIES
from hfrecipes.recipe.catalog import bundled_names, find_recipe, load_recipe
from hfrecipes.recipe.spec import Scratch
from hfrecipes.train.workers import Collator
from tests import tiny
from tests.api.test_faults import weights
from tests.tasks.helpers import SCRATCH, batch_of, plan_for

OWN_RECIPE = """
from dataclasses import dataclass
from beside import shout
from hfrecipes import Data, Recipe
from hfrecipes.objectives import CausalLM

@dataclass(frozen=True, kw_only=True)
class Own(CausalLM):
    def collate(self, examples, spec):
        return super().collate(examples, spec)

RECIPE = Recipe(
    model="none", data=Data(columns={"text": str}, sample="notes.jsonl"), objective=Own(),
    mapper=lambda row: {"text": shout(row["text"])}, training={},
)
"""
WORKER = """
import pickle
sent = pickle.load(open("sent", "rb"))
pickle.dump({name: collate([rows[0], rows[1]]) for name, (rows, collate) in sent.items()}, open("batches", "wb"))
"""


def test_a_new_process_makes_the_same_batches_for_every_recipe_and_for_a_users_own(tiny_model, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "beside.py").write_text("def shout(text):\n    return text.upper()\n")
    (tmp_path / "mine" / "own.py").write_text(OWN_RECIPE)
    examples = {}
    for name in [*bundled_names(), str(tmp_path / "mine" / "own.py")]:
        recipe = load_recipe(find_recipe(name)).recipe
        model = (
            SCRATCH if isinstance(recipe.model, Scratch) else {"model.name": tiny_model(FAMILIES.get(name, "llama"))}
        )
        rows = tiny.sample_rows(recipe.data.sample)
        examples[name] = plan_for(name, rows[:: len(rows) // 12], **model).train
        examples[name].epoch = 1
    (tmp_path / "sent").write_bytes(
        ForkingPickler.dumps({name: (own, Collator(own)) for name, own in examples.items()})
    )
    subprocess.run([sys.executable, "-c", WORKER], cwd=tmp_path, check=True)
    expected = {name: batch_of(own, [0, 1]) for name, own in examples.items()}
    torch.testing.assert_close(pickle.loads((tmp_path / "batches").read_bytes()), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_spawned_workers_train_to_the_same_weights(tiny_model, tmp_path):
    settings = {"model": tiny_model("bert"), "max_steps": 2, "data.limit": 40, "data.eval_limit": 2}
    workers = {"dataloader_num_workers": 1, "dataloader_multiprocessing_context": "spawn"}
    hfrecipes.run("mlm", output=tmp_path / "alone", **settings)
    hfrecipes.run("mlm", output=tmp_path / "spawned", **settings, **workers)
    torch.testing.assert_close(weights(tmp_path / "spawned"), weights(tmp_path / "alone"), rtol=0, atol=0)
