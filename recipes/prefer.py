"""Teach an assistant to prefer the better of two replies."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import Prefer

RECIPE = Recipe(
    model=Pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=Data(
        columns={"prompt": str | list[dict], "chosen": str | list[dict], "rejected": str | list[dict]},
        sample="preferences.jsonl",
        public="--data HuggingFaceH4/ultrafeedback_binarized@train_prefs data.limit=1000",
        eval_size=0.25,
        eval_limit=500,
    ),
    objective=Prefer(beta=0.1),
    training={"learning_rate": 2e-5, "num_train_epochs": 1, "per_device_train_batch_size": 8, "warmup_steps": 0.1},
)
