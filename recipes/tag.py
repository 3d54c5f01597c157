"""Mark names, dates or any other spans in a text."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import Tag

RECIPE = Recipe(
    model=Pretrained("FacebookAI/roberta-base"),
    data=Data(
        columns={"text": str, "spans": object, "tokens": list},  # Or tokens with tags, or a CoNLL file.
        optional=("tokens",),
        unit="line",
        sample="diary.jsonl",
        eval_limit=2000,
    ),
    objective=Tag(max_length=256, multilingual_encoder="FacebookAI/xlm-roberta-base"),
    training={
        "learning_rate": 5e-5,
        "weight_decay": 0.01,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 16,
        "warmup_steps": 0.1,
    },
)
