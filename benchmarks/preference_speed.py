"""Times `prefer` against TRL's DPOTrainer, each in a fresh process, on the same pairs, model, precision and rate.

python benchmarks/preference_speed.py DATA/preferences/pairs.jsonl [--pairs 64] [--lora] [--bf16]

The time is from the start of training to its end, and includes the reference's log-probabilities.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAYS = ["hfrecipes", "TRL", "TRL, no checkpointing", "TRL, no checkpointing, reference once"]
TRAINING = {"learning_rate": 2e-5, "num_train_epochs": 1, "per_device_train_batch_size": 8, "save_strategy": "no"}


def ours(rows, options, folder):
    from hfrecipes.cli.process import tune_allocator

    tune_allocator()
    import hfrecipes
    from hfrecipes.train import runner

    train, seconds = runner._train, []

    def timed(*arguments):
        began = time.perf_counter()
        result = train(*arguments)
        seconds.append(time.perf_counter() - began)
        return result

    runner._train = timed
    settings = TRAINING | {"bf16": options.bf16, "objective.generation.max_new_tokens": 2}
    hfrecipes.run("prefer", rows, eval_data=rows[:1], model=MODEL, lora=options.lora, output=folder, **settings)
    return seconds[0]


def theirs(rows, options, folder):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import DPOConfig, DPOTrainer

    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    pairs = [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in rows]
    settings = TRAINING | {"bf16": options.bf16, "use_cpu": not torch.cuda.is_available(), "max_length": 1024}
    if "no checkpointing" in options.way:
        settings["activation_checkpointing"] = False
    settings["precompute_ref_log_probs"] = "reference once" in options.way
    began = time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.bfloat16 if options.lora and options.bf16 else torch.float32
    )
    adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if options.lora else None
    DPOTrainer(
        model, args=DPOConfig(folder, **settings), train_dataset=Dataset.from_list(pairs), peft_config=adapters
    ).train()
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.way:
        for way in WAYS:
            done = subprocess.run([sys.executable, *sys.argv, "--way", way], capture_output=True, text=True)
            print(
                f"{way}: {done.stdout.splitlines()[-1] if done.returncode == 0 else f'exit status {done.returncode}'}",
                flush=True,
            )
        return
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").splitlines()]
    rows = [
        row for row in rows if row["chosen"].strip() and row["rejected"].strip() and row["chosen"] != row["rejected"]
    ]
    with tempfile.TemporaryDirectory() as folder:
        seconds = (ours if options.way == WAYS[0] else theirs)(
            random.Random(0).sample(rows, options.pairs), options, folder
        )
    print(f"\n{seconds:.0f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()
