"""Write and polish Chinese ci in a tune's rigid form."""

from hfrecipes import Data, Recipe, Scratch
from hfrecipes.objectives import RigidFormat

RECIPE = Recipe(
    model=Scratch("songnet", width=256, depth=3, heads=4, dropout=0.1, context=512, vocabulary="characters"),
    data=Data(
        columns={"lines": list, "tune": str},
        optional=("tune",),
        inputs=("tune",),
        unit="poem",
        sample="ci.jsonl",
        eval_limit=300,
    ),
    objective=RigidFormat(
        reveal=0.2,
        metrics=["format", "rhyme", "distinct"],
        generation={"do_sample": True, "top_k": 256, "top_p": 0.85},
    ),
    training={
        "num_train_epochs": 10,
        "per_device_train_batch_size": 16,
        "lr_scheduler_type": "noam",
        "noam_factor": 0.25,
        "warmup_steps": 100,
        "label_smoothing_factor": 0.1,
        "adam_beta2": 0.998,
        "adam_epsilon": 1e-9,
        "max_grad_norm": 1.0,
    },
)
