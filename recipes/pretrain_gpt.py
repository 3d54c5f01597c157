"""Train a small GPT and its tokenizer from scratch."""

from hfrecipes import Data, Recipe, Scratch
from hfrecipes.objectives import CausalLM

RECIPE = Recipe(
    model=Scratch("gpt2", width=256, depth=4, heads=4, dropout=0.1, context=512),
    data=Data(
        columns={"text": str},
        sample="stories.jsonl",
        public="--data roneneldan/TinyStories data.limit=20000 num_train_epochs=2",
        eval_size=0.2,
        eval_limit=200,
    ),
    objective=CausalLM(metrics=["bits_per_byte"]),
    training={
        "num_train_epochs": 20,
        "per_device_train_batch_size": 8,
        "lr_scheduler_type": "noam",
        "noam_factor": 0.25,
        "warmup_steps": 100,
        "label_smoothing_factor": 0.1,
        "adam_beta2": 0.998,
        "adam_epsilon": 1e-9,
        "max_grad_norm": 1.0,
    },
)
