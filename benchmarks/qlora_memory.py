"""The memory of one training step on a CPU, for a 3.2B Llama shape with made-up weights. It needs 7 GB of disk.

python benchmarks/qlora_memory.py

Pages of the model's file are not counted, since the system takes them back at need.
"""

import multiprocessing
import tempfile
import threading
import time

import psutil

TOKENS = 256
SHAPE = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}


def save(folder: str) -> None:
    import torch
    import transformers as tf

    config = tf.LlamaConfig(**SHAPE, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True)
    with torch.device("meta"):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    noise = 0.02 * torch.randn(256, 3072)
    for weight in model.parameters():  # Drawing them all would take minutes.
        weight.data.view(-1, *noise.shape).copy_(noise) if weight.ndim == 2 else weight.data.fill_(1)
    model.save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(folder)


def step(folder: str, flag: str) -> None:
    from hfrecipes.cli.process import tune_allocator

    tune_allocator()
    import torch

    from hfrecipes.api.plan import Planner
    from hfrecipes.api.request import gather_request
    from hfrecipes.train.arguments import build_arguments
    from hfrecipes.train.runner import Job, build_trainer, load_for_training

    sizes = []

    def watch() -> None:
        while memory := psutil.Process().memory_info():
            sizes.append(memory.rss - memory.shared)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    rows, settings = [{"text": " word" * (TOKENS - 1)}], {"max_steps": 1, "eval_strategy": "no", "bf16": False}
    plan = Planner(
        gather_request("causal_lm", settings, data=rows, eval_data=rows, model=folder, **{flag: True})
    ).plan()
    model, arguments = load_for_training(plan.train, torch.float32), build_arguments(plan.training, folder)
    with build_trainer(model, arguments, Job(plan.train, plan.scored, {"disable_tqdm": True})) as trainer:
        trainer.train()
    print(f"--{flag}: {max(sizes) / 1e9:.1f} GB at the peak", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for work, more in ((save, ()), (step, ("qlora",)), (step, ("lora",))):
            process = multiprocessing.get_context("spawn").Process(target=work, args=(name, *more))
            process.start()
            process.join()
