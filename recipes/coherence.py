"""Score how well each sentence follows from those before it."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import Coherence

RECIPE = Recipe(
    model=Pretrained("sentence-transformers/all-MiniLM-L6-v2"),
    data=Data(
        columns={"text": str},
        sample="guides.jsonl",
        public="--data wikimedia/wikipedia:20231101.en data.limit=200",
        eval_size=0.2,
        eval_limit=200,
    ),
    objective=Coherence(max_length=128, train_encoder=False),
    training={
        "learning_rate": 3e-4,
        "weight_decay": 0.01,
        "num_train_epochs": 12,
        "per_device_train_batch_size": 8,
        "warmup_steps": 0.1,
        "load_best_model_at_end": True,
    },
)
