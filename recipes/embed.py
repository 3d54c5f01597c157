"""Search your own documents by meaning."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import Embed

RECIPE = Recipe(
    model=Pretrained("sentence-transformers/all-MiniLM-L6-v2"),
    data=Data(
        columns={"passage": str, "query": str, "negatives": object},  # Rows with the same first column stay together.
        optional=("negatives",),
        inputs=("query",),
        unit="line",
        sample="help.jsonl",
        eval_size=0.25,
        eval_limit=2000,
    ),
    objective=Embed(multilingual_encoder="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"),
    training={"learning_rate": 1e-4, "num_train_epochs": 3, "per_device_train_batch_size": 32, "warmup_steps": 0.1},
)
