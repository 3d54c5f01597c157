"""Trains LoRA on a 3.2B Llama shape with random weights, on a CUDA GPU whose allocator is held to 24 GB.

python benchmarks/lora_memory.py
"""

import json
import tempfile
from importlib.resources import files
from pathlib import Path
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import hfrecipes
from hfrecipes.modeling.scratch import build_tokenizer

LIMIT = 24 * 10**9
SHAPE = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}


def main() -> None:
    lines = (files("hfrecipes.recipes") / "samples" / "stories.jsonl").read_text(encoding="utf-8").splitlines()
    stories = [json.loads(line)["text"] for line in lines]
    rows = [{"text": " ".join((stories * 2)[at : at + 12])} for at in range(40)]  # Some 2,000 tokens each.
    with tempfile.TemporaryDirectory() as folder:
        config = LlamaConfig(**SHAPE, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True)
        with torch.device("cuda"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        build_tokenizer(hfrecipes.Scratch(), lambda: stories).save_pretrained(folder)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.get_device_properties(0).total_memory)
        settings = {"max_steps": 4, "data.eval_limit": 2, "objective.generation.max_new_tokens": 8}
        with mock.patch("hfrecipes.modeling.memory.total_memory", return_value=LIMIT):
            run = hfrecipes.run("causal_lm", rows, model=folder, lora=True, output=Path(folder) / "run", **settings)
        print(run.metrics["train"], f"loss {run.metrics['base']['loss']:.3f} to {run.metrics['tuned']['loss']:.3f}")


if __name__ == "__main__":
    main()
