"""Teach an assistant your answers, your voice and your tools."""

from hfrecipes import Data, Pretrained, Recipe
from hfrecipes.objectives import Chat

RECIPE = Recipe(
    model=Pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
    data=Data(
        columns={"messages": list[dict]},
        sample="dialogues.jsonl",
        public="--data HuggingFaceTB/smoltalk:everyday-conversations data.limit=1000",
        eval_size=0.2,
        eval_limit=100,
    ),
    objective=Chat(metrics=["rouge_l"]),
    training={"learning_rate": 1e-4, "num_train_epochs": 3, "per_device_train_batch_size": 8, "warmup_steps": 0.1},
)
