"""Describe each row of a spreadsheet, and keep to its facts."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import TableToText

RECIPE = Recipe(
    model=Pretrained("google/flan-t5-small"),
    data=Data(
        columns={"facts": dict, "text": str},  # The facts are all other columns, or those in data.inputs.
        sample="catalogue.jsonl",
        eval_limit=300,
    ),
    objective=TableToText(
        metrics=["faithful", "facts_missing", "facts_invented", "bleu"],
        generation={"num_beams": 4},
    ),
    training={"learning_rate": 1e-3, "num_train_epochs": 3, "per_device_train_batch_size": 16, "warmup_steps": 0.05},
)
