"""Pre-train a small encoder from scratch, by spotting replaced tokens."""

from hfrecipes import Data, Recipe, Scratch
from hfrecipes.objectives import ReplacedTokens

RECIPE = Recipe(
    # A few megabytes teach it characters. For a larger corpus, set model.vocabulary=bpe and a larger size.
    model=Scratch("electra", width=128, depth=3, heads=4, dropout=0.1, context=512, vocabulary="characters"),
    data=Data(
        columns={"text": str},
        cut_at="auto",  # A file of reviews is a row a line.
        sample="guides.jsonl",
        public="--data Salesforce/wikitext:wikitext-2-raw-v1",
        eval_size=0.2,
        eval_limit=1000,
    ),
    objective=ReplacedTokens(max_length=64, generator_weight=1, discriminator_weight=50, temperature=1),
    training={
        "learning_rate": 2e-3,
        "weight_decay": 0.01,
        "adam_epsilon": 1e-6,
        "num_train_epochs": 10,
        "per_device_train_batch_size": 16,
        "warmup_steps": 0.1,
    },
)
