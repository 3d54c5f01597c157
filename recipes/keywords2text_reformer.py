"""Write long texts from keywords, with a Reformer from scratch."""

from hfrecipes import Data, Recipe, Row, Scratch
from hfrecipes.constraints import Keywords
from hfrecipes.objectives import TextToText


def to_pair(row: Row) -> Row:
    """The line break that ends every causal prompt is the separator."""
    return {"source": " ".join(row["keywords"]), "target": row.get("text")}


RECIPE = Recipe(
    model=Scratch("reformer", width=128, depth=4, heads=2, dropout=0.05, context=4096),  # Full size is depth 12.
    data=Data(
        columns={"keywords": list, "text": str},
        optional=("keywords",),  # Without them, keywords are drawn from each text.
        sample="keywords.jsonl",
        eval_limit=200,
    ),
    mapper=to_pair,
    objective=TextToText(
        max_length=4096,
        constraint=Keywords("keywords"),
        copy_weight=3,
        metrics=["coverage", "all_covered", "bleu", "rouge_l"],
        generation={"do_sample": True, "top_k": 32},
    ),
    training={
        "learning_rate": 2e-3,
        "num_train_epochs": 4,
        "per_device_train_batch_size": 16,
        "warmup_steps": 0.05,
        "bf16": False,  # Reversible layers are recomputed, and must come out the same.
        "ddp_find_unused_parameters": False,  # It cannot see into them.
    },
)
