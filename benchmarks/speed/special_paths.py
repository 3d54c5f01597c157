"""What each of the CPU's special paths buys: the time without it, as a multiple of the time with it.

python benchmarks/speed/special_paths.py DATA [--fp32]

A step is the loss, its gradient and AdamW, with every layer trained. Each is timed in turns, and its least time counts.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as tf
from jobs import JOBS, Job, collator, encode, read_rows
from torch.nn import functional

from hfrecipes.cli.process import tune_allocator
from hfrecipes.compute import kernels, linear
from hfrecipes.compute.batch import take_rows
from hfrecipes.compute.shapes import Batching
from hfrecipes.compute.tokens import TokenModel
from hfrecipes.generate.engine import decode
from hfrecipes.losses.infer import infer_loss
from hfrecipes.modeling.memory import token_budget

Switch = Callable[[], AbstractContextManager]


def unswapped(function: Callable) -> Switch:
    return lambda: patch.dict(kernels._SWAPS, {function: lambda *args, **kwargs: None})


IN_TRAINING: dict[str, Switch] = {
    "a tied embedding's one gradient": lambda: patch.object(TokenModel, "_tied", lambda self: None),
    "skipped positions": lambda: patch.object(Batching, "may_skip_positions", lambda self, needed: False),
    "quick dropout": unswapped(functional.dropout),
    "tiled attention on packed rows": unswapped(functional.scaled_dot_product_attention),
}
IN_DECODING: dict[str, Switch] = {"packed weights": lambda: patch.object(linear, "_FEW_TOKENS", 0)}


def compare(name: str, work: Callable[[], object], switches: dict[str, Switch]) -> None:
    work()
    seconds: dict[str, list[float]] = {}
    for _ in range(3):
        for path, switch in {"": nullcontext, **switches}.items():
            with switch():
                began = time.perf_counter()
                work()
                seconds.setdefault(path, []).append(time.perf_counter() - began)
    with_all = min(seconds.pop(""))
    ratios = ", ".join(f"{path} {min(each) / with_all:.2f}" for path, each in seconds.items())
    print(f"{name} ({with_all:.1f} s): {ratios}", flush=True)


def step_of(job: Job, data: Path, fp32: bool) -> Callable[[], None]:
    tokenizer, model = tf.AutoTokenizer.from_pretrained(job.model), job.auto_class.from_pretrained(job.model).train()
    rows = read_rows(job, data, tokenizer, job.batch)[1]
    batch = dict(collator(job, tokenizer)([encode(job, row, tokenizer) for row in rows]))
    loss, optimizer = infer_loss(model)(), torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> None:
        for some in loss.passes(batch, token_budget(model, model.device)):
            with torch.autocast("cpu", torch.bfloat16, enabled=not fp32):
                sums = loss.sums(take_rows(batch, some))
            sums.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def decoding_of(name: str) -> Callable[[], object]:
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    linear.speed_up_inference(model)
    inputs = dict(tokenizer(["Once upon a time"] * 16, return_tensors="pt"))
    config = tf.GenerationConfig(max_new_tokens=24, eos_token_id=tokenizer.eos_token_id)
    return lambda: decode(model, tokenizer, inputs, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fp32", action="store_true", help="train in fp32, not bf16")
    given = parser.parse_args()
    tune_allocator()
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    for name in ("mlm", "keywords2text", "text2text"):
        compare(name, step_of(JOBS[name], given.data, given.fp32), IN_TRAINING)
    compare("decoding", decoding_of("HuggingFaceTB/SmolLM2-135M"), IN_DECODING)


if __name__ == "__main__":
    main()
