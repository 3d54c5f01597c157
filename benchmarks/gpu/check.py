"""Runs every recipe, the probes, resuming, LoRA and QLoRA on a GPU, against the CPU's results. It needs no network.

python -m benchmarks.gpu.check [--output FILE.json] [NAME ...]

Without a GPU, the CPU takes the GPU's path. Each result is saved as it comes.
"""

import argparse
import json
import logging
import random
import sys
import tempfile
import time
import unittest
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers as tf
from safetensors.torch import load_file

import hfrecipes
from hfrecipes.compute.gpu import fused_norms
from hfrecipes.compute.probes import findings
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.hardware import bf16_is_faster, has_flash_kernel, standing_in_for_gpu, total_memory
from hfrecipes.recipe.catalog import bundled_names, find_recipe, load_recipe
from hfrecipes.recipe.spec import Scratch
from hfrecipes.train import runner
from tests import tiny
from tests.api.launched import without_dropout
from tests.train.t4 import as_on_a_t4

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
HALF = "fp16" if CUDA and not bf16_is_faster(DEVICE) else "bf16"
FAMILIES = {"keywords2text": "t5", "table2text": "t5", "wiki_ppl": "gpt2"}
FAMILIES |= dict.fromkeys(["classify", "prune", "mlm", "tag", "embed", "coherence", "next_sentence"], "bert")
TUNED_HEAD = {"objective.head": "random", "objective.tune": True}
"""A fitted head would be kept in place of the tuned model, whose steps are what is checked."""
SECONDS = 450
FOLDER = tempfile.TemporaryDirectory()


@cache
def saved(family: str) -> str:
    return tiny.save_model(family, Path(FOLDER.name, family))


def train(recipe: str, *, on_device: bool, t4: bool = False, **settings: Any) -> hfrecipes.Run:
    own = load_recipe(find_recipe(recipe)).recipe
    rows = sorted(random.Random(0).sample(tiny.sample_rows(own.data.sample), 16), key=lambda row: len(str(row)))
    scratch = {"width": 32, "depth": 1, "heads": 2, "dropout": 0}
    given = {"model": scratch if isinstance(own.model, Scratch) else saved(FAMILIES.get(recipe, "llama"))}
    given |= {"max_steps": 3, "optim": "sgd", "learning_rate": 0.05, "warmup_steps": 0, "bf16": False}
    given |= {"per_device_train_batch_size": 4, "use_cpu": not (on_device and CUDA), "disable_tqdm": True}
    given |= {"output": tempfile.mkdtemp(dir=FOLDER.name), "load_best_model_at_end": False}
    path = as_on_a_t4() if t4 else standing_in_for_gpu() if on_device else nullcontext()
    with patch.object(runner, "load_for_training", without_dropout), path:
        return hfrecipes.run(recipe, rows, eval_data=rows[:2], **given | settings)


def weight_gap(one: hfrecipes.Run, other: hfrecipes.Run) -> float:
    first, second = (load_file(each.path / "model" / "model.safetensors") for each in (one, other))
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def against_cpu(recipe: str, *, half: str | None = None, **settings: Any) -> dict[str, Any]:
    """Rounding may flip a weight that is pruned or quantized, or a token that is sampled, so the loss decides."""
    cpu = train(recipe, on_device=False, **settings | {"torch_compile": False})
    device = train(recipe, on_device=True, t4=half == "fp16", **settings, **{half: True} if half else {})
    loss, expected, base = device.metrics["tuned"]["loss"], cpu.metrics["tuned"]["loss"], cpu.metrics["base"]["loss"]
    allowed = 0.1 * abs(expected - base) + (0.02 if half else 1e-3) * expected
    return {"ok": abs(loss - expected) <= allowed, "loss": loss, "cpu": expected, "weights": weight_gap(cpu, device)}


def compiling() -> dict[str, Any]:
    """A run whose layers compile to other results goes on without them, and would match the CPU too."""
    with unittest.TestCase().assertLogs("hfrecipes") as logs:
        found = against_cpu("chat", half=HALF, torch_compile=True)
    is_compiled = not any("no layers that compile" in line for line in logs.output)
    return found | {"ok": found["ok"] and is_compiled, "compiled": is_compiled}


def resuming(recipe: str = "causal_lm", **settings: Any) -> dict[str, Any]:
    settings |= {
        "on_device": True,
        "optim": "adamw_torch_fused",
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
    }
    whole, parts = train(recipe, max_steps=4, **settings), train(recipe, max_steps=2, **settings)
    gap = weight_gap(whole, train(recipe, max_steps=4, output=parts.path, resume=True, **settings))
    return {"ok": gap <= (0 if settings.get("full_determinism") else 1e-5), "weights": gap}


def probes() -> dict[str, Any]:
    """That no shortcut has stepped aside, and that the gradient is the model's own."""
    model = tiny.model_for("llama", hidden_size=128, initializer_range=0.05).to(DEVICE).train()
    batch = tiny.collate(tiny.random_examples("llama", [90, 300, 7, 41]))
    dtype, weight = torch.float16 if HALF == "fp16" else torch.bfloat16, model.model.layers[0].self_attn.k_proj.weight
    with standing_in_for_gpu(), torch.autocast(DEVICE.type, dtype):
        with fused_norms(model):
            loss = infer_loss(model)()
            ours = loss.sums(batch).loss / loss.count(batch)
        own = model(**{name: values.to(DEVICE) for name, values in batch.items()}).loss
    found, expected = (torch.autograd.grad(each, weight)[0] for each in (ours, own))
    taken = {
        "packs": loss.tokens.packs,
        "chunked head": bool(loss.tokens.head),
    }
    if has_flash_kernel(DEVICE) or not CUDA:
        taken["no mask"] = findings(model).get(("by length", dtype))
    gap = float((found - expected).norm() / expected.norm())
    return {"ok": all(taken.values()) and gap < 0.05, "gradient": gap, **taken}


def waits() -> dict[str, Any]:
    """How often three steps make the host wait. Only CUDA can tell; a test counts it on a CPU.

    In fp16, each step looks at its gradient for an overflow.
    """

    class Watching(tf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            torch.cuda.set_sync_debug_mode("warn" if state.global_step < 4 else "default")

    arguments = tf.TrainingArguments(
        FOLDER.name, max_steps=4, save_strategy="no", logging_nan_inf_filter=False, **{HALF: True}
    )
    rows = tiny.random_examples("llama", [9, 30, 4, 17] * 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        hfrecipes.RecipeTrainer(tiny.model_for("llama"), arguments, tiny.collate, rows, callbacks=[Watching()]).train()
    places = [
        f"{Path(each.filename).name}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    ]
    return {"ok": len(places) <= (1 if HALF == "bf16" else 1 + 3 * 2), "places": places}


def out_of_memory() -> dict[str, Any]:
    """Steps that do not fit in half of what they took must be split, and reach the same weights."""

    def trained() -> tuple[torch.Tensor, int]:
        model = tiny.model_for("llama", hidden_size=256, intermediate_size=4096, max_position_embeddings=512)
        settings = {"per_device_train_batch_size": 64, "optim": "sgd", "learning_rate": 0.05, "save_strategy": "no"}
        arguments = tf.TrainingArguments(FOLDER.name, max_steps=2, disable_tqdm=True, **settings)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        hfrecipes.RecipeTrainer(model, arguments, tiny.collate, tiny.random_examples("llama", [500] * 64)).train()
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu(), torch.cuda.max_memory_reserved()

    whole, peak = trained()
    torch.cuda.set_per_process_memory_fraction(peak / 2 / total_memory(DEVICE))
    try:
        split, limited = trained()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    gap = float((whole - split).abs().max())
    return {"ok": gap <= 1e-5 and limited <= peak / 2, "weights": gap, "peak_mb": [peak >> 20, limited >> 20]}


CHECKS: dict[str, Callable[[], dict[str, Any]]] = {
    "probes": probes,
    **({"waits": waits} if CUDA else {}),
    "half": partial(against_cpu, "causal_lm", half=HALF),
    "lora": partial(against_cpu, "chat", half=HALF, lora=True),
    "qlora": partial(against_cpu, "causal_lm", half=HALF, qlora=True),
    "fp16": partial(against_cpu, "causal_lm", half="fp16"),
    "fp16-t5": partial(against_cpu, "keywords2text", half="fp16"),
    "fp16-lora": partial(against_cpu, "classify", half="fp16", lora=True, **TUNED_HEAD),
    "fp16-qlora": partial(against_cpu, "chat", half="fp16", qlora=True),
    "resume": resuming,
    "resume-qlora": partial(resuming, qlora=True),
    "classify-tuned": partial(against_cpu, "classify", half=HALF, **TUNED_HEAD),
    **({"out-of-memory": out_of_memory} if CUDA else {}),
    **{name: partial(against_cpu, name) for name in bundled_names()},
    **({"compiled": compiling} if CUDA else {}),
    # Last, since it changes torch's settings for good.
    "resume-exactly": partial(resuming, "prefer", full_determinism=True, **{HALF: CUDA}),
}


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CHECKS)}; by default all")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    arguments, began, results = parser.parse_args(words), time.monotonic(), {}
    about = {"device": torch.cuda.get_device_name() if CUDA else "a CPU on the GPU's path", "torch": torch.__version__}
    for name in arguments.names or CHECKS:
        try:
            results[name] = (
                CHECKS[name]() if time.monotonic() - began < SECONDS else {"ok": False, "error": "out of time"}
            )
        except Exception as error:  # The other checks are still worth their minutes.
            logging.exception(name)
            results[name] = {"ok": False, "error": f"{type(error).__name__}: {error}"[:300]}
        arguments.output.write_text(json.dumps(about | {"checks": results}, indent=1))
        print(
            f"{name:24}{'ok' if results[name]['ok'] else 'FAILED':8}{time.monotonic() - began:4.0f} s  {results[name]}",
            flush=True,
        )
    return int(not all(each["ok"] for each in results.values()))


if __name__ == "__main__":
    from hfrecipes.cli.process import import_libraries

    tf.logging.set_verbosity_error()
    import_libraries()
    sys.exit(main(sys.argv[1:]))
