"""Make a classifier sparse, or with pruning.speedup smaller and faster."""

from hfrecipes import Data, Pretrained, Pruning, Recipe
from hfrecipes.objectives import Classify

RECIPE = Recipe(
    model=Pretrained("distilbert/distilbert-base-uncased"),
    data=Data(
        columns={"text": str, "text_pair": str, "label": str},
        optional=("text_pair",),
        inputs=("text", "text_pair"),
        unit="line",
        sample="tickets.jsonl",
        public="--data stanfordnlp/sst2 data.limit=10000",
        eval_limit=2000,
    ),
    objective=Classify(
        sentence_encoder="sentence-transformers/all-MiniLM-L12-v2",
        tone_encoder="intfloat/e5-small-v2",
        multilingual_encoder="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        pair_encoder="cross-encoder/nli-MiniLM2-L6-H768",
    ),
    pruning=Pruning(sparsity=0.7),
    training={
        "learning_rate": 1e-4,
        "weight_decay": 0.01,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 32,
        "warmup_steps": 0.1,
        "load_best_model_at_end": True,
    },
)
