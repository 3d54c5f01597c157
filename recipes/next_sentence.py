"""Rank candidates for the sentence that comes next."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import NextSentence

RECIPE = Recipe(
    model=Pretrained("sentence-transformers/all-MiniLM-L6-v2"),
    data=Data(
        columns={"text": str},
        sample="guides.jsonl",
        public="--data wikimedia/wikipedia:20231101.en data.limit=200",
        eval_size=0.2,
        eval_limit=200,
    ),
    objective=NextSentence(max_length=128, candidates=100),
    training={
        "learning_rate": 3e-4,
        "weight_decay": 0.01,
        "num_train_epochs": 8,
        "per_device_train_batch_size": 8,
        "warmup_steps": 0.1,
        "load_best_model_at_end": True,
        "metric_for_best_model": "mrr",  # It overfits within a few epochs, so even a small file spares rows to pick.
    },
)
