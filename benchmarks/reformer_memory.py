"""One training step of the full-size Reformer beside GPT-2s of the same size with full attention.

python benchmarks/reformer_memory.py

Width 128, 12 layers, 4,096 tokens and a vocabulary of 8,000. Each model runs in a process of its own, and the figure is
the most that the step adds to the process's memory, or to the GPU's.
"""

import argparse
import subprocess
import sys
import time

import psutil
import torch
from transformers import AutoModelForCausalLM, GPT2Config

from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.hardware import best_device, peak_memory_mb
from hfrecipes.research.reformer.model import ReformerModelWithLMHead, reformer_config

SIZE = {"hidden_size": 128, "num_hidden_layers": 12, "num_attention_heads": 2, "max_position_embeddings": 4096}
MODELS = {"reformer": "Reformer", "eager": "Full attention, as a matrix", "sdpa": "Full attention, fused kernel"}


def step(kind: str) -> None:
    device = best_device()
    if kind == "reformer":
        model = ReformerModelWithLMHead(reformer_config(0.05, vocab_size=8000, **SIZE))
    else:
        dropout = {"attn_pdrop": 0.0, "resid_pdrop": 0.05, "embd_pdrop": 0.05}
        ends = {"bos_token_id": 0, "eos_token_id": 0}
        config = GPT2Config(vocab_size=8000, activation_function="gelu", **SIZE, **dropout, **ends)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=kind)
    scorer, optimizer = infer_loss(model.to(device).train())(), torch.optim.AdamW(model.parameters())
    ids = torch.randint(3, 8000, (1, 4096), device=device)
    before = (torch.cuda.memory_allocated() if device.type == "cuda" else psutil.Process().memory_info().rss) / 2**20
    for _ in range(2):
        began = time.perf_counter()
        loss = scorer.sums({"input_ids": ids, "labels": ids}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    print(f"{MODELS[kind]:30} {peak_memory_mb(device) - before:7,.0f} MB {time.perf_counter() - began:7.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", choices=MODELS)
    if one := parser.parse_args().one:
        step(one)
    else:
        for name in MODELS:
            subprocess.run([sys.executable, __file__, "--one", name], check=True)
