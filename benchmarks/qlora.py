"""Runs `causal_lm` with --lora and with --qlora on the same rows, and compares their held-out losses and peak memory.

python benchmarks/qlora.py DATA/wikitext-2-raw/wiki.valid.raw [--model NAME] [--steps N]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

BATCH = 4


def run(flag: str, model: str, folder: Path, steps: int) -> tuple[float, float, float]:
    """The held-out loss of the base and of the export, and the whole command's peak in GB."""
    words = ["run", "causal_lm", flag, "--model", model, "--output", str(folder / flag.strip("-"))]
    words += ["--data", str(folder / "train.jsonl"), "--eval-data", str(folder / "held_out.jsonl")]
    words += [f"max_steps={steps}", f"per_device_train_batch_size={BATCH}", "objective.generation.max_new_tokens=4"]
    words += ["learning_rate=1e-3"]
    process = subprocess.Popen(
        [sys.executable, "-m", "hfrecipes", *words, "eval_strategy=no"], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{flag} failed")
    metrics = json.loads((folder / flag.strip("-") / "metrics.json").read_bytes())
    print(f"{flag}: training took {metrics['train']['seconds']:.0f} s", flush=True)
    return metrics["base"]["loss"], metrics["tuned"]["loss"], usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()
    lines = [line.strip() for line in arguments.file.read_text(encoding="utf-8").splitlines()]
    rows = [json.dumps({"text": line[:1000]}) for line in lines if line and not line.startswith("=")]
    rows = random.Random(0).sample(rows, 32 + BATCH * arguments.steps)
    with tempfile.TemporaryDirectory() as name:
        for part, own in (("held_out", rows[:32]), ("train", rows[32:])):
            Path(name, f"{part}.jsonl").write_text("\n".join(own))
        (base, lora, memory), (_, qlora, less) = (
            run(flag, arguments.model, Path(name), arguments.steps) for flag in ("--lora", "--qlora")
        )
    print(f"loss: base {base:.4f}, LoRA {lora:.4f}, QLoRA {qlora:.4f} ({qlora / lora - 1:+.1%})")
    print(f"peak: LoRA {memory:.2f} GB, QLoRA {less:.2f} GB ({less / memory:.2f})")


if __name__ == "__main__":
    main()
