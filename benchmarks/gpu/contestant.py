"""Trains one job in one way, and times the steps after the second.

python -m benchmarks.gpu.contestant JOB WAY
"""

import json
import sys
import tempfile
import time
from contextlib import nullcontext
from typing import Any

if sys.argv[2:] == ["Unsloth"]:  # It patches transformers, so it comes first.
    import unsloth

import torch
import transformers as tf
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from benchmarks.gpu.jobs import JOBS, Job
from hfrecipes import RecipeTrainer
from hfrecipes.compute.gpu import compiled
from hfrecipes.modeling.compat import RECOMPUTING
from hfrecipes.modeling.hardware import bf16_is_faster, peak_memory_mb, standing_in_for_gpu
from hfrecipes.modeling.lora import add_adapters
from hfrecipes.modeling.quantizing import quantize
from tests import tiny

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
WARM_STEPS = 2
TARGETS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


class Clock(tf.TrainerCallback):
    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if CUDA:
            torch.cuda.reset_peak_memory_stats()  # The random weights were made there.

    def on_step_end(self, args: Any, state: Any, *rest: Any, **kwargs: Any) -> None:
        if state.global_step in (WARM_STEPS, state.max_steps):
            if CUDA:
                torch.cuda.synchronize()
            setattr(self, "began" if state.global_step == WARM_STEPS else "ended", time.perf_counter())


def load(job: Job, way: str, frozen: torch.dtype, folder: str) -> Any:
    tf.set_seed(0)
    with DEVICE:
        model = tf.AutoModelForCausalLM.from_config(job.config, dtype=frozen if job.lora else torch.float32)
    if way == "Unsloth":
        model.save_pretrained(folder)
        tiny.tokenizer_for("llama").save_pretrained(folder)
        del model
        kind = {"load_in_4bit": job.quantized, "full_finetuning": not job.lora, "max_seq_length": job.length}
        model, _ = unsloth.FastLanguageModel.from_pretrained(folder, **kind)
        settings = {"r": 16, "lora_alpha": 32, "target_modules": TARGETS, "use_gradient_checkpointing": job.quantized}
        return unsloth.FastLanguageModel.get_peft_model(model, **settings) if job.lora else model
    if job.quantized:  # The same layers of bitsandbytes for everyone.
        quantize(model.cpu(), job.shape, frozen, DEVICE)
    if not job.lora:
        return model
    config = LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS)
    return add_adapters(model, config) if way.startswith("hfrecipes") else get_peft_model(model, config)


def compete(job: Job, way: str) -> dict[str, float]:
    bf16, clock, rows = CUDA and bf16_is_faster(DEVICE), Clock(), job.examples()
    with tempfile.TemporaryDirectory() as folder, standing_in_for_gpu():
        model = load(job, way, torch.bfloat16 if bf16 else torch.float32, folder)
        settings = {"output_dir": folder, "per_device_train_batch_size": job.rows, "max_steps": job.steps}
        settings |= {"bf16": bf16, "fp16": CUDA and not bf16, "use_cpu": not CUDA, RECOMPUTING: job.quantized}
        settings |= {"save_strategy": "no", "logging_nan_inf_filter": False, "disable_tqdm": True}
        settings |= {"train_sampling_strategy": "sequential"}
        given = {"train_dataset": Dataset.from_list(rows), "callbacks": [clock]}
        if way == "TRL":
            from trl import SFTConfig, SFTTrainer

            config = SFTConfig(**settings, max_length=job.length)
            trainer = SFTTrainer(model, config, processing_class=tiny.tokenizer_for("llama"), **given)
        else:
            kind = RecipeTrainer if way.startswith("hfrecipes") else tf.Trainer
            arguments = tf.TrainingArguments(**settings, use_liger_kernel=way == "Liger")
            trainer = kind(model, arguments, tiny.collate if job.is_uneven else None, **given)
        began = time.perf_counter()
        with compiled(model) if way.endswith("compiled") else nullcontext([]) as remarks:
            if remarks:
                raise RuntimeError(remarks[0])
            loss = trainer.train().training_loss
    tokens = sum(len(row["input_ids"]) for row in rows[WARM_STEPS * job.rows :])
    return {
        "tokens_a_second": tokens / (clock.ended - clock.began),
        "peak_gb": peak_memory_mb(DEVICE) * 2**20 / 1e9,
        "warm_up_seconds": clock.began - began,
        "loss": loss,
    }


if __name__ == "__main__":
    print(json.dumps(compete(JOBS[sys.argv[1]], sys.argv[2])))
