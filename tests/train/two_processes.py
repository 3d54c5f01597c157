"""One step on seven rows, for torchrun to start twice."""

import sys
from pathlib import Path

import torch

from hfrecipes.cli.process import linger_at_exit
from hfrecipes.train import trainer as trainer_module
from tests import tiny
from tests.train.test_trainer import LENGTHS, build

if __name__ == "__main__":
    linger_at_exit()
    folder = Path(sys.argv[1])
    trainer_module.token_budget = lambda *_, half: 30  # The ranks then run different numbers of passes.
    for family in ("gpt2", "bert", "t5"):
        model, rows = tiny.model_for(family), tiny.random_examples(family, LENGTHS[:7])
        sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "per_device_eval_batch_size": 2}
        trainer = build(model, rows, folder, **sizes)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        if trainer.is_world_process_zero():
            found = {"weights": model.state_dict(), "eval_loss": before, "loss": trainer.state.log_history[0]["loss"]}
            torch.save(found, folder / f"{family}.pt")
