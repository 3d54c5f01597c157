"""Turn a message into JSON fields that are always valid."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import Extract

RECIPE = Recipe(
    model=Pretrained("HuggingFaceTB/SmolLM2-135M"),
    data=Data(
        columns={"text": str, "fields": object, "other_columns": dict},  # Those are context, or objective.fields.
        optional=("fields", "other_columns"),
        inputs=("text", "other_columns"),
        unit="line",
        sample="orders.jsonl",
        eval_limit=300,
    ),
    objective=Extract(
        encoder="sentence-transformers/all-MiniLM-L6-v2",  # Where the fields can be tagged.
        multilingual_encoder="FacebookAI/xlm-roberta-base",
        small_model="google/flan-t5-small",
    ),
    training={"learning_rate": 3e-4, "num_train_epochs": 1, "per_device_train_batch_size": 16, "warmup_steps": 0.1},
)
