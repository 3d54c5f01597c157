"""The script that one would write without hfrecipes: load, train for an epoch, take the held-out loss, and save.

`to_quality.py` starts it with a job as JSON, a folder with the rows, `plain` or `trl`, and `bf16` or `fp32`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf
from datasets import Dataset
from jobs import TAGS, Job, collator, encode, read_lines


def main(job: Job, folder: Path, way: str, precision: str) -> None:
    tf.set_seed(job.seed)
    tokenizer = tf.AutoTokenizer.from_pretrained(job.model)
    head = {"id2label": dict(enumerate(TAGS))} if job.kind == "tagger" else {}
    model = job.auto_class.from_pretrained(job.model, dtype=torch.float32, **head)
    data = {
        name: Dataset.from_list([encode(job, row, tokenizer) for row in read_lines(folder / file)])
        for name, file in (("train_dataset", "train.jsonl"), ("eval_dataset", "held_out.jsonl"))
    }
    settings = {"output_dir": str(folder / "run"), "num_train_epochs": 1, "warmup_steps": 0.1, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": job.batch, "learning_rate": job.rate, "seed": job.seed}
    settings |= {"bf16": precision == "bf16", "use_cpu": not torch.cuda.is_available()}
    collate = collator(job, tokenizer)
    if way == "trl":
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(**settings, activation_checkpointing=False)  # At its fastest.
        trainer = SFTTrainer(model, config, processing_class=tokenizer, **data)
    else:
        trainer = tf.Trainer(model, tf.TrainingArguments(**settings), collate, processing_class=tokenizer, **data)
    trainer.train()
    print(trainer.evaluate())
    trainer.save_model(str(folder / "run" / "model"))


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), Path(sys.argv[2]), *sys.argv[3:])
