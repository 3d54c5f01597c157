"""Tune GPT-2 on Wikipedia, and measure sliding-window perplexity."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import CausalLM

RECIPE = Recipe(
    model=Pretrained("openai-community/gpt2"),
    data=Data(
        columns={"text": str},
        hub="wikimedia/wikipedia:20231101.en",
        hub_rows=40,  # The first articles are long. Set data.limit for more.
        sample="articles.jsonl",
        public="--data wikimedia/wikipedia:20231101.en data.limit=200",
        eval_size=0.2,
        eval_limit=50,
    ),
    objective=CausalLM(max_length=1024, metrics=["bits_per_byte", "word_perplexity"]),
    training={"learning_rate": 1e-4, "num_train_epochs": 1, "per_device_train_batch_size": 2, "warmup_steps": 0.1},
)
