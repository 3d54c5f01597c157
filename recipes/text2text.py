"""Turn any source text into a target, such as a scene into its colours."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import TextToText

RECIPE = Recipe(
    model=Pretrained("HuggingFaceTB/SmolLM2-135M"),
    data=Data(
        columns={"source": str, "target": str},
        sample="scenes.jsonl",
        public="--data databricks/databricks-dolly-15k data.limit=2000",
        eval_limit=500,
    ),
    objective=TextToText(
        small_model="google/flan-t5-small",  # In the model's place, where the rows are short and English.
        metrics=["exact_match", "set_f1", "bleu"],
    ),
    training={"learning_rate": 2e-4, "num_train_epochs": 3, "per_device_train_batch_size": 16, "warmup_steps": 0.1},
)
