"""Teach a language model the style and subject of your text."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import CausalLM

RECIPE = Recipe(
    model=Pretrained("HuggingFaceTB/SmolLM2-135M"),
    data=Data(
        columns={"text": str},
        sample="stories.jsonl",
        public="--data roneneldan/TinyStories data.limit=2000",
        eval_size=0.2,
        eval_limit=200,
    ),
    objective=CausalLM(max_length=512, metrics=["bits_per_byte"]),
    training={
        "learning_rate": 1e-4,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "fewest_steps": 40,
        "warmup_steps": 0.1,
    },
)
