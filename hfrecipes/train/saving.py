"""Saves a run's checkpoints."""

from contextlib import nullcontext
from typing import Any

from peft import PeftModel

from hfrecipes import ranks
from hfrecipes.runs.checkpoints import Checkpoints
from hfrecipes.runs.writing import Json, aside_of


def save_checkpoint(trainer: Any, checkpoints: Checkpoints, progress: Json) -> None:
    """The Trainer's layout, less its random state: `StepSeeds` makes that a function of the step."""
    state, step = trainer.state, trainer.state.global_step
    best = state.best_global_step
    if best and (best == step or checkpoints.at(best).path.is_dir()):
        state.best_model_checkpoint = str(checkpoints.at(best).path)
    trainer.store_flos()
    with checkpoints.writing(step, progress) if ranks.is_main() else nullcontext():
        aside = aside_of(checkpoints.at(step).path)
        ranks.wait_for_all()
        if isinstance(trainer.model, PeftModel) and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
            # Left to itself, peft asks the Hub at every save whether the base's vocabulary has another size.
            ranks.on_main(lambda: trainer.model.save_pretrained(aside, save_embedding_layers=False))
        else:
            trainer.write_weights(str(aside))
        trainer.write_optimizer(str(aside))
        ranks.wait_for_all()
        if ranks.is_main():
            state.save_to_json(str(aside / "trainer_state.json"))
    ranks.on_main(lambda: checkpoints.rotate(trainer.args.save_total_limit, step, best))
