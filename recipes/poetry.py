"""Write poems in a poet's voice and in a given form."""

from hfrecipes import Data, Pretrained, Recipe, Row
from hfrecipes.constraints import Verse, measure_form
from hfrecipes.objectives import TextToText


def to_pair(row: Row) -> Row:
    """A poem is labelled with the form that it has; a request, with the form that it asks for."""
    form = row.get("form") or (measure_form(row["text"]) if "text" in row else "free")
    title = f"Title: {row['title']}\n" if row.get("title") else ""
    return {"source": f"{title}Form: {form}\n\n", "target": row.get("text"), "form": form}


RECIPE = Recipe(
    model=Pretrained("HuggingFaceTB/SmolLM2-135M"),
    data=Data(
        columns={"text": str, "title": str},
        optional=("title",),
        inputs=("title",),
        unit="poem",
        sample="poems.jsonl",
        public="--data merve/poetry",
        eval_size=0.3,  # So that a few dozen poems give a verdict.
        eval_limit=16,
    ),
    mapper=to_pair,
    objective=TextToText(
        constraint=Verse("form", subject="title"),
        metrics=["form_valid", "syllable_accuracy", "rhyme_accuracy", "metre_accuracy", "distinct_1", "distinct_2"],
        generation={"do_sample": True, "temperature": 0.9, "top_k": 50},
    ),
    training={
        "learning_rate": 2e-4,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 8,
        "fewest_steps": 32,
        "warmup_steps": 0.1,
    },
)
