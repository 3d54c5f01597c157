"""Adapt an encoder to your domain by filling in masked words."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import MaskedLM

RECIPE = Recipe(
    model=Pretrained("distilbert/distilbert-base-uncased"),
    data=Data(
        columns={"text": str},
        cut_at="auto",  # A file of reviews is a row a line.
        sample="notes.jsonl",
        public="--data Salesforce/wikitext:wikitext-2-raw-v1 data.limit=2000",
        eval_size=0.2,
        eval_limit=1000,
    ),
    objective=MaskedLM(max_length=256),
    training={"learning_rate": 1e-4, "num_train_epochs": 3, "per_device_train_batch_size": 16, "warmup_steps": 0.1},
)
