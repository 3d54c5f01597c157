"""Does one job one way, in a process of its own, and writes its figures to result.json. `compare.py` starts it."""

import contextlib
import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

if json.loads(sys.argv[1])["way"] == "ours":  # The command line does this too before it imports torch.
    from hfrecipes.cli.process import tune_allocator

    tune_allocator()

import torch
import transformers as tf
from jobs import Job, collator, encode, held_out_loss, read_lines

CUDA = torch.cuda.is_available()
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}


class Clock(tf.TrainerCallback):
    """From the start of the first step to the end of the last, in whichever Trainer runs."""

    began = ended = aside = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.began = self.began or time.time()

    def on_step_end(self, args: Any, state: Any, *rest: Any, **kwargs: Any) -> None:
        if CUDA and state.global_step == state.max_steps:
            torch.cuda.synchronize()
        self.ended = time.time()

    def attach(self) -> None:
        train = tf.Trainer.train

        def timed(trainer: Any, *args: Any, **kwargs: Any) -> Any:
            trainer.add_callback(self)
            return train(trainer, *args, **kwargs)

        tf.Trainer.train = timed


class Grouped:
    """Length grouping as in a long run. The Trainer would sort a short job within only two or three batches."""

    def _get_train_sampler(self, dataset: Any = None) -> list[int]:
        lengths = [len(ids) for ids in self.train_dataset["input_ids"]]
        return tf.trainer_pt_utils.get_length_grouped_indices(lengths, self.args.train_batch_size, mega_batch_mult=50)


def arguments(job: Job, folder: Path, bf16: bool) -> dict[str, Any]:
    sizes = {"per_device_train_batch_size": job.batch, "max_steps": job.steps, "learning_rate": job.rate}
    sizes |= {"seed": job.seed}
    return {"output_dir": str(folder / "run"), "use_cpu": not CUDA, "bf16": bf16, "save_strategy": "no", **sizes}


def peer(way: str, job: Job, folder: Path, bf16: bool) -> Any:
    from datasets import Dataset

    tokenizer, rows = tf.AutoTokenizer.from_pretrained(job.model), read_lines(folder / "train.jsonl")
    model = job.auto_class.from_pretrained(job.model, dtype=torch.bfloat16 if job.lora and bf16 else torch.float32)
    if job.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(**LORA))
    data, collate = Dataset.from_list([encode(job, row, tokenizer) for row in rows]), collator(job, tokenizer)
    grouped = (Grouped,) if way.endswith("best") else ()
    if way.startswith("trl"):
        from trl import SFTConfig, SFTTrainer

        config = SFTConfig(**arguments(job, folder, bf16), **{"activation_checkpointing": False} if grouped else {})
        kind, extra = SFTTrainer, {"processing_class": tokenizer}
    else:
        config, kind, extra = (
            tf.TrainingArguments(**arguments(job, folder, bf16)),
            tf.Trainer,
            {"data_collator": collate},
        )
    type("Peer", (*grouped, kind), {})(model=model, args=config, train_dataset=data, **extra).train()
    return lambda: model


def ours(job: Job, folder: Path, bf16: bool, clock: Clock) -> Any:
    """The whole of `hfrecipes run`, with as little as possible to score."""
    import datasets

    from hfrecipes.cli import main
    from hfrecipes.evaluate import base_model

    datasets.config.HF_DATASETS_CACHE = tempfile.mkdtemp(dir=folder)  # So that the base is scored every time.
    score = base_model.score

    def timed_score(*args: Any, **options: Any) -> Any:
        began = time.time()
        result = score(*args, **options)
        clock.aside += time.time() - began
        return result

    base_model.score = timed_score
    settings = arguments(job, folder, bf16) | {"warmup_steps": 0, "objective.metrics": "", "data.eval_limit": 2}
    settings |= {"freeze": "none"}  # The same work as the peers'.
    settings |= {} if job.kind == "masked" else {"objective.generation.max_new_tokens": 16}
    words = ["--output", settings.pop("output_dir"), "--model", job.model, *["--lora"] * job.lora]
    words += ["--data", str(folder / "train.jsonl"), "--eval-data", str(folder / "held_out.jsonl")]
    if code := main(["run", job.recipe, *words, *(f"{key}={value}" for key, value in settings.items())]):
        sys.exit(code)
    return lambda: job.auto_class.from_pretrained(folder / "run" / "model", dtype=torch.float32)


def evaluation(way: str, job: Job, folder: Path) -> dict[str, float]:
    """The plain script keeps only each position's best token, as transformers' own example does."""
    from datasets import Dataset

    tokenizer = tf.AutoTokenizer.from_pretrained(job.model)
    if way == "ours":
        from hfrecipes.api import evaluation as api
        from hfrecipes.cli import main

        score, found = api.score, {}

        def timed_score(*args: Any) -> Any:
            began = time.time()
            result = score(*args)
            found.update(seconds=time.time() - began, loss=result.metrics["loss"], accuracy=result.metrics["accuracy"])
            return result

        api.score = timed_score
        main(["eval", job.recipe, "--model", job.model, "--data", str(folder / "train.jsonl")])
        return found

    def accuracy(found: Any) -> dict[str, float]:
        labels = found.label_ids[:, 1:]
        return {"accuracy": float((found.predictions[:, :-1] == labels)[labels != -100].mean())}

    texts = [tokenizer(row["text"])["input_ids"] for row in read_lines(folder / "train.jsonl")]
    trainer = tf.Trainer(
        job.auto_class.from_pretrained(job.model),
        tf.TrainingArguments(**arguments(job, folder, False)),
        collator(job, tokenizer),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
    )
    metrics = trainer.evaluate(Dataset.from_list([{"input_ids": ids, "labels": ids} for ids in texts]))
    return {"seconds": metrics["eval_runtime"], "loss": metrics["eval_loss"], "accuracy": metrics["eval_accuracy"]}


def generation(way: str, job: Job, folder: Path) -> dict[str, Any]:
    """Four free beams, 16 rows at a time, from a file to a file. Loading the model is timed too."""
    source, output = folder / "train.jsonl", folder / f"{way}.jsonl"
    if way == "ours":
        import hfrecipes.api.generating  # noqa: F401 - As for the peer, imports are not timed.
        from hfrecipes.cli import main

        began, options = time.time(), ["--free", "--max-new-tokens", "32", "--model", job.model]
        main(["generate", job.recipe, "--data", str(source), "--output", str(output), *options])
    else:
        auto_class, began = job.auto_class, time.time()
        tokenizer, model = tf.AutoTokenizer.from_pretrained(job.model), auto_class.from_pretrained(job.model)
        prompts = ["Write a sentence with: " + ", ".join(row["keywords"]) for row in read_lines(source)]
        model.to("cuda" if CUDA else "cpu")
        with output.open("w") as file:
            for start in range(0, len(prompts), 16):
                inputs = tokenizer(prompts[start : start + 16], padding=True, return_tensors="pt").to(model.device)
                ids = model.generate(**inputs, num_beams=4, no_repeat_ngram_size=3, max_new_tokens=32)
                for text in tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False):
                    print(json.dumps({"output": text.strip()}), file=file)
    return {"seconds": time.time() - began, "outputs": [row["output"] for row in read_lines(output)]}


def training(way: str, job: Job, folder: Path, bf16: bool, launched: float) -> dict[str, float]:
    clock = Clock()
    clock.attach()
    tuned = ours(job, folder, bf16, clock) if way == "ours" else peer(way, job, folder, bf16)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": clock.ended - clock.began,
        "start": clock.began - launched - clock.aside,
        "memory": torch.cuda.max_memory_allocated() if CUDA else resident,
        "loss": held_out_loss(tuned(), job, folder),
    }


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    task, given = order.pop("task"), order | {"job": Job(**order["job"]), "folder": Path(order["folder"])}
    with contextlib.redirect_stdout(sys.stderr):
        figures = {"training": training, "evaluation": evaluation, "generation": generation}[task](**given)
    (given["folder"] / "result.json").write_text(json.dumps(figures))
