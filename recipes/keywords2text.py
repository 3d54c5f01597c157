"""Write a sentence that uses every given keyword."""

from hfrecipes import Data, Pretrained, Recipe, Row
from hfrecipes.constraints import Keywords
from hfrecipes.objectives import TextToText


def to_pair(row: Row) -> Row:
    return {"source": "Write a sentence with: " + ", ".join(row["keywords"]), "target": row.get("text")}


RECIPE = Recipe(
    model=Pretrained("google/flan-t5-base"),
    data=Data(
        columns={"keywords": list, "text": str},
        optional=("keywords",),  # Without them, keywords are drawn from each text.
        unit="line",
        sample="sentences.jsonl",
        public="--data allenai/common_gen data.limit=8000",
        eval_size=0.1,
        eval_limit=500,
    ),
    mapper=to_pair,
    objective=TextToText(
        constraint=Keywords("keywords"),
        metrics=["coverage", "all_covered", "bleu", "rouge_l"],
        generation={"num_beams": 4, "no_repeat_ngram_size": 3},
    ),
    training={"learning_rate": 4e-4, "num_train_epochs": 1, "per_device_train_batch_size": 16},
)
